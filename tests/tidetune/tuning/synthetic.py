"""Searches of known functions, which use the real sampler and pruner in simulated time."""

import numpy as np

from benchmarks.harness.simulated_search import TidetuneAlgorithm, simulate_search
from tidetune.core.task_loader import TaskSource
from tidetune.search_spaces.config import resolve_config
from tidetune.search_spaces.document import Document
from tidetune.search_spaces.hyperparameters import HyperparameterSpec, TaskSpec

UNIT = {"float": [0, 1]}


def build_config(space, trials, epochs=1, defaults=None, origin=None, **content):
    """Hyperparameters default to 0.5, and the objective is to maximize `f`."""
    defaults = dict.fromkeys(space, 0.5) | (defaults or {})
    specs = {
        name: HyperparameterSpec(**value) if isinstance(value, dict) else HyperparameterSpec(value)
        for name, value in defaults.items()
    }
    content |= {"model": "m", "space": space, "budget": {"trials": trials}}
    task = TaskSpec(specs, (), {"f": "max", "g": "max"}, epochs)
    return resolve_config(Document("search", content), task, TaskSource("m"), origin or {})


def run_search(config, compute_curve, worker_count=4):
    """Return the trials. `compute_curve` returns a score for each epoch, or one for all."""
    algorithm = TidetuneAlgorithm(config)
    simulate_search(
        algorithm,
        lambda params: np.broadcast_to(compute_curve(params), config.epochs).tolist(),
        worker_count=worker_count,
    )
    return algorithm.rows


def get_best_score(rows):
    return max(row.score for row in rows if row.state == "completed")
