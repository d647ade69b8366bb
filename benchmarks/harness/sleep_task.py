"""Trials that only sleep, so that any additional time is platform overhead."""

import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from tidetune.storage.datasets.writer import write_dataset

Params = Mapping[str, Any]


def run_sleep_epoch(params: Params) -> dict[str, float]:
    """Sleep for `params["seconds"]`, then score `x` and `y` on a quadratic for the sampler."""
    time.sleep(params["seconds"])
    distance = (params["x"] - 0.3) ** 2 + (params["y"] - 0.6) ** 2
    return {"distance": distance, "loss": distance}


def sleep_and_score(params: Params, trial: Any) -> dict[str, float]:
    """The same trial as a training function."""
    return run_sleep_epoch(params)


class SleepTask:
    """Each epoch is one optimizer step on a one-weight model, followed by a sleep."""

    settings: ClassVar[Params] = {
        "x": 0.5,
        "y": 0.5,
        "seconds": {"default": 1.0, "min": 0, "shared": True},
    }
    metrics: ClassVar[Mapping[str, str]] = {"distance": "min"}
    mixed_precision = False

    def decode(self, rows: pa.Table) -> dict[str, np.ndarray]:
        return {"label": rows["label"].to_numpy().astype(np.float32)}

    def build(self, params: Params) -> Any:
        from torch import nn

        class OneWeight(nn.Linear):
            def forward(self, batch: Any) -> Any:
                return super().forward(batch["label"][:, None])

        return OneWeight(1, 1, bias=False)

    def loss(self, outputs: Any, batch: Any, params: Params) -> Any:
        return outputs.square().mean()

    def fit(self, outputs: np.ndarray, rows: Any, params: Params) -> dict[str, float]:
        return run_sleep_epoch(params)

    def score(self, outputs: np.ndarray, rows: Any, fitted: Params) -> dict[str, float]:
        return {"distance": fitted["distance"]}


def build_sleep_search(directory: Path, trials: int, seconds: float) -> dict[str, Any]:
    """Return the content of a search file, after writing its dataset under `directory`."""
    splits = ("train", "validation", "validation", "test")
    tables = (
        (split, pa.table({"group": [str(index)] * 2, "label": [0, 1]}))
        for index, split in enumerate(splits)
    )
    return {
        "model": f"{__name__}:{SleepTask.__name__}",
        "data": write_dataset(directory / "sleeping", "sleeping", tables, {}, overwrite=True).uri,
        "objective": SleepTask.metrics,
        "budget": {"trials": trials, "epochs": 1},
        "seed": 0,
        "space": {"x": {"float": [0.0, 1.0]}, "y": {"float": [0.0, 1.0]}, "seconds": seconds},
        "stopping": False,
        "resources": {"gpus": 0},
    }


def to_function_search(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the search of `build_sleep_search` with a training function in place of the task."""
    baseline = {name: SleepTask.settings[name] for name in ("x", "y")}
    model = f"{__name__}:{sleep_and_score.__name__}"
    return {**content, "model": model, "data": None, "baseline": baseline}


def build_cpu_override(cpu_count: int) -> dict[str, str]:
    """Return the environment variables that override Ray's CPU count with `cpu_count`."""
    return {"RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": cpu_count})}


def compute_steady_state_rates(
    end_times: Sequence[float], slots: int, window_count: int
) -> list[float]:
    """Return trials per second in `window_count` windows of a search's second half.

    By then every worker has started. `end_times` must be sorted. Trials tend to finish in batches
    of `slots`, so a window is a multiple of `slots`. The last batch has idle slots and is excluded.
    """
    window_size = (len(end_times) // 2 - slots) // (slots * window_count) * slots
    if window_size <= 0:
        min_trials = 2 * slots * (window_count + 1)
        raise ValueError(
            f"{len(end_times)} trials are too few for {slots} slots. Minimum: {min_trials}."
        )
    boundaries = list(end_times[:-slots][::-window_size])[: window_count + 1][::-1]
    return [window_size / seconds for seconds in np.diff(boundaries).tolist()]
