"""Regret of the sampler and pruner on public learning curves, beside Ray Tune's algorithms."""

import random
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from joblib import Parallel, delayed

from benchmarks.harness.curve_tasks import CurveTask, load_curve_tasks
from benchmarks.harness.result import Result, log_progress
from benchmarks.harness.simulated_search import TidetuneAlgorithm, build_config, simulate_search
from tidetune.search_spaces.config import SearchConfig
from tidetune.tuning.warm_start import summarize_source

_SOURCE_COUNT, _SOURCE_TRAININGS, _SOURCE_SEED = 3, 10, 1_000_000
_STEPS = 10
"""Points of a regret curve for each full training."""


@dataclass(frozen=True)
class Size:
    curves: str = ""
    """The directory of the learning curves."""
    seeds: int = 10
    first_seed: int = 0
    budgets: Sequence[int] = (10, 30)
    """In full trainings."""
    tasks: Sequence[int] = ()
    """Indexes of the tasks to run. Empty means all."""
    baselines: Sequence[str] = ("random", "stock")
    baseline_seeds: int = 3
    """At most `seeds`. Optuna's proposals take most of a run's time."""
    search: dict[str, Any] = field(default_factory=dict)
    """Search file keys for tidetune, such as {"sampler": "tpe"}."""
    warm_start: str = ""
    """Adds a method whose sources are `related` (searches of the family's other tasks),
    `unrelated` (of the other family) or `reversed` (related, with their worst trials as best)."""
    processes: int = -1


SIZES = {"tiny": Size(seeds=1, budgets=(2,), tasks=(0, -1), processes=1), "reduced": Size()}
SIZES["full"] = Size(seeds=30, baseline_seeds=30)

_load_tasks = cache(load_curve_tasks)


def _derive_seed(task: CurveTask, seed: int) -> int:
    """Tasks of a family share a space, so with one seed they would share their luck."""
    return random.Random(f"{task.name}/{seed}").getrandbits(31)


def _build_config(task: CurveTask, seed: int, search: dict[str, Any]) -> SearchConfig:
    content = search | {"seed": _derive_seed(task, seed)}
    return build_config(task.space, task.direction, task.max_epochs, content)


@cache
def _search_source(curves: str, index: int) -> TidetuneAlgorithm:
    task = _load_tasks(Path(curves))[index]
    algorithm = TidetuneAlgorithm(_build_config(task, _SOURCE_SEED, {}))
    simulate_search(algorithm, task.compute_curve, _SOURCE_TRAININGS * task.max_epochs)
    return algorithm


def _build_warm_config(size: Size, index: int, seed: int) -> SearchConfig:
    tasks = _load_tasks(Path(size.curves))
    others = [
        other
        for other, task in enumerate(tasks)
        if task is not tasks[index]
        and (task.family == tasks[index].family) != (size.warm_start == "unrelated")
    ]
    sources = random.Random(f"{index}/{seed}").sample(others, min(_SOURCE_COUNT, len(others)))
    names = [tasks[other].name for other in sources]
    config = _build_config(tasks[index], seed, size.search | {"warm_start": names})
    config.origin["warm_start"] = {}
    for other in sources:
        # Without `metrics`, the source's own direction applies.
        rows = [replace(row, metrics={}) for row in _search_source(size.curves, other).rows]
        is_max = (tasks[other].direction == "max") != (size.warm_start == "reversed")
        summary = summarize_source(config, rows, "max" if is_max else "min")
        config.origin["warm_start"][tasks[other].name] = summary
    return config


def _run_method(size: Size, method: str, index: int, seed: int) -> np.ndarray:
    """Return the regret of the incumbent at `_STEPS` points of each full training."""
    task = _load_tasks(Path(size.curves))[index]
    algorithm: Any
    if method == "tidetune":
        algorithm = TidetuneAlgorithm(_build_config(task, seed, size.search))
    elif method == "warm_start":
        algorithm = TidetuneAlgorithm(_build_warm_config(size, index, seed))
    else:
        from benchmarks.stock.simulated_search import StockAlgorithm

        arguments = task.space, task.direction, task.max_epochs, _derive_seed(task, seed)
        algorithm = StockAlgorithm(*arguments, is_random=method == "random")
    trainings = max(size.budgets)
    values = simulate_search(algorithm, task.compute_curve, trainings * task.max_epochs)
    regrets = np.minimum.accumulate(task.compute_regrets(values))
    epochs = np.ceil(np.arange(1, trainings * _STEPS + 1) * task.max_epochs / _STEPS).astype(int)
    return regrets[np.minimum(epochs, len(regrets)) - 1]


def _measure_method(size: Size, method: str) -> dict[str, np.ndarray]:
    """Return (seeds, steps) regrets for each family, averaged over its tasks, and for `all`."""
    tasks = _load_tasks(Path(size.curves))
    seed_count = min(size.seeds, size.baseline_seeds) if method in size.baselines else size.seeds
    seeds = range(size.first_seed, size.first_seed + seed_count)
    runs = [(index, seed) for index in size.tasks or range(len(tasks)) for seed in seeds]
    log_progress(f"{method}: {len(runs)} searches")
    curves = Parallel(size.processes)(delayed(_run_method)(size, method, *run) for run in runs)
    by_family = defaultdict(list)
    for (index, _), curve in zip(runs, curves, strict=True):
        by_family[tasks[index].family].append(curve)
    regrets = {
        family: np.reshape(items, (-1, seed_count, len(items[0]))).mean(0)
        for family, items in by_family.items()
    }
    return {"all": np.mean(list(regrets.values()), axis=0), **regrets}


def _compute_speedup(ours: np.ndarray, other: np.ndarray) -> float:
    """Return the ratio of the epochs that mean curves need for the worse of their last regrets."""
    target = max(ours[-1], other[-1])
    return float((np.argmax(other <= target) + 1) / (np.argmax(ours <= target) + 1))


def run_benchmark(size: Size, directory: Path) -> Result:
    if not (Path(size.curves) / "tasks.json").is_file():
        log_progress("Pass --set curves=DIRECTORY, a directory that has a tasks.json.")
        sys.exit(2)
    methods = ["tidetune", *size.baselines, *(["warm_start"] if size.warm_start else [])]
    regrets = {method: _measure_method(size, method) for method in methods}

    def tabulate(method: str, summarize: Callable[[np.ndarray, np.ndarray], float]) -> Any:
        """`summarize` takes the (seeds, steps) regrets of `method` and of tidetune."""
        return {
            budget: {
                family: summarize(
                    *(regrets[m][family][:, : budget * _STEPS] for m in (method, "tidetune"))
                )
                for family in regrets[method]
            }
            for budget in size.budgets
        }

    details = {
        method: {
            "regret": tabulate(method, lambda own, _: own[:, -1].mean()),
            "standard_error": tabulate(
                method, lambda own, _: own[:, -1].std() / max(1, len(own) - 1) ** 0.5
            ),
            "epochs_over_tidetune": tabulate(
                method, lambda own, ours: _compute_speedup(ours.mean(0), own.mean(0))
            ),
        }
        for method in methods
    }
    last_regrets = {method: [regrets[method]["all"][:, -1].mean()] for method in methods}
    return Result(
        f"mean regret after {max(size.budgets)} trainings",
        higher_is_better=False,
        ours=last_regrets["tidetune"],
        stock=last_regrets.get("stock", []),
        details=details,
        extra_keys={"regret": details["tidetune"]["regret"]},
    )
