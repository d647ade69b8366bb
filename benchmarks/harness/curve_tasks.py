"""Reads a directory of public learning curves. docs/performance.md describes the format."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

_LCBENCH_ACCURACY_OUTPUT = 1


@dataclass(frozen=True)
class CurveTask:
    name: str
    family: str
    direction: str
    max_epochs: int
    space: Mapping[str, Mapping[str, Any]]
    """Each hyperparameter's `type` (int or float), `low`, `high` and `log`."""
    best_value: float
    median_final_value: float
    evaluate: Callable[[np.ndarray], np.ndarray]

    def compute_curve(self, params: Mapping[str, float]) -> list[float]:
        return self.evaluate(np.array([params[name] for name in self.space])).tolist()

    def compute_regrets(self, values: np.ndarray) -> np.ndarray:
        return (values - self.best_value) / (self.median_final_value - self.best_value)


def _run_surrogate(session: Any, index: int, max_epochs: int, vector: np.ndarray) -> np.ndarray:
    # The surrogate counts the untrained model as epoch 1.
    rows = np.column_stack([np.arange(max_epochs) + 2, np.tile(vector, (max_epochs, 1))])
    feed = {"x_cont": rows.astype(np.float32), "x_cat": np.full((max_epochs, 1), index, np.int32)}
    return session.run(None, feed)[0][:, _LCBENCH_ACCURACY_OUTPUT]


def _look_up_nearest(
    scaled_table: np.ndarray, widths: np.ndarray, curves: np.ndarray, vector: np.ndarray
) -> np.ndarray:
    return curves[np.linalg.norm(scaled_table - np.log(vector) / widths, axis=1).argmin()]


def load_curve_tasks(directory: Path) -> list[CurveTask]:
    import onnxruntime

    tasks, session = [], None
    for entry in json.loads((directory / "tasks.json").read_text(encoding="utf-8")):
        if entry["family"] == "lcbench":
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            session = session or onnxruntime.InferenceSession(directory / "lcbench.onnx", options)
            evaluate = partial(
                _run_surrogate, session, entry["surrogate_index"], entry["max_epochs"]
            )
        else:
            widths = np.log([item["high"] / item["low"] for item in entry["space"].values()])
            with np.load(directory / "taskset.npz") as arrays:
                scaled_table = np.log(arrays["configurations"]) / widths
                evaluate = partial(_look_up_nearest, scaled_table, widths, arrays[entry["name"]])
        fields = entry.keys() & CurveTask.__dataclass_fields__.keys()
        tasks.append(CurveTask(**{key: entry[key] for key in fields}, evaluate=evaluate))
    return tasks
