dataset: digits
backbone: {name: perceptron, hidden: 32}
sampler: {name: odd-and-even, shots: 2}
adaptation:
  steps: 5
  adversary: {name: uniform-noise, radius: 0.02}
training: {steps: 20}
methods: [plain, robust]
