# meta-tail2vec with and without the two robust wrappers, scored on held-out head nodes.
# Run it from the folder above, or give `edges` and `embeddings` the paths of your own files.
dataset: {name: embedded, edges: examples/meta_tail2vec.adjlist}
backbone: {name: tail-regressor, hidden: 64}
sampler: {name: locality-tasks, fanout: [10, 5]}
learner: {name: maml, lr: 0.5}
adaptation:
  steps: 2
  adversary: wasserstein
sharpness: {radius: 0.05, probability: 0.01}
training: {steps: 50, tasks: 4, lr: 0.003, validation_tasks: 20}
methods: [untrained, plain, robust]
episodes: 50
