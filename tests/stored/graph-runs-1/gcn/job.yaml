dataset: digits
backbone: {name: gcn, hidden: 2, width: 4}
sampler: {name: episodes, max_splits: 1}
learner: {name: maml, lr: 0.1}
training: {steps: 2, lr: 0.1, validate_every: 2, validation_tasks: 2}
methods: [robust]
episodes: 2
