"""Search execution on Ray: shard actors, the training loop, Tune, Optuna and job submission."""
