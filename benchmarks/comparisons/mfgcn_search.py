"""Seconds from launch until an MF-GCN model matches the stock search's final validation AP.

`benchmarks.harness.time_to_score` has the method. Both sides search the space of `preset`, without
its `start_from`, which would put a tuned configuration among the first trials.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness.result import Result, log_progress
from benchmarks.harness.time_to_score import SearchSize, compare_searches
from benchmarks.harness.workloads import load_preset_space, resolve_search
from tidetune.maritime.mfgcn.generate import generate_dataset
from tidetune.search_spaces.config import SearchConfig

# The stock search prepares windows once per interval and has both sparse branches.
_FIXED_PARAMS = {"window": 3, "neighbours": 1, "features": "key", "branches": "both"}


@dataclass(frozen=True)
class Size(SearchSize):
    preset: str
    segments: int
    abnormal_share: float = 0.5


SIZES = {
    "tiny": Size(
        "mfgcn-quick",
        24,
        train_fraction=0.95,
        trials=2,
        epochs=2,
        probe_seconds=0,
        seeds=(0,),
    ),
    "reduced": Size("mfgcn-quick", 800, train_fraction=0.5, trials=16, epochs=10, probe_seconds=2),
    "full": Size("mfgcn", 2000, train_fraction=0.5, trials=64, epochs=30, probe_seconds=10),
}


def run_benchmark(size: Size, directory: Path) -> Result:
    log_progress(f"Generating {size.segments:,} segments")
    data = generate_dataset(
        directory / "mfgcn", segments=size.segments, abnormal_share=size.abnormal_share
    )
    content: dict[str, Any] = {
        "model": "mfgcn",
        "data": data.uri,
        "objective": {"ap": "max"},
        "space": load_preset_space(size.preset) | _FIXED_PARAMS,
    }
    content["baseline"] = _clamp_baseline(resolve_search(content, directory))
    return compare_searches(content, size, ("ap", "f1", "loss"), directory)


def _clamp_baseline(config: SearchConfig) -> dict[str, Any]:
    """Return the values nearest to the paper's within the space: Optuna rejects any others."""

    def clamp_value(default: Any, values: Sequence[Any]) -> Any:
        return (
            values[0] if isinstance(default, str) else min(values, key=lambda v: abs(v - default))
        )

    return {
        name: clamp_value(config.baseline[name], distribution.get_boundary_values())
        for name, distribution in config.space.distributions.items()
        if config.baseline[name] not in distribution
    }
