"""Runs a search algorithm on known learning curves in simulated time."""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from tidetune.core.rows import TrialRow
from tidetune.core.task_loader import TaskSource
from tidetune.search_spaces.config import SearchConfig, resolve_config
from tidetune.search_spaces.document import Document
from tidetune.search_spaces.hyperparameters import HyperparameterSpec, TaskSpec
from tidetune.tuning.pruning.pruner import Pruner
from tidetune.tuning.sampler import Sampler

Params = Mapping[str, Any]


def build_config(
    ranges: Mapping[str, Mapping[str, Any]],
    direction: str,
    max_epochs: int,
    search: Mapping[str, Any],
) -> SearchConfig:
    """Each of `ranges` has `type`, `low`, `high` and `log`. `search` has other search file keys."""
    space = {
        name: {entry["type"]: [entry["low"], entry["high"]], "log": entry["log"]}
        for name, entry in ranges.items()
    }
    content = {"model": "curves", "space": space, "budget": {"trials": 1_000_000}, **search}
    hyperparameters = {name: HyperparameterSpec(None) for name in space}
    task = TaskSpec(hyperparameters, (), {"value": direction}, max_epochs)

    def resolve(**keys: Any) -> SearchConfig:
        return resolve_config(Document("curves", content | keys), task, TaskSource("curves"), {})

    # No method may know the task, so the baseline, which is also a prior, is a random point.
    config = resolve()
    return resolve(baseline=config.space.sample_unconstrained(random.Random(config.spec.seed)))


class Algorithm(Protocol):
    def start_trial(self, number: int) -> Params | None:
        """Return None when the budget is spent."""

    def report_epoch(self, number: int, epoch: int, value: float) -> bool:
        """Return whether the trial continues."""


class TidetuneAlgorithm:
    """The product's sampler and pruner, called as the trial phase calls them."""

    def __init__(self, config: SearchConfig) -> None:
        self._config, self._sampler, self._pruner = config, Sampler(config), Pruner(config)
        self.rows: list[TrialRow] = []
        self._finished_count = 0

    def start_trial(self, number: int) -> Params | None:
        if number >= self._config.trials or not (params := self._sampler.sample_params(number)):
            return None
        self.rows.append(TrialRow(number, params, seed=0))
        return params

    def report_epoch(self, number: int, epoch: int, value: float) -> bool:
        row, objectives = self.rows[number], self._config.objectives
        if row.score is None or objectives.sign * (value - row.score) > 0:
            row.score = value
            row.metrics = {"loss": -objectives.sign * value, objectives.primary: value}
        row.epochs = epoch
        self._sampler.on_epoch(row)
        row.pruning = self._pruner.on_epoch(row)
        if row.pruning or epoch == self._config.epochs:
            self._finished_count += 1
            row.state, row.finished_at = (
                "pruned" if row.pruning else "completed",
                self._finished_count,
            )
            self._sampler.on_trial_complete(row)
            self._pruner.on_trial_complete(row)
        return not row.is_finished


def simulate_search(
    algorithm: Algorithm,
    compute_curve: Callable[[Params], Sequence[float]],
    epoch_budget: float = float("inf"),
    worker_count: int = 4,
) -> np.ndarray:
    """Return the value of every epoch, in the order reported. A proposal takes no time."""
    values: list[float] = []
    trial_count = 0

    def start_trial() -> tuple[int, enumerate[float]] | None:
        nonlocal trial_count
        if (params := algorithm.start_trial(trial_count)) is None:
            return None
        trial_count += 1
        return trial_count - 1, enumerate(compute_curve(params), 1)

    workers = [start_trial() for _ in range(worker_count)]
    while any(workers) and len(values) < epoch_budget:
        for index, trial in enumerate(workers):
            if trial and len(values) < epoch_budget:
                epoch, value = next(trial[1])
                values.append(value)
                if not algorithm.report_epoch(trial[0], epoch, value):
                    workers[index] = start_trial()
    return np.array(values)
