"""A multi-fidelity Gaussian process of the score, and the Optuna sampler that uses it."""
