# MF-GCN for two CPU cores and a few minutes, on simulated traffic or on a few days of AIS. The
# models are small, and every trial, the baseline too, skips most of the uneventful training steps.
name: mfgcn-quick
model: mfgcn
generate: {segments: 500, abnormal_share: 0.4}
objective: {ap: max}
budget: {trials: 16, epochs: 10}
seed: 0
space:
  interval: [5, 10, 20, 30]
  graphs: {int: [2, 4]}
  edge_threshold: {float: [0.3, 0.95]}
  pooling: [mean, max, min]
  window: [2, 3]
  neighbours: 1
  features: key
  calm_share: 0.2
  width: 32
  depth: 1
  projection_layers: [2, 3]
  output_layers: [2, 3]
  skip: true
  dropout: {float: [0.0, 0.15]}
  label_softness: {float: [0.4, 1.2]}
  margin_weight: {float: [0.5, 4.0]}
  optimizer: adamw
  schedule: cosine
  warmup_epochs: 1
  lr: {log: [3.0e-3, 1.5e-2]}
  weight_decay: 0.05
  batch_size: 128
start_from:
  - {interval: 5, graphs: 2, edge_threshold: 0.75, pooling: mean, window: 3,
     projection_layers: 3, output_layers: 3, dropout: 0.0, label_softness: 0.5, margin_weight: 3.0,
     lr: 1.0e-2}
  - {interval: 10, graphs: 2, edge_threshold: 0.75, pooling: mean, window: 2,
     projection_layers: 2, output_layers: 2, dropout: 0.1, label_softness: 1.0, margin_weight: 1.0,
     lr: 5.0e-3}
keep: 3
confirm: {finalists: 1, seeds: 3, max_seeds: 3}
