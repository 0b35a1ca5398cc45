# Robust Meta-SGC on a nearest-neighbour graph of scikit-learn's digits. It needs no download.
dataset: {name: digits, neighbours: 10}
backbone: {name: sgc, hops: 2, hidden: 16}
sampler: {name: walk-episodes, length: 40, ways: 2, shots: 1, queries: 12, max_splits: 45}
learner: {name: maml, lr: 0.5}
adaptation: {steps: 5}
training: {steps: 300, tasks: 32, lr: 0.003}
attacks: [0.3]
episodes: 30
seed: 0
