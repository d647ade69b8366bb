"""Platform overhead: the duration of a search of sleep-only trials, relative to the ideal.

The ideal is the total sleep divided by `slots`. Sleeping uses no CPU, so Ray's CPU count may be set
above the real core count: that shortens the run, but lengthens start-up.
"""

import statistics
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.packing import Packing
from benchmarks.harness.result import Result
from benchmarks.harness.search_runner import SearchRun, run_stock_search, run_tidetune_search
from benchmarks.harness.sleep_task import (
    build_cpu_override,
    build_sleep_search,
    compute_steady_state_rates,
    to_function_search,
)


@dataclass(frozen=True)
class Size:
    trials: int
    seconds: float
    slots: int
    repeats: int
    function: bool = False
    """Whether tidetune searches a training function instead of a task. Stock is the same."""


SIZES = {
    "tiny": Size(12, seconds=0.1, slots=1, repeats=1),
    "reduced": Size(500, seconds=1, slots=2, repeats=1),
    "full": Size(500, seconds=1, slots=2, repeats=3),
}


def run_benchmark(size: Size, directory: Path) -> Result:
    content, env = (
        build_sleep_search(directory, size.trials, size.seconds),
        build_cpu_override(size.slots),
    )
    our_content = to_function_search(content) if size.function else content
    ours, stock = [], []
    for _ in range(size.repeats):
        ours.append(run_tidetune_search(our_content, directory, env))
        stock.append(run_stock_search(content, Packing(size.slots), directory, env))
    systems = {"ours": ours, "stock": stock}
    ideal = size.trials * size.seconds / size.slots
    details: dict = {"ideal_seconds": ideal}
    for name, runs in systems.items():
        details[name] = [
            _compute_steady_state_overhead(run, size) | run.get_timing() for run in runs
        ]
    return Result(
        "times the ideal duration, start-up included",
        False,
        *([run.process.seconds / ideal for run in runs] for runs in systems.values()),
        scores={
            name: {"best_distance": [run.get_best_epoch().metrics["distance"] for run in runs]}
            for name, runs in systems.items()
        },
        details=details,
    )


def _compute_steady_state_overhead(run: SearchRun, size: Size) -> dict[str, float]:
    rates = compute_steady_state_rates(
        [epoch.end_time for epoch in run.epochs], size.slots, window_count=3
    )
    return {"times_ideal_once_started": size.slots / size.seconds / statistics.harmonic_mean(rates)}
