"""Growth of the driver's memory and per-trial cost over a long search of zero-duration trials."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness.packing import Packing
from benchmarks.harness.result import Result
from benchmarks.harness.search_runner import SearchRun, run_stock_search, run_tidetune_search
from benchmarks.harness.sleep_task import build_cpu_override, build_sleep_search

_SLOTS = 2


@dataclass(frozen=True)
class Size:
    early: int
    trials: int
    """The driver is measured after `early` trials and after `trials` trials."""
    stock: bool
    """Whether to run stock Ray Tune, whose growing per-trial cost is too slow for the default."""


SIZES = {
    "tiny": Size(12, 40, stock=False),
    "reduced": Size(500, 5000, stock=False),
    "full": Size(500, 5000, stock=True),
}


def run_benchmark(size: Size, directory: Path) -> Result:
    content, env = build_sleep_search(directory, size.trials, 0), build_cpu_override(_SLOTS)
    results = {"ours": measure_growth(run_tidetune_search(content, directory, env), size.early)}
    if size.stock:
        results["stock"] = measure_growth(
            run_stock_search(content, Packing(_SLOTS), directory, env), size.early
        )
    deltas = {name: [stats["megabytes_added"]] for name, stats in results.items()}
    return Result(
        "megabytes added", False, deltas["ours"], deltas.get("stock", []), details=results
    )


def measure_growth(run: SearchRun, early: int) -> dict:
    """Measure the driver after `early` trials and at the end, averaging over `window` trials."""
    samples, window = run.process.samples, early * 2 // 5
    times = [sample.elapsed_seconds for sample in samples]

    def measure_after(count: int) -> dict[str, float]:
        end_times = [run.epochs[count - window - 1].end_time, run.epochs[count - 1].end_time]
        cpu = np.interp(end_times, times, [sample.cpu_seconds for sample in samples]).tolist()
        return {
            "trials": count,
            "megabytes": float(np.interp(end_times[1], times, [s.megabytes for s in samples])),
            "ms_per_trial": 1000 * (end_times[1] - end_times[0]) / window,
            "driver_cpu_ms_per_trial": 1000 * (cpu[1] - cpu[0]) / window,
        }

    first, last = measure_after(early), measure_after(len(run.epochs))
    return {
        "driver": [first, last],
        "megabytes_added": last["megabytes"] - first["megabytes"],
        "cost_factor": last["ms_per_trial"] / first["ms_per_trial"],
        "peak_megabytes": run.process.peak_megabytes,
    }
