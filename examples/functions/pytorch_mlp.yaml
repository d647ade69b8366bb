model: pytorch_mlp:train_model
objective: {accuracy: max}
budget: {trials: 16, epochs: 10}
space:
  width: {int: [8, 256], log: true}
  lr: {log: [1e-3, 1]}
baseline: {width: 16, lr: 0.01}
