"""Every operator on the list gives each task of a batch what it gives that task alone."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import robustopt as ro
from reference import gradient, random_tasks

pytestmark = pytest.mark.usefixtures("float64")
INDEX = torch.tensor([2, 0, 0, 3])


def image(x):
    return x.reshape(1, 1, 4, 4)


def volume(x):
    return x.reshape(1, 2, 2, 2, 2)


def positive(x):
    return x @ x.T + torch.eye(4)


def order(x):
    return x.argsort(1)


# Each takes two different 4 × 4 matrices that depend on a task's samples and its weights.
USES = {
    "softmax": lambda x, y: [x.softmax(0), x.log_softmax(1), x.logsumexp(0), F.glu(x)],
    "sums": lambda x, y: [x.sum(), x.sum(0), x.mean(), x.mean(1), x.cumsum(0), x.cumprod(1)],
    "products": lambda x, y: [x.prod(1), x.prod()],
    "extremes": lambda x, y: [x.amax(0), x.amin(1), x.max(), x.max(0)[0], x.min(1)[0], x.min()],
    "ranks": lambda x, y: [x.argmax(0), x.argmin(), x.sort(0)[0], x.topk(2)[0]],
    "spread": lambda x, y: [x.var(0), x.std(), *torch.var_mean(x, 1), *torch.std_mean(x, 0)],
    "norms": lambda x, y: [x.norm(dim=0), F.normalize(x), torch.ops.aten.norm(x, 2, [1])],
    "logic": lambda x, y: [(x > 0).any(0), (x > -1).all(1), (x > 0).any(), x.where(y > 0, y)],
    "joins": lambda x, y: [torch.cat([x, y, torch.eye(4)]), torch.stack([x, y], 1), *x.unbind(1)],
    "parts": lambda x, y: [x[1:, ::2], x[0], *x.split(3), *x.split(4), *x.split([1, 3], 1)],
    "moves": lambda x, y: [x[0].t(), image(x).transpose(1, 2), image(x).permute(3, 1, 0, 2)],
    "shapes": lambda x, y: [x[None].squeeze(0), torch.ops.aten._unsafe_view(x, [16]), x.view(-1)],
    "copies": lambda x, y: [x[:1].expand(3, 4), x.repeat(2, 1), x.flip(0), x.roll(1, 1)],
    "bands": lambda x, y: [x.unfold(1, 2, 1), x.diagonal(), x.diag_embed(), x.tril(), x.triu(1)],
    "pads": lambda x, y: [
        F.pad(v, [1, 1] * (v.ndim - 2), mode)
        for mode in ("constant", "reflect", "replicate")
        for v in (x[None], image(x))
    ],
    "pools": lambda x, y: [
        *(F.max_pool1d(x[None], 2), F.max_pool2d(image(x), 2), F.max_pool3d(volume(x), 2)),
        *(F.avg_pool2d(image(x), 2), F.avg_pool3d(volume(x), 2)),
        *(F.adaptive_max_pool2d(image(x), 3), F.adaptive_avg_pool2d(image(x), 3)),
        F.adaptive_avg_pool3d(volume(x), (1, 2, 1)),
    ],
    "resizing": lambda x, y: [
        *(F.interpolate(x[None], 6), F.interpolate(image(x), 6), F.unfold(image(x), 2)),
        F.interpolate(image(x), 6, mode="bilinear"),
        *(F.pixel_shuffle(x.view(1, 4, 2, 2), 2), F.pixel_unshuffle(image(x), 2)),
    ],
    "matrices": lambda x, y: [
        *(x @ y, x @ y[0], x[None] @ y[None], x[None].bmm(y[None]), x.mv(y[0]), x[0].dot(y[0])),
        *(torch.addmm(y, x, y, beta=2), torch.baddbmm(x, x[None], y[None]), F.linear(x, y[0])),
        *(torch.einsum("ab,cb->ac", x, y), torch.einsum("ab,ac->bc", x, y)),
    ],
    "solving": lambda x, y: [
        *(torch.linalg.solve(positive(x), y), torch.linalg.solve(positive(x), y[0])),
        *(torch.linalg.inv(positive(x)), root := torch.linalg.cholesky(positive(x))),
        *(torch.cholesky_solve(y, root), torch.linalg.solve_triangular(root, y, upper=False)),
    ],
    "look-ups": lambda x, y: [
        *(x[INDEX], x[:, order(y)[0]], x.index_select(1, INDEX), x.gather(1, order(y))),
        *(F.embedding(order(y), x, padding_idx=1), F.one_hot(order(y), 4)),
        *(x.scatter(1, order(y), y), x.scatter_add(1, order(y) // 2, y), x.index_add(0, INDEX, y)),
    ],
    "convolutions": lambda x, y: [
        F.conv2d(image(x), y.view(4, 1, 2, 2), y[0], 1, 1, 2),
        F.conv1d(x[None], y.view(4, 2, 2), y[0], groups=2),
        F.conv_transpose2d(image(x), y.view(1, 4, 2, 2), stride=2, output_padding=1),
        F.conv3d(volume(x), y.view(1, 2, 2, 2, 2), padding=1, stride=2),
        F.conv2d(image(x).repeat(1, 1, 30, 30), image(y)).mean(2),
    ],
    "layers": lambda x, y: [
        *(F.layer_norm(x, [4], y[0], y[1]), F.layer_norm(x, [4, 4], y), F.rms_norm(x, [4], y[0])),
        *(
            F.batch_norm(x, None, None, y[0], y[1], True),
            F.batch_norm(x, None, None, training=True),
        ),
        *(F.group_norm(x[None], 2, y[0], y[1]), F.instance_norm(x[None], weight=y[0], bias=y[1])),
    ],
    "attention": lambda x, y: [
        F.scaled_dot_product_attention(x, y, y, is_causal=True),
        F.scaled_dot_product_attention(x, y, x, y > 0.3),
        F.scaled_dot_product_attention(x, y, x, y, scale=0.2),
    ],
    "losses": lambda x, y: [
        F.cross_entropy(x, y.argmax(1), torch.arange(1.0, 5)),
        F.cross_entropy(x, y.argmax(1), label_smoothing=0.1),
        *(F.cross_entropy(x, y.softmax(1)), F.nll_loss(x, y.argmax(1), ignore_index=0)),
        *(F.mse_loss(x, y), F.smooth_l1_loss(x, y), F.huber_loss(x, y, delta=0.3)),
        F.binary_cross_entropy(x.sigmoid(), (y > 0).double()),
        F.binary_cross_entropy_with_logits(x, y.sigmoid()),
    ],
    "activations": lambda x, y: [
        *(f(x) for f in (F.gelu, F.silu, F.mish, F.elu, F.celu, F.softplus, F.hardtanh)),
        *(f(x) for f in (F.hardswish, F.leaky_relu, F.logsigmoid, torch.erf)),
        *(F.hardsigmoid(x.detach()), F.threshold(x, 0.1, 2), F.prelu(x, y[0])),
    ],
    "entries": lambda x, y: [
        *(
            x.masked_fill(y > 0, 2),
            x.masked_fill(y > 0, y.sum()),
            1 - x,
            x.detach() // 0.3,
            x * y.sum(),
            x + y[0],
            x.clone().mul_(y),
        ),
        *(torch.zeros_like(x), torch.ones_like(x), torch.full_like(x, 2), x.new_ones(3)),
        *(x.clone().fill_(2), x.clone().zero_(), (order(x).float() * y[0, 0].detach().round())),
    ],
}


class Uses(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.first, self.second, self.use = nn.Linear(3, 4), nn.Linear(3, 4), use

    def forward(self, x):
        x, y = self.first(x).tanh(), self.second(x).tanh()
        parts = torch.cat([part.flatten().double() for part in self.use(x, y)])
        return x * (parts * torch.arange(len(parts)).cos()).mean().sin()


@pytest.mark.parametrize("name", USES)
def test_a_batch_equals_the_loop_through_the_second_derivative(name, capfd):
    maml, tasks = ro.MAML(Uses(USES[name]), 0.5), random_tasks(4, 4, 4, (3,))
    loop, stacked = (
        ro.AdversarialAdapter(maml, F.cross_entropy, steps=2, adversary=None, path=path)
        for path in ("loop", "stacked")
    )
    slopes = [gradient(maml, lambda a=a: a.backward(tasks)) for a in (stacked, loop)]
    torch.testing.assert_close(*slopes, rtol=1e-9, atol=1e-11)
    assert "batching rule" not in capfd.readouterr().err


@pytest.mark.parametrize("both_ways", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_and_cells_equal_their_kernels(kind, both_ways):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = kind(3, 2, 2, bias=both_ways, bidirectional=both_ways)
            self.cell = getattr(nn, f"{kind.__name__}Cell")(2 + 2 * both_ways, 2)

        def forward(self, x):
            outputs, state = self.layers(x.transpose(0, 1))
            last, state = (v[0] if kind is nn.LSTM else v for v in (self.cell(outputs[1]), state))
            return last + state.sum(0)

    maml, tasks = ro.MAML(Recurrent(), 0.5), random_tasks(shape=(5, 3))
    adapters = [ro.AdversarialAdapter(maml, F.cross_entropy, path=p) for p in ("stacked", "loop")]
    torch.testing.assert_close(*(gradient(maml, lambda a=a: a.backward(tasks)) for a in adapters))


@pytest.mark.parametrize(
    "draw",
    [
        *(torch.rand_like, torch.randn_like, lambda x: torch.randn(x.shape), F.dropout),
        *(lambda x: x.sigmoid().bernoulli(), lambda x: F.dropout1d(x[..., None])[..., 0]),
    ],
)
def test_every_task_draws_numbers_of_its_own(draw):
    maml = ro.MAML(Uses(lambda x, y: [draw(x)]), 0.0)
    tasks = ro.Tasks.cat([random_tasks(1, 4, 4, (3,))] * 2)
    plain = ro.AdversarialAdapter(maml, F.cross_entropy, adversary=None, path="stacked")
    assert not torch.allclose(*plain.predict(tasks))


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d])
def test_the_meta_loss_has_a_second_derivative_of_its_own(norm):
    model = nn.Sequential(nn.Linear(30, 3), norm(3), nn.Linear(3, 2))
    plain = ro.AdversarialAdapter(ro.MAML(model, 0.1), F.cross_entropy, adversary=None)
    tasks = random_tasks(4, shape=(30,))
    assert plain.explain(tasks).kind != "loop"

    def loss(scale):
        return plain.meta_loss(tasks.map_inputs(lambda x: x * scale.repeat(10)))

    assert torch.autograd.gradgradcheck(loss, torch.rand(3, requires_grad=True))


def test_attention_in_half_precision_does_not_overflow():
    class Attends(nn.Linear):
        def forward(self, x):
            return super().forward(F.scaled_dot_product_attention(x, x, x).mean(1) / 40)

    tasks = random_tasks(shape=(3, 64)).map_inputs(lambda x: 40 * x.half())
    maml = ro.MAML(Attends(64, 2).half(), 0.01)
    losses = [
        ro.AdversarialAdapter(maml, F.cross_entropy, adversary=None, path=path).meta_loss(tasks)
        for path in ("stacked", "loop")
    ]
    torch.testing.assert_close(*losses, rtol=0.02, atol=0)


def test_a_support_set_whose_labels_are_all_ignored_takes_no_step():
    maml, tasks = ro.MAML(nn.Linear(30, 2), 0.5), random_tasks()
    tasks.support_y[1] = -100
    outputs = ro.AdversarialAdapter(maml, F.cross_entropy, path="stacked").predict(tasks)
    torch.testing.assert_close(outputs[1], maml(tasks.query_x[1]))
