"""From text to an exported classifier: 30 unseen intents of CLINC150, one sentence for each."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModel, AutoTokenizer

import robustopt as ro

NAME, EACH = "sentence-transformers/all-MiniLM-L6-v2", int(sys.argv[1]) if sys.argv[1:] else 60
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME, model_input_names=["input_ids", "attention_mask"])


def tokens(texts):
    return dict(tokenizer(list(texts), padding=True, return_tensors="pt"))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = AutoModel.from_pretrained(NAME), nn.Identity()

    def forward(self, input_ids, attention_mask):
        words = self.encoder(input_ids, attention_mask)[0] * attention_mask[..., None]
        return self.head(F.normalize(words.sum(1)))


file = Path(os.environ.get("ROBUSTOPT_DATA", "."), "clinc150/data_full.json")
rows = [row for n, row in enumerate(json.loads(file.read_text())["train"]) if n % 100 < EACH]
texts, intents = zip(*sorted(rows, key=lambda row: len(row[0])), strict=True)
model = Classifier().eval().requires_grad_(False)
x = torch.cat([model(**tokens(texts[n : n + 100])) for n in range(0, len(texts), 100)])
split = ro.Episodes(ways=30, queries=2, validation_classes=0).split((x, intents))

projection = nn.Linear(384, 384, bias=False)
nn.init.eye_(projection.weight)
robust = ro.AdversarialAdapter(ro.ProtoNet(projection, metric="cosine"), F.cross_entropy)
optimizer = ro.SharpnessMetaOptimizer(torch.optim.Adam(robust.parameters(), 1e-3))
test = split.test(300)
print(f"untrained class mean: {ro.accuracy(robust, test).mean():.1f}%")
for _ in range(5 * EACH):
    tasks = split.train(4)
    optimizer.step(lambda tasks=tasks: robust.backward(tasks))
print(f"meta-trained:         {ro.accuracy(robust, test).mean():.1f}%")

examples = ["play some jazz", "how much is in my savings", "book a table for two"]
model.head = robust.clone().adapt_to(model(**tokens(examples)), torch.arange(3)).export()
asked = tokens(["put on a song", "reserve dinner for us tonight"])
sizes = {key: [torch.export.Dim.AUTO] * 2 for key in asked}
program = torch.export.export(model, (), asked, dynamic_shapes=sizes)
torch.export.save(program, "intents.pt2")
print("exported:", [examples[n] for n in program.module()(**asked).argmax(1)])
