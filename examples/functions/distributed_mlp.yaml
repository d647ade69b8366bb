model: distributed_mlp:train_model
data: digits.parquet
objective: {accuracy: max}
budget: {trials: 8, epochs: 5}
resources: {processes: 2, cpus: 2}
space:
  width: {int: [8, 256], log: true}
  lr: {log: [1e-3, 1]}
baseline: {width: 16, lr: 0.01}
