model: loitering:LoiteringTask
data: ships.parquet
budget: {trials: 12, epochs: 6}
space:
  hidden: {log: [4, 64]}
  dropout: {float: [0, 0.3]}
  lr: {log: [1e-3, 1e-1]}
