"""Hugging Face encoders, with a head or with LoRA, run batched and give the loop's answers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import robustopt as ro
from by_hand import ByHand
from reference import close, gradient

pytestmark = pytest.mark.usefixtures("float64")

WIDTH, WORDS, TOKENS, LR, STEPS = 8, 20, 5, 0.1, 2
STEP = ro.NormBall(radius=0.1, steps=1, step_size=1.0)
FAMILIES = ["bert", "distilbert", "roberta"]
RECIPES = ["frozen body", "meta-learned body", "LoRA"]


class LoRA(nn.Module):
    def __init__(self, base, rank=2):
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.randn(rank, base.in_features) / 3)
        self.up = nn.Parameter(torch.randn(base.out_features, rank) / 3)

    def forward(self, x):
        return self.base(x) + x @ self.down.T @ self.up.T


class Classifier(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.head = body, nn.Linear(WIDTH, 2)

    def forward(self, input_ids, attention_mask):
        states = self.body(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        real = attention_mask[..., None]
        return self.head((states * real).sum(1) / real.sum(1))


def encoder(transformers, family, attention):
    if family == "distilbert":
        own = {"hidden_dim": 12, "dropout": 0.0, "attention_dropout": 0.0}
    else:
        own = {"intermediate_size": 12, "hidden_dropout_prob": 0.0}
        own["attention_probs_dropout_prob"] = 0.0
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=WORDS,
        hidden_size=WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=TOKENS + 2,
        initializer_range=0.3,
        **own,
    )
    return transformers.AutoModel.from_config(config, attn_implementation=attention).double()


def learner(transformers, family, recipe, attention="sdpa"):
    body = encoder(transformers, family, attention).requires_grad_(recipe == "meta-learned body")
    if recipe == "LoRA":
        for parent in list(body.modules()):
            for name in "query", "value", "q_lin", "v_lin":
                if hasattr(parent, name):
                    setattr(parent, name, LoRA(getattr(parent, name)))
    return ro.MAML(Classifier(body), LR, adapted=None if recipe == "LoRA" else ["head"])


def text_tasks(maml, unpadded=()):
    """Return three tasks of sentences. Those named in ``unpadded`` hold only full-length ones."""

    def sentences():
        lengths = torch.randint(2, TOKENS + 1, (3, 4, 1))
        lengths[:, 0] = 2
        lengths[list(unpadded)] = TOKENS
        real = torch.arange(TOKENS) < lengths
        words = torch.randint(2, WORDS, real.shape).where(
            real, maml.module.body.config.pad_token_id
        )
        return {"input_ids": words, "attention_mask": real.long()}

    y = torch.tensor([0, 1, 0, 1]).repeat(3, 1)
    return ro.Tasks(sentences(), y, sentences(), y)


def adapter(maml, path, layer=None):
    adversary = None if layer is None else STEP
    return ro.AdversarialAdapter(
        maml,
        F.cross_entropy,
        steps=STEPS,
        adversary=adversary,
        query_adversary=adversary,
        attack_layer=layer,
        path=path,
    )


def assert_agree(maml, actual, expected, tasks):
    slopes = gradient(maml, lambda: expected.backward(tasks))
    assert slopes.norm() > 1e-6
    close(gradient(maml, lambda: actual.backward(tasks)), slopes)
    close(actual.predict(tasks), expected.predict(tasks))


@pytest.mark.parametrize("layer", [None, "body.embeddings.word_embeddings"])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_batched_encoder_equals_the_loop(transformers, family, recipe, layer):
    maml = learner(transformers, family, recipe)
    stacked, loop = adapter(maml, "stacked", layer), adapter(maml, "loop", layer)
    assert_agree(maml, stacked, loop, text_tasks(maml))


@pytest.mark.parametrize("path", ["loop", "stacked"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_an_encoder_with_eager_attention_equals_maml_by_hand(transformers, recipe, path):
    maml = learner(transformers, "bert", recipe, "eager")
    by_hand = ByHand(maml.module, LR, steps=STEPS, adapted="" if recipe == "LoRA" else "head")
    assert_agree(maml, adapter(maml, path), by_hand, text_tasks(maml))


@pytest.mark.parametrize("recipe", ["frozen body", "LoRA"])
def test_batched_predictions_under_attack_equal_the_loops(transformers, recipe):
    maml = learner(transformers, "bert", recipe)
    stacked, loop = (adapter(maml, path, "body.embeddings") for path in ("stacked", "loop"))
    tasks = text_tasks(maml)

    attacked = loop.predict(tasks, attack=STEP)

    assert not torch.allclose(attacked, loop.predict(tasks))
    close(stacked.predict(tasks, attack=STEP), attacked)


@pytest.mark.parametrize("path", [None, "stacked"])
@pytest.mark.parametrize("recipe", ["frozen body", "LoRA"])
def test_masks_count_where_only_some_tasks_or_calls_have_padding(transformers, recipe, path):
    """The encoder skips a mask of all ones, so one task does not tell what the others compute."""
    maml = learner(transformers, "bert", recipe)
    robust, loop = adapter(maml, path), adapter(maml, "loop")
    for unpadded in [0, 1, 2], [0], [2]:
        assert_agree(maml, robust, loop, text_tasks(maml, unpadded))


@pytest.mark.parametrize("recipe", ["frozen body", "LoRA"])
def test_an_encoder_drops_out_in_training_mode_alone(transformers, recipe):
    maml = learner(transformers, "bert", recipe)
    for layer in maml.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.3
    stacked, tasks = adapter(maml, "stacked"), ro.Tasks.cat(2 * [text_tasks(maml)[:1]])

    maml.train()
    assert not torch.allclose(*stacked.predict(tasks))
    maml.eval()
    assert_agree(maml, stacked, adapter(maml, "loop"), tasks)
