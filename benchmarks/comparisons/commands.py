"""Run time of the commands that do no training. The stock tools have no equivalent.

`ours` is the time to generate the largest dataset. Memory is the peak total RSS of the command and
its workers. The read-only commands run on a synthetic search in SQLite.
"""

import shutil
import statistics
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.process_profiler import profile_module
from benchmarks.harness.result import Result, log_progress
from tests.dashboards.factories import make_search
from tidetune.storage.record.repository import RecordRepository


@dataclass(frozen=True)
class Size:
    groups: tuple[int, ...]
    """Group count of each dataset. A group has four samples."""
    image_size: int
    trials: int
    epochs: int
    repeats: int
    """Runs of each read-only command. Each dataset is generated once."""


SIZES = {
    "tiny": Size((12,), image_size=32, trials=10, epochs=2, repeats=1),
    "reduced": Size((800, 4000), image_size=224, trials=5000, epochs=6, repeats=5),
    "full": Size((800, 4000), image_size=224, trials=5000, epochs=60, repeats=21),
}


def run_benchmark(size: Size, directory: Path) -> Result:
    store = directory / "store"
    RecordRepository(store).create(*make_search("large", size.trials, size.epochs))
    commands = {
        "--help": ("--help",),
        "trials": ("trials", "large", "--store", store),
        "trials --json": ("trials", "large", "--json", "--store", store),
    }
    seconds = {name: _time_command(arguments, size.repeats) for name, arguments in commands.items()}
    stats = [
        _measure_generation(directory, groups, size.image_size) for groups in sorted(size.groups)
    ]
    return Result(
        f"seconds to generate {stats[-1]['samples']:,} samples",
        False,
        [stats[-1]["seconds"]],
        [],
        details={"generate": stats, "seconds": seconds},
    )


def _time_command(arguments: tuple, repeats: int) -> dict[str, float]:
    times = [profile_module("tidetune", *arguments).seconds for _ in range(repeats)]
    return {"median": statistics.median(times), "least": min(times), "most": max(times)}


def _measure_generation(directory: Path, groups: int, image_size: int) -> dict[str, float]:
    log_progress(f"Generating {4 * groups:,} samples")
    output, options = (directory / "generated", ("--groups", groups, "--image-size", image_size))
    process = profile_module(
        "tidetune", "data", "generate", "maft", output, *options, with_children=True
    )
    shutil.rmtree(output)
    return {
        "samples": 4 * groups,
        "seconds": process.seconds,
        "peak_megabytes": process.peak_megabytes,
    }
