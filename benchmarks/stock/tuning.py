"""Ray Tune with `OptunaSearch` and ASHA, on the space and budget of a tidetune search file."""

import math
import time
import zlib
from collections.abc import Mapping
from typing import Any

import optuna
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

from benchmarks.harness.packing import Packing
from benchmarks.stock.data import PreparedData, prepare_data
from tidetune.core.objectives import Objectives
from tidetune.core.registry import BUILTIN_TASKS
from tidetune.core.task_loader import get_default_params
from tidetune.search_spaces.task_spec import get_task_source

Content = Mapping[str, Any]
_DIVERGED_SCORE = -1e9


class StockTrainable(tune.Trainable):
    """Reports its best score so far, so that ASHA and Optuna ignore a later regression."""

    def setup(self, config: dict, search: Content, prepared: PreparedData | None) -> None:  # type: ignore[override]
        self._search, self._objectives = search, Objectives(search["objective"])
        self._defaults = get_baseline_params(search)
        self._context = None
        if prepared:
            from benchmarks.stock.training import ActorContext

            self._context = ActorContext(prepared, Packing(**search["packing"]))
        self.reset_config(config)

    def reset_config(self, new_config: dict) -> bool:
        params, self._best_score = self._defaults | new_config, _DIVERGED_SCORE
        if self._context:
            from benchmarks.stock.training import StockTrial

            epochs = self._search["budget"]["epochs"]
            seed = zlib.crc32(repr([self._search["seed"], sorted(params.items())]).encode())
            self._run_epoch = StockTrial(self._context, params, epochs, seed).run_epoch
        else:
            from benchmarks.harness.sleep_task import run_sleep_epoch

            self._run_epoch = lambda: run_sleep_epoch(params)
        return True

    def step(self) -> dict[str, Any]:
        start_time, metrics = time.time(), self._run_epoch()
        score = self._objectives.get_rank_key(metrics)[0]
        if not math.isfinite(score + metrics["loss"]):
            return {"merit": self._best_score, "epoch": None, "done": True}
        self._best_score = max(self._best_score, score)
        epoch = {"at": time.time(), "seconds": time.time() - start_time, "metrics": metrics}
        is_last = self.iteration + 1 == self._search["budget"]["epochs"]
        return {"merit": self._best_score, "epoch": epoch, "done": is_last}


class EpochLogger(tune.Callback):
    def __init__(self) -> None:
        self.rows: list[dict[str, Any]] = []

    def on_trial_result(
        self, iteration: int, trials: list, trial: Any, result: dict, **_: Any
    ) -> None:
        if result["epoch"]:
            self.rows.append({"trial": trial.trial_id, **result["epoch"]})


def to_tune_domain(entry: Any) -> Any:
    """Convert `entry` of a search file's `space` to a Tune domain. A constant is returned as is."""
    match entry:
        case list():
            return tune.choice(entry)
        case {"int": [low, high]}:
            return tune.randint(low, high + 1)
        case {"float": [low, high]}:
            return tune.uniform(low, high)
        case {"log": [low, high]}:
            return tune.loguniform(low, high)
    return entry


def get_baseline_params(search: Content) -> dict[str, Any]:
    fixed = {
        name: entry for name, entry in search["space"].items() if to_tune_domain(entry) is entry
    }
    return (
        get_default_params(get_task_source(search["model"]).load_class())
        | fixed
        | search.get("baseline", {})
    )


def build_tune_config(search: Content, concurrency: int) -> tune.TuneConfig:
    budget, pruning, baseline = search["budget"], search["stopping"], get_baseline_params(search)
    param_names = [
        name for name, entry in search["space"].items() if to_tune_domain(entry) is not entry
    ]
    initial_params = [baseline, *search.get("start_from", [])]
    # Optuna's default of ten random trials would be most of a small budget.
    sampler = optuna.samplers.TPESampler(
        seed=search["seed"],
        n_startup_trials=min(10, max(4, budget["trials"] // 4)),
        multivariate=True,
    )
    scheduler = pruning and ASHAScheduler(
        max_t=budget["epochs"], grace_period=pruning["after"], reduction_factor=pruning["factor"]
    )
    return tune.TuneConfig(
        metric="merit",
        mode="max",
        search_alg=OptunaSearch(
            sampler=sampler,
            points_to_evaluate=[
                {name: config[name] for name in param_names} for config in initial_params
            ],
        ),
        scheduler=scheduler or None,
        num_samples=budget["trials"],
        max_concurrent_trials=concurrency,
        reuse_actors=True,
    )


def run_search(search: Content, storage_path: str) -> list[dict[str, Any]]:
    """Run the search and return every epoch. It saves no weights and never reads the test split."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    packing, cluster = Packing(**search["packing"]), ray.cluster_resources()
    concurrency = packing.trials * int(cluster["GPU"] if packing.on_gpu else 1)
    cpus = cluster["CPU"] / concurrency
    resources = {"cpu": int(cpus) or cpus, "gpu": packing.on_gpu / packing.trials}
    prepared = None
    if search["model"] in BUILTIN_TASKS:
        prepared = prepare_data(
            search["data"], get_baseline_params(search), search["space"].get("interval", ())
        )
    trainable = tune.with_parameters(StockTrainable, search=search, prepared=prepared)
    logger = EpochLogger()
    results = tune.Tuner(
        tune.with_resources(trainable, resources),
        param_space={name: to_tune_domain(entry) for name, entry in search["space"].items()},
        tune_config=build_tune_config(search, concurrency),
        run_config=tune.RunConfig(
            storage_path=storage_path,
            verbose=0,
            callbacks=[logger],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()
    if results.errors:
        raise results.errors[0]
    return logger.rows
