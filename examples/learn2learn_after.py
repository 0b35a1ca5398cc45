"""MAML on five-way tasks of scikit-learn's digits."""

import sys

import learn2learn as l2l
import torch
import torch.nn.functional as F
from learn2learn.data.transforms import FusedNWaysKShots, LoadData, RemapLabels
from sklearn.datasets import load_digits
from torch import nn

import robustopt as ro

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
digits = l2l.data.MetaDataset(torch.utils.data.TensorDataset(pixels.float() / 16, labels))
transforms = [FusedNWaysKShots(digits, n=5, k=2), LoadData(digits), RemapLabels(digits)]
taskset = l2l.data.Taskset(digits, transforms)

model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 5))
maml = ro.AdversarialAdapter(l2l.algorithms.MAML(model, lr=0.5), F.cross_entropy, steps=1)
opt = ro.SharpnessMetaOptimizer(torch.optim.Adam(maml.parameters(), lr=0.01))

for step in range(int(sys.argv[1]) if sys.argv[1:] else 200):
    opt.zero_grad()
    tasks = [taskset.sample() for _ in range(8)]
    for x, y in opt.replay(tasks):
        learner = maml.clone()
        learner.adapt_to(x[::2], y[::2])
        loss = learner.meta_loss(x[1::2], y[1::2])
        loss.backward()
    opt.step()
    if step % 20 == 0:
        print(f"step {step}: query loss {loss.item():.3f}")
