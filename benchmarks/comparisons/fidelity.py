"""Rank correlation between screening and end-to-end training.

The configurations vary every hyperparameter that may vary within a cohort. Each is trained end to
end on every seed, and all are screened as one cohort on as many other seeds. `ours` is the Spearman
correlation of validation loss between a screening run and an end-to-end run. `stock` is the same
between two end-to-end runs, an approximate upper bound for any ranking.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from scipy.stats import spearmanr

from benchmarks.harness.packing import create_process_pool, list_packings
from benchmarks.harness.result import Result, log_progress
from benchmarks.harness.workloads import (
    MaftSize,
    build_maft_search,
    resolve_search,
    sample_configurations,
)
from tidetune.maritime.maft.task import MaftTask
from tidetune.storage.datasets.reader import open_dataset
from tidetune.training.backend import DivergedError
from tidetune.training.local_runner import LocalRunner

PARAM_NAMES = ("layers", "heads", "width", "dropout", "norm")
Metrics = Mapping[str, float]
_DIVERGED_METRICS = {"loss": math.inf, "accuracy": 0.0}


class MaftByLoss(MaftTask):
    """Lists `loss` first, because a task's first metric selects each run's best epoch."""

    metrics: ClassVar[Mapping[str, str]] = {"loss": "min", **MaftTask.metrics}


@dataclass(frozen=True)
class Size(MaftSize):
    settings: int
    epochs: int
    screen_epochs: int
    seeds: int


SIZES = {
    "tiny": Size(12, 32, (80,), False, settings=3, epochs=1, screen_epochs=1, seeds=2),
    "reduced": Size(300, 32, (80, 160), True, settings=12, epochs=4, screen_epochs=4, seeds=2),
    "full": Size(4000, 224, (160, 320, 480), True, 12, epochs=60, screen_epochs=60, seeds=2),
}


def run_benchmark(size: Size, directory: Path) -> Result:
    content = build_maft_search(size, size.epochs, directory)
    config, data = resolve_search(content, directory), content["data"]
    overrides = [
        {key: sample[key] for key in PARAM_NAMES}
        for sample in sample_configurations(config, size.settings)
    ]
    param_sets, seeds = [config.baseline | override for override in overrides], range(size.seeds)
    with create_process_pool(list_packings()[0].trials) as pool:
        # A shared seed would give the same batch order and inflate the correlation.
        screen_jobs = [
            pool.submit(_screen_cohort, data, param_sets, size.screen_epochs, size.seeds + seed)
            for seed in seeds
        ]
        train_jobs = [
            [pool.submit(_train_trial, data, params, size.epochs, seed) for params in param_sets]
            for seed in seeds
        ]
        screened, screen_seconds = zip(*(job.result() for job in screen_jobs), strict=True)
        train_results = [[job.result() for job in jobs] for jobs in train_jobs]
    end_to_end = [[metrics for metrics, _ in runs] for runs in train_results]
    columns = {
        f"{kind}_{metric}": np.array([[metrics[metric] for metrics in run] for run in runs])
        for kind, runs in (("screened", screened), ("end_to_end", end_to_end))
        for metric in ("loss", "accuracy")
    }
    table = [
        override | {name: values[:, index].tolist() for name, values in columns.items()}
        for index, override in enumerate(overrides)
    ]
    losses = columns["screened_loss"], columns["end_to_end_loss"]
    ours, between_seeds = compute_correlations(*losses)
    details = compute_regrets(*losses) | {
        "seconds_to_screen_all": float(np.mean(screen_seconds)),
        "seconds_to_train_all": sum(seconds for runs in train_results for _, seconds in runs)
        / size.seeds,
    }
    stock = [between_seeds] * len(ours)
    return Result("Spearman correlation", True, ours, stock, {"settings": table}, details)


def compute_correlations(screened: np.ndarray, end_to_end: np.ndarray) -> tuple[list[float], float]:
    """Return each screened/end-to-end correlation, and the mean between end-to-end runs.

    Both arguments are losses of shape [seed, configuration].
    """
    pairwise = [float(spearmanr(first, second)[0]) for first in screened for second in end_to_end]
    return pairwise, float(np.mean([spearmanr(*pair)[0] for pair in combinations(end_to_end, 2)]))


def compute_regrets(screened: np.ndarray, end_to_end: np.ndarray) -> dict[str, Any]:
    """Compare each screening winner's regret in mean end-to-end loss with the seed noise."""
    means = end_to_end.mean(axis=0)
    regrets = means[screened.argmin(axis=1)] - means.min()
    # The standard error of the difference between two configurations' means.
    noise = np.sqrt(2 * end_to_end.var(axis=0, ddof=1).mean() / len(end_to_end))
    return {
        "winner_regret": regrets.tolist(),
        "seed_noise": float(noise),
        "same_winner_within_noise": bool((regrets <= noise).all()),
    }


@cache
def _get_local_runner(data: str) -> LocalRunner:
    return LocalRunner(MaftByLoss, open_dataset(data))


def _screen_cohort(
    data: str, configs: list[dict], epochs: int, seed: int
) -> tuple[list[Metrics], float]:
    start_time = time.perf_counter()
    metrics = [
        result or _DIVERGED_METRICS
        for result in _get_local_runner(data).screen_cohort(configs, epochs, seed)
    ]
    log_progress(f"Screened {len(configs)} configurations")
    return metrics, time.perf_counter() - start_time


def _train_trial(data: str, params: dict, epochs: int, seed: int) -> tuple[Metrics, float]:
    start_time = time.perf_counter()
    trainer = _get_local_runner(data).create_trainer(params, epochs, seed)
    try:
        curve = [trainer.run_epoch() for _ in range(epochs)]
    except DivergedError:
        curve = [_DIVERGED_METRICS]
    best = min(curve, key=lambda metrics: metrics["loss"])
    log_progress(
        f"Seed {seed}, {', '.join(f'{k} {params[k]}' for k in PARAM_NAMES)}: {best['loss']:.3f}"
    )
    return best, time.perf_counter() - start_time
