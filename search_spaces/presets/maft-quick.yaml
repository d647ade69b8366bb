# MAFT for two CPU cores and a few minutes. The images are small and the pretrained encoders are
# frozen, so their outputs are computed once and each trial trains only what follows them.
name: maft-quick
model: maft
generate: {groups: 800, image_size: 64}
objective: {macro_f1: max}
budget: {trials: 16, epochs: 6}
seed: 0
space:
  encoders: frozen
  layers: {int: [1, 2]}
  heads: [16, 32]
  width: [128, 192, 256]
  dropout: {float: [0.0, 0.1]}
  modality_dropout: {log: [0.01, 0.1]}
  norm: [post, pre]
  lr: {log: [6.0e-4, 1.5e-3]}
  warmup_epochs: {int: [0, 1]}
  clip: 0
start_from:
  - {layers: 1, heads: 32, width: 256, dropout: 0.0, modality_dropout: 0.01, norm: pre, lr: 7.0e-4,
     warmup_epochs: 0}
keep: 3
confirm: {finalists: 2, seeds: 4, max_seeds: 4}   # one baseline run costs as much as all trials
save_every: 5m   # no trial is long enough to be worth the memory that saving it takes
