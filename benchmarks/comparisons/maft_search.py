"""Seconds from launch until an end-to-end MAFT model matches the stock search's final loss.

`benchmarks.harness.time_to_score` has the method. Whether tidetune screens is left to its default:
`--set 'search={"screen": true}'` and `false` compare the two.
"""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.result import Result
from benchmarks.harness.time_to_score import SearchSize, compare_searches
from benchmarks.harness.workloads import MaftSize, build_maft_search


@dataclass(frozen=True)
class Size(SearchSize, MaftSize):
    pass


SIZES = {
    "tiny": Size(
        12,
        32,
        (80,),
        False,
        train_fraction=0.95,
        trials=2,
        epochs=2,
        probe_seconds=0,
        seeds=(0,),
    ),
    "reduced": Size(
        400,
        32,
        (80, 160),
        True,
        train_fraction=0.2,
        trials=12,
        epochs=3,
        probe_seconds=2,
    ),
    "full": Size(
        4000,
        224,
        (160, 320, 480),
        True,
        train_fraction=0.95,
        trials=64,
        epochs=60,
        probe_seconds=20,
    ),
}


def run_benchmark(size: Size, directory: Path) -> Result:
    content = build_maft_search(size, size.epochs, directory)
    return compare_searches(content, size, ("loss", "macro_f1", "accuracy"), directory)
