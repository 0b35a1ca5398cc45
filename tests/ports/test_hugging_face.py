import pytest
import torch
import torch.nn.functional as F

import robustopt as ro
from reference import close, gradient

pytestmark = pytest.mark.usefixtures("float64")


def loss(outputs, y):
    return F.cross_entropy(outputs.logits, y)


@pytest.fixture
def model(transformers):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 20}
    config = transformers.BertConfig(num_hidden_layers=1, attn_implementation="eager", **sizes)
    return transformers.BertForSequenceClassification(config).eval()


@pytest.fixture
def tasks(transformers):
    def sentences():
        real = torch.arange(5) < torch.randint(2, 5, (4, 4, 1))
        return transformers.BatchEncoding(
            {"input_ids": torch.randint(1, 20, real.shape) * real, "attention_mask": real.long()}
        )

    y = torch.tensor([0, 1, 0, 1]).repeat(4, 1)
    return ro.Tasks(sentences(), y, sentences(), y)


@pytest.mark.parametrize("path", ["loop", "stacked"])
def test_with_the_wrappers_off_it_equals_learn2learn(l2l, model, tasks, path):
    maml, logits = l2l.algorithms.MAML(model, 0.1), []

    def original():
        for x, y, query_x, query_y in tasks:
            learner = maml.clone()
            learner.adapt(loss(learner(**x), y))
            logits.append((outputs := learner(**query_x)).logits.detach())
            (loss(outputs, query_y) / 4).backward()

    plain = ro.AdversarialAdapter(maml, loss, adversary=None, path=path)
    close(gradient(model, lambda: plain.backward(tasks)), gradient(model, original))
    close(
        plain.predict(ro.Tasks(tasks.support_x, tasks.support_y, tasks.query_x)).logits,
        torch.stack(logits),
    )


def test_it_is_attacked_measured_and_exported(transformers, model, tasks):
    maml = ro.MAML(model, 0.1, adapted=["classifier"])
    robust = ro.AdversarialAdapter(maml, loss, attack_layer="bert.embeddings")
    scores = ro.evaluate({"": robust}, tasks, ro.robustness_measures(3)).scores[""]
    assert (scores["l2 attack=0.1"] <= scores["accuracy"]).all()
    x, y, query_x, _ = next(iter(tasks))
    exported = robust.clone().adapt_to(transformers.BatchEncoding(x), y).export()
    program = torch.export.export(exported, (), query_x).module()
    close(program(**query_x).logits, robust.predict(tasks).logits[0])
