"""Ray Tune's own searcher and scheduler, driven without a cluster."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import optuna
from optuna.distributions import FloatDistribution, IntDistribution
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

optuna.logging.set_verbosity(optuna.logging.ERROR)


def _to_distribution(entry: Mapping[str, Any]) -> optuna.distributions.BaseDistribution:
    numeric = IntDistribution if entry["type"] == "int" else FloatDistribution
    return numeric(entry["low"], entry["high"], log=entry["log"])


class StockAlgorithm:
    """`OptunaSearch` and `ASHAScheduler` with their defaults, or with Optuna's random sampler."""

    def __init__(
        self,
        space: Mapping[str, Mapping[str, Any]],
        direction: str,
        max_epochs: int,
        seed: int,
        is_random: bool,
    ) -> None:
        sampler = optuna.samplers.RandomSampler if is_random else optuna.samplers.TPESampler
        self._searcher = OptunaSearch(
            {name: _to_distribution(entry) for name, entry in space.items()},
            "value",
            direction,
            sampler=sampler(seed=seed),
        )
        self._scheduler = ASHAScheduler(metric="value", mode=direction, max_t=max_epochs)

    def start_trial(self, number: int) -> Mapping[str, Any]:
        self._scheduler.on_trial_add(None, SimpleNamespace(trial_id=str(number)))
        return self._searcher.suggest(str(number))

    def report_epoch(self, number: int, epoch: int, value: float) -> bool:
        trial, result = SimpleNamespace(trial_id=str(number)), {"value": value}
        result["training_iteration"] = epoch
        if self._scheduler.on_trial_result(None, trial, result) == self._scheduler.CONTINUE:
            self._searcher.on_trial_result(trial.trial_id, result)
            return True
        self._searcher.on_trial_complete(trial.trial_id, result)
        return False
