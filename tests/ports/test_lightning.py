import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import robustopt as ro
from reference import loop_loss, random_tasks


@pytest.fixture
def fit(lightning, tmp_path):
    class Module(lightning.LightningModule):
        def __init__(self, model, loss, optimizer):
            super().__init__()
            self.model, self.loss, self.optimizer = model, loss, optimizer

        def training_step(self, batch, _):
            return self.loss(self.model, batch)

        def configure_optimizers(self):
            return self.optimizer(self.parameters())

    def run(model, loss, optimizer, batches, resume=False, scaled=False, **settings):
        if scaled:
            scaler = torch.amp.GradScaler("cpu", 256.0)
            settings["plugins"] = lightning.pytorch.plugins.MixedPrecision(
                "16-mixed", "cpu", scaler
            )
        quiet = dict.fromkeys(
            ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False
        )
        trainer = lightning.Trainer(**{"max_epochs": 1, "accelerator": "cpu", **quiet, **settings})
        file = tmp_path / "run.ckpt"
        trainer.fit(
            Module(model, loss, optimizer), iter_of(batches), ckpt_path=file if resume else None
        )
        trainer.save_checkpoint(file)
        return [weight.detach() for weight in model.parameters()]

    return run


def iter_of(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)


def parts():
    maml = ro.MAML(nn.Sequential(nn.Linear(30, 4), nn.Tanh(), nn.Linear(4, 2)), 0.1)
    return maml, [vars(random_tasks()) for _ in range(4)]


def meta_loss(adapter, batch):
    return adapter.meta_loss(ro.Tasks(**batch))


def sharp(probability, base=torch.optim.Adam, lr=0.01):
    return lambda weights: ro.SharpnessMetaOptimizer(base(weights, lr), probability=probability)


@pytest.mark.parametrize("probability", [0, 0.01, 1])
def test_accumulated_batches_all_count(fit, probability):
    model = nn.ParameterList([torch.zeros(())])
    optimizer = sharp(probability, torch.optim.SGD, 1)
    (w,) = fit(model, lambda m, b: m[0] * b, optimizer, [10.0, 2.0], accumulate_grad_batches=2)
    assert w == -6


@pytest.mark.parametrize("precision", [{}, {"precision": "bf16-mixed"}, {"scaled": True}], ids=str)
def test_with_the_wrappers_off_it_equals_the_plain_module(fit, precision):
    maml, batches = parts()
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, **precision}
    plain = ro.AdversarialAdapter(copy.deepcopy(maml), F.cross_entropy, adversary=None)
    ported = fit(plain, meta_loss, sharp(0, torch.optim.SGD, 0.1), batches, **settings)
    original = fit(
        maml,
        lambda m, b: loop_loss(m, ro.Tasks(**b), 1),
        lambda w: torch.optim.SGD(w, 0.1),
        batches,
        **settings,
    )
    torch.testing.assert_close(ported, original, rtol=0, atol=1e-3 if precision else 1e-6)


def test_a_scaler_takes_ordinary_steps_and_says_so(fit):
    maml, batches = parts()
    robust, twin = (ro.AdversarialAdapter(m, F.cross_entropy) for m in (maml, copy.deepcopy(maml)))
    with pytest.warns(UserWarning, match="bfloat16"):
        found = fit(robust, meta_loss, sharp(1), batches, scaled=True)
    torch.testing.assert_close(found, fit(twin, meta_loss, sharp(0), batches, scaled=True))


def test_manual_optimisation_is_sharpness_aware_through_replay(lightning):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.w, self.automatic_optimization = nn.Parameter(torch.ones(())), False

        def training_step(self, batch, _):
            optimizer = self.optimizers()
            optimizer.zero_grad()
            for task in optimizer.replay([batch]):
                self.manual_backward(task * self.w**2)
            optimizer.step()
            optimizer.observe(1.0, 1.0)

        def configure_optimizers(self):
            inner = torch.optim.SGD([self.w], 0.1)
            return ro.SharpnessMetaOptimizer(inner, radius=0.5, probability=1)

    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet)
    trainer.fit(module := Module(), iter_of([1.0, 1.0]))
    assert module.w.item() == pytest.approx(0.7 - 0.2 * 1.2)


@pytest.mark.parametrize("framework", ["fabric", "accelerate"])
def test_a_prepared_optimizer_replays_steers_and_averages(lightning, accelerate, framework):
    w = nn.Parameter(torch.ones(()))
    own = ro.SharpnessMetaOptimizer(torch.optim.SGD([w], 0.1), radius=0.5)
    if framework == "fabric":
        optimizer = lightning.Fabric(accelerator="cpu").setup_optimizers(own)
    else:
        optimizer = accelerate.Accelerator(cpu=True).prepare(own)
    optimizer.observe(0.01, 1.0)
    for _ in range(2):
        optimizer.zero_grad()
        for _ in optimizer.replay([0]):
            (w**2).backward()
        optimizer.step()
    assert (own.probability, w.item()) == pytest.approx((1, 0.46))
    with optimizer.averaged():
        assert w.item() == pytest.approx(0.25 * 0.7 + 0.75 * 0.46)


def test_a_resumed_run_equals_an_uninterrupted_one(fit):
    maml, batches = parts()
    first, second, whole = (
        ro.AdversarialAdapter(copy.deepcopy(maml), F.cross_entropy) for _ in range(3)
    )
    fit(first, meta_loss, sharp(0.5), batches)
    resumed = fit(second, meta_loss, sharp(0.5), batches, resume=True, max_epochs=2)
    torch.testing.assert_close(
        resumed, fit(whole, meta_loss, sharp(0.5), batches, max_epochs=2), rtol=0, atol=0
    )
