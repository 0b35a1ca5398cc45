dataset: digits
backbone: hop-mix
sampler: {name: episodes, max_splits: 1}
learner: proto-maml
training: {steps: 2, lr: 0.1, validate_every: 2, validation_tasks: 2}
methods: [robust]
episodes: 2
