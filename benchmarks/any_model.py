"""Hold the automatic path to the loop, in answer and in time, on models it was not tuned to."""

import copy

import click
import torch
import torch.nn.functional as F
from torch import nn

import robustopt as ro
from timing import race, table

WAYS = 5


class Highway(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates, self.moves = (nn.ModuleList(nn.Linear(200, 200) for _ in "abc") for _ in "ab")
        self.head = nn.Linear(200, WAYS)

    def forward(self, x):
        for gate, move in zip(self.gates, self.moves, strict=True):
            share = gate(x).sigmoid()
            x = share * move(x).relu() + (1 - share) * x
        return self.head(x)


class SwiGLU(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.RMSNorm(256), nn.Linear(256, WAYS)
        self.up, self.down = (nn.Parameter(torch.randn(*s) / 20) for s in [(256, 1024), (512, 256)])

    def forward(self, x):
        gate, value = (self.norm(x) @ self.up).chunk(2, -1)
        return self.head(x + torch.einsum("ni,io->no", F.silu(gate) * value, self.down))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(128, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(128, 128), nn.Mish(), nn.Linear(128, WAYS)) for _ in range(4)
        )

    def forward(self, x):
        answers = torch.stack([expert(x) for expert in self.experts], 1)
        return (self.router(x).softmax(-1).unsqueeze(-1) * answers).sum(1)


class DeepSet(nn.Module):
    def __init__(self):
        super().__init__()
        self.each = nn.Sequential(nn.Linear(3, 64), nn.ReLU(inplace=True), nn.Linear(64, 128))
        self.head = nn.Linear(128, WAYS)

    def forward(self, points):
        return self.head(self.each(points).max(1).values)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.norm = nn.Conv2d(3, 96, 8, 8), nn.LayerNorm(96)
        self.tokens, self.channels = nn.Linear(16, 16), nn.Linear(96, 96)
        self.head = nn.Linear(96, WAYS)

    def forward(self, x):
        x = self.patches(x).flatten(2)
        x = (x + F.gelu(self.tokens(x))).transpose(1, 2)
        return self.head((x + self.channels(self.norm(x))).mean(1))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 24, 3, 2, 1), nn.Linear(24, WAYS)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(24, 24, 3, 1, 1, bias=False), nn.BatchNorm2d(24)) for _ in "abc"
        )

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            out = block(x)
            out += x
            x = F.max_pool2d(F.leaky_relu(out), 2)
        return self.head(x.mean((2, 3)))


class TextCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(5000, 64, padding_idx=0), nn.Linear(96, WAYS)
        self.grams = nn.ModuleList(nn.Conv1d(64, 32, size) for size in (2, 3, 4))

    def forward(self, tokens):
        x = self.words(tokens).permute(0, 2, 1)
        return self.head(torch.cat([gram(x).relu().amax(2) for gram in self.grams], 1))


class BiLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.reader = nn.LSTM(20, 48, batch_first=True, bidirectional=True)
        self.query, self.head = nn.Linear(96, 1), nn.Linear(96, WAYS)

    def forward(self, x):
        states = self.reader(x)[0]
        return self.head((self.query(states).softmax(1) * states).sum(1))


class TiedAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.code, self.head = nn.Linear(784, 128), nn.Linear(784, WAYS)

    def forward(self, x):
        x = x.view(x.size(0), -1)
        return self.head(x - F.linear(self.code(x).tanh(), self.code.weight.t()))


class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(100, 64), nn.Linear(33, WAYS)

    def forward(self, x):
        return self.head(torch.fft.rfft(self.first(x)).abs())


MODELS = {
    Highway: (200,),
    SwiGLU: (256,),
    Experts: (128,),
    DeepSet: (40, 3),
    Mixer: (3, 32, 32),
    ResNet: (3, 32, 32),
    TextCNN: (20,),
    BiLSTM: (8, 20),
    TiedAutoencoder: (28, 28),
    Fourier: (100,),
}


def cell(kind, count, steps, seconds):
    shape, y = (2, count, WAYS, *MODELS[kind]), torch.arange(WAYS).repeat(count, 1)
    model, x = kind(), torch.randint(5000, shape) if kind is TextCNN else torch.randn(shape)

    def runners(dtype):
        inputs = x.to(dtype) if x.is_floating_point() else x
        tasks = ro.Tasks(inputs[0], y, inputs[1], y)
        for path in "loop", None:
            maml = ro.MAML(copy.deepcopy(model).to(dtype), 0.01)
            plain = ro.AdversarialAdapter(
                maml, F.cross_entropy, steps=steps, adversary=None, path=path
            )
            plain.backward(tasks)
            yield plain, tasks

    exact, found = (
        torch.cat([weight.grad.flatten() for weight in plain.parameters()])
        for plain, _ in runners(torch.float64)
    )
    if not (found - exact).norm() <= 1e-9 * exact.norm():
        raise SystemExit(f"{kind.__name__} disagrees with the loop on {count} tasks.")
    (loop, tasks), (chosen, _) = runners(torch.float32)
    calls = {"loop": lambda: loop.backward(tasks), "chosen": lambda: chosen.backward(tasks)}
    times = race(calls, seconds, "cpu")
    return f"{times['loop'] / times['chosen']:.2f}x {chosen.explain(tasks).kind}"


@click.command(help=__doc__)
@click.option("--steps", default=3, show_default=True)
@click.option("--seconds", default=1.0, show_default=True, help="Time spent on each cell.")
def main(steps, seconds):
    torch.set_num_threads(1)
    counts = 2, 4, 16, 64
    with ro.seeded(0):
        rows = (
            [kind.__name__, *(cell(kind, n, steps, seconds) for n in counts)] for kind in MODELS
        )
        table(["Model", *(f"{count} tasks" for count in counts)], rows)


if __name__ == "__main__":
    main()
