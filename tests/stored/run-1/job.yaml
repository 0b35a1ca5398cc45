dataset: digits
backbone: {name: sgc, hidden: 2}
sampler: {name: episodes, max_splits: 1}
training: {steps: 2, validate_every: 2, validation_tasks: 2}
methods: [robust]
episodes: 2
