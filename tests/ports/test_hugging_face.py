import copy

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


@pytest.fixture
def gpt(transformers, float64):
    config = transformers.GPT2Config(vocab_size=9, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    ids = torch.randint(9, (2, 6, 3, 5))
    tasks = ro.Tasks({"input_ids": ids[0]}, ids[0], {"input_ids": ids[1]}, ids[1])
    return transformers.GPT2LMHeadModel(config).eval(), tasks


def next_token(outputs, y):
    return F.cross_entropy(outputs.logits[:, :-1].mT, y[:, 1:])


def test_a_language_model_is_attacked_at_its_embedding_and_may_return_a_cache(gpt):
    model, tasks = gpt
    maml, found = ro.MAML(model, 0.1), []
    for settings in {"path": "stacked"}, {"path": "loop", "attack_layer": "transformer.wte"}:
        model.zero_grad()
        _, outputs = ro.AdversarialAdapter(maml, next_token, **settings).backward(
            tasks, return_outputs=True
        )
        assert outputs.past_key_values is None
        found.append([outputs.logits, *(weight.grad for weight in model.parameters())])
    torch.testing.assert_close(*found)


def test_gradient_checkpointing_changes_no_meta_gradient(gpt):
    (model, tasks), found = gpt, []
    for layer in model.train().modules():
        layer.p = 0.0
    for _ in range(2):
        model.zero_grad()
        ro.AdversarialAdapter(ro.MAML(model, 0.1), next_token, steps=2).backward(tasks)
        found.append([weight.grad for weight in model.parameters()])
        model.gradient_checkpointing_enable()
    torch.testing.assert_close(*found)


def test_an_exported_lora_model_shares_the_frozen_base_until_it_is_merged(gpt, peft):
    lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    model, (x, y, *_) = peft.get_peft_model(gpt[0], lora), next(iter(gpt[1]))
    exported = (
        ro.AdversarialAdapter(ro.MAML(model, 0.1), next_token).clone().adapt_to(x, y).export()
    )
    before, address = copy.deepcopy(model.state_dict()), torch._C._data_address
    exported(**x)
    for own, prior in zip(exported.parameters(), model.parameters(), strict=True):
        assert (address(own) == address(prior)) != prior.requires_grad
    exported.merge_and_unload()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
