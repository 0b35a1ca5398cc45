dataset: digits
backbone: {name: sgc, hidden: 2}
sampler: {name: episodes, max_splits: 1}
training: {steps: 10, tasks: 2, validate_every: 10, validation_tasks: 8}
methods: [plain, robust]
episodes: 2
