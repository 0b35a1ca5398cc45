# The method of Sadeghi and Giannakis, with the settings of Meta-GNN wherever they give none.
dataset: cora
backbone: {name: sgc, hops: 2, hidden: 16, normalize: rows}
sampler: {name: episodes, ways: 2, shots: 1, queries: 12}
learner: {name: maml, lr: 0.5}
adaptation:
  steps: 5  # Each makes two updates, so plain Meta-SGC gets 10.
  adversary: {name: wasserstein, penalty: 0.76}
  query_adversary: null
sharpness: {radius: 0.05, probability: 0.01, average: false}
training: {steps: 1000, tasks: 5, lr: 0.003, validate_every: 50, validation_tasks: 50}
methods: [plain, robust]
episodes: 100
