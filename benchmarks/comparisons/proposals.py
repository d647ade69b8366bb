"""Driver time for one proposal as a search grows, beside Optuna's TPE."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness.result import Result
from benchmarks.harness.simulated_search import (
    Algorithm,
    TidetuneAlgorithm,
    build_config,
    simulate_search,
)
from benchmarks.stock.simulated_search import StockAlgorithm


@dataclass(frozen=True)
class Size:
    trial_counts: Sequence[int] = (100, 5000)
    stock_trial_count: int = 100
    """TPE's cost grows with the study, so its large searches take minutes."""
    window: int = 50
    """Proposals that are averaged, up to each count."""
    dimensions: int = 8
    epochs: int = 10
    workers: int = 64


SIZES = {
    "tiny": Size((20,), 20, 5, workers=4),
    "reduced": Size(),
    "full": Size(stock_trial_count=5000),
}


class _TimedAlgorithm:
    def __init__(self, algorithm: Algorithm, trial_count: int) -> None:
        self._algorithm, self._trial_count = algorithm, trial_count
        self.report_epoch = algorithm.report_epoch
        self.milliseconds: list[float] = []

    def start_trial(self, number: int) -> Mapping[str, float] | None:
        if number >= self._trial_count:
            return None
        start_time = time.perf_counter()
        params = self._algorithm.start_trial(number)
        self.milliseconds.append(1000 * (time.perf_counter() - start_time))
        return params


def run_benchmark(size: Size, directory: Path) -> Result:
    entry = {"type": "float", "low": 0, "high": 1, "log": False}
    space, rng = {f"x{index}": entry for index in range(size.dimensions)}, np.random.default_rng(0)

    def compute_curve(params: Mapping[str, float]) -> list[float]:
        losses = sum((value - 0.3) ** 2 for value in params.values()) + 1 / np.arange(
            1, size.epochs + 1
        )
        return (losses + rng.normal(0, 0.02, size.epochs)).tolist()

    def time_proposals(algorithm: Algorithm, trial_count: int) -> dict[str, float]:
        timed = _TimedAlgorithm(algorithm, trial_count)
        # At most a quarter of the trials are pending, so that the timed proposals use a model.
        simulate_search(timed, compute_curve, worker_count=min(size.workers, trial_count // 4))
        return {"mean": np.mean(timed.milliseconds[-size.window :]), "max": max(timed.milliseconds)}

    config = build_config(space, "min", size.epochs, {})
    ours = {count: time_proposals(TidetuneAlgorithm(config), count) for count in size.trial_counts}
    stock = time_proposals(
        StockAlgorithm(space, "min", size.epochs, seed=0, is_random=False), size.stock_trial_count
    )
    return Result(
        f"milliseconds for a proposal at {size.stock_trial_count} trials",
        higher_is_better=False,
        ours=[ours[size.stock_trial_count]["mean"]],
        stock=[stock["mean"]],
        details={"ours": ours, "stock": stock},
    )
