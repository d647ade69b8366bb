"""The time of an epoch on data larger than `resources.memory`, relative to resident data.

Each repeat runs one MF-GCN search twice, with a trial on every core. Each trial's first epoch,
which loads the data, is excluded. The stock tools have no equivalent. The operating system may
serve spill files from its page cache: for a cold disk, use data larger than the machine's memory.
"""

import os
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from benchmarks.harness.packing import get_cpu_count
from benchmarks.harness.result import Result, log_progress
from benchmarks.harness.search_runner import run_tidetune_search
from benchmarks.harness.workloads import resolve_search
from tidetune.core.splits import SPLIT_PARTS
from tidetune.maritime.mfgcn.generate import generate_dataset
from tidetune.maritime.mfgcn.task import MfgcnTask
from tidetune.storage.datasets.writer import write_dataset
from tidetune.training.shard_cache import Arrays, ShardCache, get_view

_LOG_VARIABLE = "BENCHMARK_DECODE_LOG"


class CountedMfgcn(MfgcnTask):
    """Appends one byte to a log for each shard that it decodes."""

    def decode(self, rows: pa.Table) -> Arrays:
        with open(os.environ[_LOG_VARIABLE], "a") as log:
            log.write(".")
        return super().decode(rows)


@dataclass(frozen=True)
class Size:
    segments: int
    segments_per_shard: int
    epochs: int
    repeats: int
    data_factor: float = 4
    """The decoded samples' size, divided by `resources.memory`."""
    max_trials: int = 2


SIZES = {
    "tiny": Size(100, 1, epochs=2, repeats=1, data_factor=2, max_trials=1),
    "reduced": Size(1500, 4, epochs=4, repeats=2),
    "full": Size(5000, 4, epochs=4, repeats=3, max_trials=8),
}


def run_benchmark(size: Size, directory: Path) -> Result:
    log_progress(f"Generating {size.segments:,} segments")
    source = generate_dataset(directory / "source", segments=size.segments, abnormal_share=0.5)
    tables = [(split, table) for split in SPLIT_PARTS for table in source.iter_tables(split)]
    # A trial's share of `memory` must hold 4 shards, so the default shard size is too large.
    shard_bytes = size.segments_per_shard * sum(t.nbytes for _, t in tables) // size.segments // 2
    dataset = write_dataset(
        directory / "data", source.model, tables, source.info, shard_bytes=shard_bytes
    )
    trial_count = min(size.max_trials, get_cpu_count())
    # A small model, so that data loading is a larger part of an epoch than with the paper's.
    params = {"width": 32, "depth": 1, "graphs": 2, "batch_size": 128}
    content: dict[str, Any] = {
        "model": f"{__name__}:CountedMfgcn",
        "data": dataset.uri,
        "objective": {"ap": "max"},
        "budget": {"trials": trial_count, "epochs": size.epochs},
        "space": params | {"lr": {"log": [1e-4, 1e-2]}},
        "baseline": params,
        "stopping": False,
    }
    config = resolve_search(content | {"model": "mfgcn"}, directory)
    task = config.task.load_class()(dataset.info)
    stats = ShardCache(task, dataset).get_stats(dataset.shards, get_view(task, config.baseline))
    data_bytes = sum(entry.nbytes for entry in stats)

    def measure_search(memory: int | None) -> dict[str, float]:
        log = directory / "decodes.log"
        log.write_text("")
        resources = {"concurrent": trial_count, "memory": memory}
        run = run_tidetune_search(
            content | {"resources": resources}, directory, {_LOG_VARIABLE: str(log)}
        )
        first_epochs = {epoch.trial: epoch for epoch in reversed(run.epochs)}
        seconds = [epoch.seconds for epoch in run.epochs if epoch is not first_epochs[epoch.trial]]
        return {
            "epoch_seconds": statistics.median(seconds),
            "decodes": log.stat().st_size,
            "best_ap": run.get_best_epoch().metrics["ap"],
        }

    memory = int(data_bytes / size.data_factor)
    pairs = [(measure_search(None), measure_search(memory)) for _ in range(size.repeats)]
    details = {
        "shards": len(dataset.shards),
        "data_megabytes": data_bytes / 1e6,
        "memory_megabytes": memory / 1e6,
        "resident": [resident for resident, _ in pairs],
        "spilled": [spilled for _, spilled in pairs],
    }
    ratios = [spilled["epoch_seconds"] / resident["epoch_seconds"] for resident, spilled in pairs]
    return Result("times an epoch on resident data", False, ratios, [], details=details)
