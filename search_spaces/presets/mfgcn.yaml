# MF-GCN at the paper's scale: 500 segments, 47 of them abnormal, and 30 epochs. That leaves about
# three test events for each task; to rank models closely, generate more and pass --data.
name: mfgcn
model: mfgcn
generate: {segments: 500}
objective: {ap: max}
budget: {trials: 64, epochs: 30}
seed: 0
space:
  interval: [5, 10, 20, 30]
  graphs: {int: [2, 10]}
  edge_threshold: {float: [0.0, 0.95]}
  pooling: [mean, max, min]
  similarity: [cosine, euclidean, manhattan]
  window: {int: [2, 8]}
  branches: [both, semantic, attentive]
  neighbours: {int: [1, 3]}
  features: [all, key]
  water: [trend, gru]
  width: [32, 64, 96]
  depth: {int: [1, 3]}
  projection_layers: {int: [1, 3]}
  output_layers: {int: [1, 3]}
  skip: [false, true]
  dropout: {float: [0.0, 0.4]}
  class_weight: {log: [1.0, 10.0]}
  label_softness: {float: [0.0, 1.5]}
  margin_weight: {float: [0.0, 5.0]}
  optimizer: adamw
  schedule: cosine
  warmup_epochs: 1
  lr: {log: [1.0e-4, 1.5e-2]}
  weight_decay: {log: [1.0e-4, 0.3]}
  batch_size: [32, 64, 128]
start_from:
  - {interval: 5, graphs: 2, edge_threshold: 0.75, pooling: mean, similarity: cosine, window: 3,
     branches: both, neighbours: 1, features: key, water: trend, width: 32, depth: 1,
     projection_layers: 3, output_layers: 3, skip: true, dropout: 0.0, class_weight: 1.0,
     label_softness: 0.5, margin_weight: 3.0, lr: 1.0e-2, weight_decay: 0.05, batch_size: 128}
keep: 3
confirm: {finalists: 3, seeds: 5}
