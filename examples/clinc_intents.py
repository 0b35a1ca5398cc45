"""From text to an exported classifier of new intents, with one example sentence for each.

A prototypical network trains low-rank adapters (LoRA) in a pretrained sentence encoder. It is
tested on intents that it never saw, beside the class means of the untrained encoder.
"""

import json
import os
from pathlib import Path

import click
import numpy as np
import peft
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModel, AutoTokenizer

import robustopt as ro

NAME = "sentence-transformers/all-MiniLM-L6-v2"
FOLDER = Path(os.environ.get("ROBUSTOPT_DATA", "."))
tokenizer = AutoTokenizer.from_pretrained(NAME, model_input_names=["input_ids", "attention_mask"])


def read(data):
    """Return the sentences and their intents."""
    if data == "hwu64":
        return [(FOLDER / data / name).read_text().splitlines() for name in ("seq.in", "label")]
    return zip(*json.loads((FOLDER / data / "data_full.json").read_text())["train"], strict=True)


def tokens(texts):
    return dict(tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt"))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        lora = peft.LoraConfig(r=16, lora_alpha=16, target_modules=["query", "value", "dense"])
        self.words = peft.get_peft_model(AutoModel.from_pretrained(NAME), lora)

    def forward(self, input_ids, attention_mask):
        words = self.words(input_ids=input_ids, attention_mask=attention_mask)[0]
        return F.normalize((words * attention_mask[..., None]).sum(1))


@torch.no_grad()
def embed(encoder, texts):
    """Return a row for each sentence. Those of like length go together, to save padding."""
    table = torch.zeros(len(texts), 384)
    for part in torch.tensor([len(text) for text in texts]).argsort().split(64):
        table[part] = encoder(**tokens(texts[n] for n in part))
    return table


def train(protonet, texts, training, validation, steps):
    def draw(source):
        def encode(index):
            return {key: value[None] for key, value in tokens(texts[n] for n in index[0]).items()}

        return lambda step: source(1).map_inputs(encode)

    weights = [weight for weight in protonet.parameters() if weight.requires_grad]
    optimizer = ro.SharpnessMetaOptimizer(torch.optim.Adam(weights, 2e-3))
    ro.meta_train(
        protonet, optimizer, draw(training), held_out=draw(validation), steps=steps, label="LoRA"
    )


def export(protonet, examples, asked):
    """Save a classifier of the examples' intents that needs neither robustopt nor peft."""
    classifier = protonet.clone().adapt_to(tokens(examples), torch.arange(len(examples))).export()
    inputs, sizes = tuple(tokens(asked).values()), [torch.export.Dim.AUTO] * 2
    program = torch.export.export(classifier, inputs, dynamic_shapes={"args": (sizes, sizes)})
    torch.export.save(program, "intents.pt2")
    return [examples[n] for n in program.module()(*inputs).argmax(1)]


@click.command(cls=ro.Command, help=__doc__)
@click.option("--data", type=click.Choice(["hwu64", "clinc150"]), default="hwu64")
@click.option("--steps", default=200, show_default=True, help="Meta-updates.")
@click.option("--episodes", default=1000, show_default=True, help="Five-way test tasks.")
@click.option("--seed", default=0, show_default=True, help="Decides which intents are held out.")
def main(data, steps, episodes, seed):
    torch.manual_seed(seed)
    texts, intents = read(data)
    sampler = ro.Episodes(ways=12, queries=2, test_classes=12, validation_classes=12)
    numbered = torch.arange(len(texts)), intents
    ((seen, validation, unseen),) = sampler.class_splits(numbered, np.random.default_rng(seed))
    tasks = ro.Episodes(ways=5).source(numbered, unseen)(episodes)
    used = torch.cat([tasks.support_x, tasks.query_x], 1).unique()

    def accuracy(centre=0):
        table = embed(encoder, [texts[n] for n in used]) - centre
        tested = tasks.map_inputs(lambda index: table[torch.searchsorted(used, index)])
        return ro.class_mean_accuracy(tested).mean()

    encoder = Encoder().eval()
    sources = [sampler.source(numbered, classes) for classes in (seen, validation)]
    centre = embed(encoder, [texts[n] for n in sources[0](20).query_x.flatten()]).mean(0)
    print(f"class mean:          {accuracy():.1f}%")
    print(f"class mean, centred: {accuracy(centre):.1f}%")
    learner = ro.ProtoNet(encoder, metric="cosine", scale=10)
    protonet = ro.AdversarialAdapter(learner, F.cross_entropy, adversary=None)
    train(protonet, texts, *sources, steps)
    print(f"meta-trained:        {accuracy():.1f}%")
    examples = ["play some jazz", "how much is in my savings", "book a table for two"]
    print("exported:", export(protonet, examples, ["put on a song", "reserve dinner for tonight"]))


if __name__ == "__main__":
    main()
