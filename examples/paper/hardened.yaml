# The reference settings, trained to resist an l2 attack of 5%, with a margin on the queries.
dataset: cora
backbone: {name: sgc, hops: 2, hidden: 16, normalize: rows}
sampler: {name: episodes, ways: 2, shots: 1, queries: 12}
learner: {name: maml, lr: 0.5}
adaptation:
  steps: 5
  adversary: {name: norm-ball, radius: 0.05, steps: 1}
  query_adversary: {name: norm-ball, radius: 0.065, steps: 1}
  query_weight: 0.7
sharpness: {radius: 0.05, probability: 0.01}
training: {steps: 300, tasks: 5, lr: 0.003, validate_every: 50, validation_tasks: 50}
methods: [untrained, plain, robust]
episodes: 100
