"""Full-length MF-GCN trials per hour, from the launch of the command to its exit.

Both searches train the same configurations, sampled from the paper's ranges, without pruning, so
they do the same work. The first trial has the paper's hyperparameters.
"""

import statistics
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.result import Result
from benchmarks.harness.search_runner import SearchRun, run_stock_search, run_tidetune_search
from benchmarks.harness.workloads import (
    load_preset_space,
    resolve_search,
    sample_configurations,
    select_stock_packing,
)
from tidetune.maritime.mfgcn.generate import PAPER_ABNORMAL_FRACTION, generate_dataset

SEARCHED_PARAMS = ("interval", "graphs", "edge_threshold", "pooling", "similarity", "lr")


@dataclass(frozen=True)
class Size:
    segments: int
    abnormal_share: float
    trials: int
    epochs: int
    repeats: int
    probe_seconds: float


SIZES = {
    "tiny": Size(12, 0.5, trials=2, epochs=2, repeats=1, probe_seconds=0),
    "reduced": Size(44, 0.5, trials=12, epochs=10, repeats=2, probe_seconds=2),
    "full": Size(500, PAPER_ABNORMAL_FRACTION, trials=64, epochs=30, repeats=3, probe_seconds=10),
}


def run_benchmark(size: Size, directory: Path) -> Result:
    data = generate_dataset(
        directory / "mfgcn", segments=size.segments, abnormal_share=size.abnormal_share
    )
    ranges = load_preset_space("mfgcn")
    content = {
        "model": "mfgcn",
        "data": data.uri,
        "objective": {"ap": "max"},
        "budget": {"trials": size.trials, "epochs": size.epochs},
        "space": {name: ranges[name] for name in SEARCHED_PARAMS},
        "stopping": False,
    }
    config = resolve_search(content, directory)
    content["start_from"] = [
        {name: params[name] for name in SEARCHED_PARAMS}
        for params in sample_configurations(config, size.trials - 1)
    ]
    packing, details = select_stock_packing(data.uri, config.baseline, size.probe_seconds)
    ours, stock = [], []
    for seed in range(size.repeats):
        ours.append(run_tidetune_search(content | {"seed": seed}, directory))
        stock.append(run_stock_search(content | {"seed": seed}, packing, directory))
    systems = {"ours": ours, "stock": stock}
    return Result(
        "trials per hour",
        True,
        *(
            [3600 * run.trial_count / run.process.seconds for run in runs]
            for runs in systems.values()
        ),
        scores={key: [_summarize_ap(run) for run in runs] for key, runs in systems.items()},
        details=details
        | {key: [run.get_timing() for run in runs] for key, runs in systems.items()},
    )


def _summarize_ap(run: SearchRun) -> dict[str, float]:
    """Summarize validation AP, taking each trial at its best epoch."""
    by_trial = {
        epoch.trial: epoch.metrics["ap"]
        for epoch in sorted(run.epochs, key=run.get_signed_objective)
    }
    return {"best_ap": max(by_trial.values()), "mean_ap": statistics.mean(by_trial.values())}
