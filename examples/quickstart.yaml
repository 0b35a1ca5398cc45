# Robust Meta-SGC on a nearest-neighbour graph of scikit-learn's digits. It needs no download.
dataset: {name: digits, neighbours: 10}
backbone: {name: sgc, hops: 2, hidden: 16}
sampler: {name: episodes, ways: 2, shots: 1, queries: 12, max_splits: 10}
learner: {name: maml, lr: 0.5}
adaptation:
  steps: 5
  adversary: {name: wasserstein, penalty: 0.76}
sharpness: {radius: 0.05, probability: 0.01}
training: {steps: 100, tasks: 5, lr: 0.003}
seed: 0
