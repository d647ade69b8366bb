# MAFT at the paper's scale: 16,000 samples at 224 px, with all three ResNet-18s fine-tuned.
# It is meant for GPUs. On a laptop, start with maft-quick.
name: maft
model: maft
generate: {groups: 4000, image_size: 224}
objective: {macro_f1: max}
budget: {trials: 64, epochs: 60}
seed: 0
space:
  encoders: finetune
  layers: {int: [1, 8]}
  heads: [2, 4, 8, 10, 16]
  width: [160, 320, 480]
  dropout: {float: [0.0, 0.5]}
  modality_dropout: {float: [0.0, 0.5]}
  norm: [post, pre]
  lr: {log: [5.0e-5, 2.0e-3]}
  weight_decay: {log: [1.0e-4, 0.3]}
  warmup_epochs: {int: [0, 5]}
  batch_size: [32, 64, 128]
keep: 3
confirm: {finalists: 3, seeds: 5}
