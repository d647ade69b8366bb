"""Run and time one search file with `tidetune search` or with stock Ray Tune."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness.packing import Packing
from benchmarks.harness.process_profiler import ProcessProfile, profile_module
from benchmarks.harness.result import log_progress
from tidetune.core.objectives import Objectives
from tidetune.storage.record.repository import RecordRepository

Content = Mapping[str, Any]
"""The parsed content of a search file."""


@dataclass(frozen=True)
class Epoch:
    trial: int | str
    end_time: float
    """End time, in seconds since the launch."""
    seconds: float
    metrics: dict[str, float]


@dataclass(frozen=True)
class SearchRun:
    process: ProcessProfile
    epochs: list[Epoch]
    """Sorted by end time. End-to-end training only: screening epochs are excluded."""
    objectives: Objectives

    @property
    def trial_count(self) -> int:
        return len({epoch.trial for epoch in self.epochs})

    def get_timing(self) -> dict[str, float]:
        """Break down the run time. `in_epochs` is summed over trials, including concurrent ones."""
        return {
            "trials": self.trial_count,
            "epochs": len(self.epochs),
            "seconds": self.process.seconds,
            "before_first_epoch": min(epoch.end_time - epoch.seconds for epoch in self.epochs),
            "in_epochs": sum(epoch.seconds for epoch in self.epochs),
            "after_last_epoch": self.process.seconds - self.epochs[-1].end_time,
        }

    def get_signed_objective(self, epoch: Epoch) -> float:
        return self.objectives.sign * epoch.metrics[self.objectives.primary]

    def get_best_epoch(self) -> Epoch:
        return max(self.epochs, key=self.get_signed_objective)

    def get_time_to_target(self, target: float) -> float:
        """Return when an epoch first reached the signed objective `target`, or infinity."""
        times = (
            epoch.end_time for epoch in self.epochs if self.get_signed_objective(epoch) >= target
        )
        return min(times, default=float("inf"))


def run_tidetune_search(
    content: Content, directory: Path, environment: Mapping[str, str] | None = None
) -> SearchRun:
    file = _write_search_file({"name": "benchmark", "confirm": False, **content}, directory)
    store = file.with_name("store")
    process = profile_module("tidetune", "search", file, "--store", store, environment=environment)
    record = RecordRepository(store).open("benchmark")
    if failed := [trial for trial in record.get_trials() if trial.state == "failed"]:
        raise RuntimeError(f"Trial {failed[0].number} failed: {failed[0].error}")
    if errors := [entry["error"] for entry in record.get_search().screened if entry["error"]]:
        raise RuntimeError(f"A cohort failed: {errors[0]}")
    return _build_search_run(
        "tidetune", content, process, [vars(row) for row in record.get_epochs()]
    )


def run_stock_search(
    content: Content,
    packing: Packing,
    directory: Path,
    environment: Mapping[str, str] | None = None,
) -> SearchRun:
    file = _write_search_file({**content, "packing": asdict(packing)}, directory)
    epochs_path = file.with_name("epochs.json")
    process = profile_module("benchmarks.stock.search", file, epochs_path, environment=environment)
    return _build_search_run("stock", content, process, json.loads(epochs_path.read_text()))


def _write_search_file(content: Content, directory: Path) -> Path:
    file = Path(tempfile.mkdtemp(dir=directory), "search.yaml")
    file.write_text(json.dumps(content))  # JSON is valid YAML
    return file


def _build_search_run(
    system: str, content: Content, process: ProcessProfile, rows: list[dict]
) -> SearchRun:
    epochs = [
        Epoch(row["trial"], row["at"] - process.start_time, row["seconds"], row["metrics"])
        for row in sorted(rows, key=lambda row: row["at"])
    ]
    run = SearchRun(process, epochs, Objectives(content["objective"]))
    log_progress(
        f"{system}: {run.trial_count} trials, {len(epochs)} epochs, {process.seconds:.1f} s"
    )
    return run
