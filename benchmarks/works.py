"""The models and tasks whose meta-gradients are timed."""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import robustopt as ro
from robustopt_graph import SGC, Episodes, load_dataset

WAYS = 5


@dataclass
class Work:
    """One meta-gradient to compute.

    Attributes:
        attacked: Whether the adversary attacks the support set.
        queries_attacked: Whether it attacks the queries.
        attack_layer: The frozen word embedding, whose output is attacked in place of tokens.
        head_only: Adapt only ``model.classifier``, which reads ``model.features``.
    """

    model: nn.Module
    tasks: ro.Tasks
    steps: int
    lr: float
    loss: object = F.cross_entropy
    attacked: bool = False
    queries_attacked: bool = False
    adversary: object = ro.Wasserstein()
    attack_layer: str | None = None
    head_only: bool = False


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(3703, 16), nn.Linear(16, WAYS)

    def forward(self, x):
        return self.head(F.relu(self.hidden(x)))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(384, 512), nn.Linear(512, WAYS)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 512))
            for _ in range(2)
        )

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [
            nn.TransformerEncoderLayer(384, 6, 1536, dropout=0, batch_first=True) for _ in range(2)
        ]
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(384, WAYS)

    def forward(self, x):
        return self.head(self.layers(x).mean(1))


class LoRA(nn.Module):
    def __init__(self, base, rank=8):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        # A zero start, as usual, would leave part of the gradient unchecked.
        nn.init.normal_(self.up.weight, std=0.02)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class MiniLM(nn.Module):
    """A frozen, random BERT in the shape of all-MiniLM-L6-v2, with mean pooling and a head."""

    def __init__(self, lora):
        from transformers import BertConfig, BertModel

        super().__init__()
        config = BertConfig(
            hidden_size=384,
            num_hidden_layers=6,
            num_attention_heads=12,
            intermediate_size=1536,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
        )
        self.bert = BertModel(config, add_pooling_layer=False).requires_grad_(False)
        self.classifier = nn.Linear(384, WAYS)
        if lora:
            for layer in self.bert.encoder.layer:
                attention = layer.attention.self
                attention.query, attention.value = LoRA(attention.query), LoRA(attention.value)

    def features(self, **inputs):
        real = inputs["attention_mask"][..., None]
        return (self.bert(**inputs).last_hidden_state * real).sum(1) / real.sum(1)

    def forward(self, **inputs):
        return self.classifier(self.features(**inputs))


@cache
def citeseer():
    data = load_dataset("citeseer")
    return data, SGC().prepare(data)


def meta_sgc(count, attacked):
    data, inputs = citeseer()
    nodes = Episodes().source(data, range(6))(count, np.random.default_rng(0))
    model = nn.Sequential(nn.Linear(3703, 16), nn.Linear(16, 2))
    return Work(model, nodes.map_inputs(inputs.__getitem__), 10, 0.5, attacked=attacked)


def regression(count, widths, support, query, steps):
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    x = [torch.randn(count, samples, widths[0]) for samples in (support, query)]
    tasks = ro.Tasks(x[0], x[0].sin(), x[1], x[1].sin())
    return Work(nn.Sequential(*layers[:-1]), tasks, steps, 0.01, F.mse_loss)


def one_shot(model, shape, count, steps, lr=0.01, **settings):
    """Return 5-way tasks with one support sample and one query a class."""
    x, y = torch.rand(2, count, WAYS, *shape), torch.arange(WAYS).repeat(count, 1)
    return Work(model, ro.Tasks(x[0], y, x[1], y), steps, lr, **settings)


def two_layers(sequential):
    model = TwoLayers()
    twin = nn.Sequential(model.hidden, nn.ReLU(), model.head)
    return one_shot(twin if sequential else model, (3703,), 32, 10, lr=0.001)


def conv4(count):
    def block(inputs):
        norm = nn.BatchNorm2d(64, track_running_stats=False)
        return nn.Conv2d(inputs, 64, 3, stride=2, padding=1), norm, nn.ReLU()

    blocks = [layer for inputs in (1, 64, 64, 64) for layer in block(inputs)]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(256, WAYS))
    return one_shot(model, (1, 28, 28), count, 1, lr=0.1)


def minilm(count, steps, lora, tokens=16):
    def sentences():
        real = torch.arange(tokens) < torch.randint(tokens // 2, tokens + 1, (count, WAYS, 1))
        words = torch.randint(1, model.bert.config.vocab_size, real.shape)
        return {"input_ids": words * real, "attention_mask": real.long()}

    model, y = MiniLM(lora), torch.arange(WAYS).repeat(count, 1)
    tasks, layer = ro.Tasks(sentences(), y, sentences(), y), "bert.embeddings.word_embeddings"
    return Work(model, tasks, steps, 0.01, attack_layer=layer, head_only=not lora)
