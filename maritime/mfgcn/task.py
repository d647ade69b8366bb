"""MF-GCN's `Task` implementation. Torch is imported lazily, when a model is built."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tidetune.core.errors import InputError
from tidetune.maritime.mfgcn import metrics as rare_events
from tidetune.maritime.mfgcn.data.nodes import build_node_kinds
from tidetune.maritime.mfgcn.data.samples import build_scoring_samples, build_training_samples
from tidetune.maritime.mfgcn.data.segments import LABEL_COLUMNS, Arrays, decode_segments
from tidetune.maritime.mfgcn.hyperparameters import HYPERPARAMETERS

if TYPE_CHECKING:
    import pyarrow as pa
    from torch import Tensor, nn

Params = Mapping[str, Any]
_CURVE_POINTS = 100


def compute_probabilities(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


class MfgcnTask:
    settings: ClassVar[Mapping[str, Any]] = HYPERPARAMETERS
    metrics: ClassVar[Mapping[str, str]] = rare_events.METRICS
    epochs = 30
    columns = LABEL_COLUMNS
    targets = ("margins", "waits", "ship", "time")
    view_settings = ("interval", "window", "neighbours", "features", "calm_share")
    # bf16's three significant digits are too few to compare edges with `edge_threshold`.
    mixed_precision = False
    static_step = True
    output_kind = "flags"

    def __init__(self, info: Mapping[str, Any]) -> None:
        if not {"tasks", "sensors", "horizon"} <= info.keys():
            raise InputError(
                "The dataset info lacks tasks, sensors or horizon, so it is not MF-GCN's. "
                "Create one with `tidetune data generate mfgcn` or `tidetune data import mfgcn`."
            )
        self.info = info
        self.tasks: list[str] = info["tasks"]

    def check(self, values: Mapping[str, Sequence[Any]]) -> None:
        for sensors in values.get("sensors", ()):
            self._parse_sensors(sensors)

    def decode(self, rows: pa.Table) -> Arrays:
        return decode_segments(rows, self.info)

    def view(self, arrays: Arrays, settings: Params, training: bool) -> Arrays:
        return (build_training_samples if training else build_scoring_samples)(
            arrays, self.info, settings
        )

    def summarise(self, samples: Arrays) -> Arrays:
        latest_nodes = samples["nodes"][:, -1].astype(np.float64)
        weight = samples["weight"].astype(np.float64)
        return {
            "count": np.isfinite(latest_nodes).sum(axis=0),
            "sum": np.nansum(latest_nodes, axis=0),
            "squares": np.nansum(latest_nodes**2, axis=0),
            "abnormal": weight @ (samples["margins"] < 0),
            "weight": weight.sum(keepdims=True),
        }

    def build(self, settings: Params) -> nn.Module:
        from tidetune.maritime.mfgcn.nn.model import Mfgcn

        kinds = build_node_kinds(self.info, settings)
        selected = [
            kind for kind in kinds if kind.sensor in self._parse_sensors(settings["sensors"])
        ]
        return Mfgcn(selected, kinds[-1].columns.stop, len(self.tasks), settings)

    def initialise(self, model: Any, settings: Params, summary: Arrays) -> None:
        sums = np.stack([summary["count"], summary["sum"], summary["squares"]]).astype(float)
        for kind in model.kinds:
            # Neighbor slots share a projection, so their statistics are pooled.
            slots = sums[:, kind.columns].reshape(3, kind.count, -1)
            sums[:, kind.columns] = np.tile(slots.sum(axis=1), kind.count)
        mean, squares = sums[1:] / sums[0].clip(min=1)
        std = np.sqrt((squares - mean**2).clip(min=0))
        # A feature that was constant in training has untrained weights, so its scale is 0.
        scale = np.divide(1, std, out=np.zeros_like(mean), where=std > 1e-5)
        # Initializing the bias to the base rate saves the epochs spent learning class imbalance.
        odds = (summary["abnormal"] + 1) / (summary["weight"] - summary["abnormal"] + 1)
        model.set_statistics(mean, scale, np.log(odds * settings["class_weight"]))

    def loss(self, outputs: Tensor, batch: Mapping[str, Tensor], settings: Params) -> Tensor:
        from tidetune.maritime.mfgcn.nn.loss import compute_loss

        return compute_loss(outputs, batch["margins"], batch["weight"], settings)

    def fit(self, outputs: np.ndarray, rows: Arrays, settings: Params) -> dict[str, Any]:
        override = settings["alarm_threshold"]
        thresholds = [
            rare_events.fit_threshold(scores, margins < 0, 0.5) if override is None else override
            for scores, margins in zip(
                compute_probabilities(outputs).T, rows["margins"].T, strict=True
            )
        ]
        return {"alarm_thresholds": dict(zip(self.tasks, thresholds, strict=True))}

    def score(self, outputs: np.ndarray, rows: Arrays, fitted: Params) -> dict[str, float]:
        per_task = self._compute_task_metrics(outputs, rows, fitted)
        scores = rare_events.average_metrics(per_task.values())
        for task, task_scores in per_task.items():
            scores |= {f"{name}_{task}": task_scores[name] for name in ("ap", "f1")}
        return scores

    def details(self, outputs: np.ndarray, rows: Arrays, fitted: Params) -> dict[str, Any]:
        per_class = {
            task: {name: None if np.isnan(value) else value for name, value in task_scores.items()}
            for task, task_scores in self._compute_task_metrics(outputs, rows, fitted).items()
        }
        curves = {}
        for task, scores, margins in zip(self.tasks, outputs.T, rows["margins"].T, strict=True):
            if (margins < 0).any():
                precision, recall, _ = rare_events.compute_pr_curve(scores, margins < 0)
                indices = np.unique(np.linspace(0, len(recall) - 1, _CURVE_POINTS).astype(int))
                curves[task] = {
                    "precision": precision[indices].tolist(),
                    "recall": recall[indices].tolist(),
                }
        return {"per_class": per_class, "precision_recall": curves}

    def _compute_task_metrics(
        self, outputs: np.ndarray, rows: Arrays, fitted: Params
    ) -> dict[str, dict[str, float]]:
        thresholds = [fitted["alarm_thresholds"][task] for task in self.tasks]
        task_scores = rare_events.compute_task_metrics(
            compute_probabilities(outputs), thresholds, rows
        )
        return dict(zip(self.tasks, task_scores, strict=True))

    def _parse_sensors(self, selection: str) -> list[str]:
        available = list(self.info["sensors"])
        names = available if selection == "all" else selection.split("+")
        for name in names:
            if name not in available:
                raise InputError(
                    f"The hyperparameter `sensors` names {name!r}, which is not in the dataset. "
                    f"Use all, or a subset of {'+'.join(available)}."
                )
        return names
