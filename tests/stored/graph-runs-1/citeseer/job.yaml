dataset: citeseer
backbone: smoothed
sampler: {name: episodes, max_splits: 1, train_classes: [0, 1], validation_classes: [2, 3], test_classes: [4, 5]}
learner: proto-maml
training: {steps: 2, lr: 0.1, validate_every: 2, validation_tasks: 2}
methods: [robust]
episodes: 2
