"""Start-up: seconds from the launch of the command to the start of the first epoch.

Both systems search MF-GCN with one trial per core, so both import torch and prepare the same data.
"""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.packing import Packing, get_cpu_count
from benchmarks.harness.result import Result
from benchmarks.harness.search_runner import run_stock_search, run_tidetune_search
from tidetune.maritime.mfgcn.generate import generate_dataset


@dataclass(frozen=True)
class Size:
    segments: int
    repeats: int


SIZES = {
    "tiny": Size(12, repeats=1),
    "reduced": Size(44, repeats=5),
    "full": Size(500, repeats=5),
}


def run_benchmark(size: Size, directory: Path) -> Result:
    data = generate_dataset(directory / "mfgcn", segments=size.segments, abnormal_share=0.5)
    slots = get_cpu_count()
    content = {
        "model": "mfgcn",
        "data": data.uri,
        "objective": {"ap": "max"},
        "budget": {"trials": max(2, slots), "epochs": 1},
        "seed": 0,
        "space": {"lr": {"log": [1e-4, 1e-2]}},
        "stopping": False,
        "resources": {"gpus": 0},
    }
    ours, stock = [], []
    for _ in range(size.repeats):
        ours.append(run_tidetune_search(content, directory).get_timing())
        stock.append(run_stock_search(content, Packing(slots), directory).get_timing())
    return Result(
        "seconds from launch to the first epoch",
        False,
        *([timing["before_first_epoch"] for timing in timings] for timings in (ours, stock)),
        details={"ours": ours, "stock": stock},
    )
