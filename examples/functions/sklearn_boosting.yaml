model: sklearn_boosting:train_model
objective: {log_loss: min}
budget: {trials: 24, epochs: 10}
space:
  learning_rate: {log: [0.01, 1]}
  max_features: {float: [0.1, 1]}
baseline: {learning_rate: 0.1, max_features: 1.0}
