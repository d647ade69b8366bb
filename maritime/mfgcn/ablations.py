"""Ablations from sections 3.2 to 3.7 of the MF-GCN paper, applied to the best trial."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tidetune.core.ablation import OVERALL, AblationPlan, TableSpec, Variant
from tidetune.maritime.mfgcn.baselines import MAX_SVM_SAMPLES, predict_baseline
from tidetune.maritime.mfgcn.data.segments import Arrays
from tidetune.maritime.mfgcn.hyperparameters import HYPERPARAMETERS
from tidetune.maritime.mfgcn.task import MfgcnTask, Params

_ALL_METRICS = ("accuracy", "precision", "recall", "f1", "ap")
_SUMMARY_METRICS = ("accuracy", "f1", "ap")
_CLASSICAL_LABELS = {
    "forest": "Random forest",
    "adaboost": "AdaBoost",
    "gbdt": "GBDT",
    "gbdt-margins": "GBDT on margins",
    "svm": "SVM",
}
# A smaller `window` has at most one earlier node, so every `pooling` gives the same result.
_MIN_POOLING_WINDOW = 3


def build_plan(best: Params, info: Mapping[str, Any]) -> AblationPlan:
    # A fixed `alarm_threshold` does not transfer to another model's score scale.
    ablation = AblationPlan({**best, "alarm_threshold": None}, compute_scores)
    ablation.notes.append(
        "Scores are over instants, and are the mean over tasks unless a table names one. "
        "Most instants are normal, so accuracy is high even for a model that never alarms."
    )
    graph = {"branches": "both"} if best["branches"] == "lstm" else {}
    pooling: dict[str, Any] = {} if best["branches"] == "semantic" else {"branches": "both"}
    attention = {} if best["branches"] == "attentive" else {"branches": "both"}
    pooling["window"] = max(best["window"], _MIN_POOLING_WINDOW)
    ablation.tables = [
        *_build_baselines(ablation, graph, info["tasks"]),
        _build_branch_table(ablation),
        _build_sweep(ablation, "interval", "T, the seconds between steps", (5, 10, 20, 30), {}),
        _build_sweep(ablation, "graphs", "n, the number of graphs", range(2, 11), attention),
        _build_sweep(
            ablation, "pooling", "Pooling", HYPERPARAMETERS["pooling"]["choices"], pooling
        ),
        _build_sweep(
            ablation, "similarity", "Similarity", HYPERPARAMETERS["similarity"]["choices"], graph
        ),
    ]
    return ablation


def compute_scores(
    task: MfgcnTask, outputs: np.ndarray, rows: Arrays, fitted: Params
) -> tuple[dict[str, dict], dict[str, Any]]:
    by_task = task.details(outputs, rows, fitted)["per_class"]
    accuracy = np.mean([scores["accuracy"] for scores in by_task.values()])
    overall = task.score(outputs, rows, fitted) | {"accuracy": accuracy}
    return {OVERALL: overall} | {_get_scope(name): scores for name, scores in by_task.items()}, {}


def predict_no_alarm(
    task: MfgcnTask, params: Params, splits: Mapping[str, Arrays], seed: int
) -> dict[str, np.ndarray]:
    return {split: np.full(rows["margins"].shape, -1.0) for split, rows in splits.items()}


def _get_scope(task: str) -> str:
    return f"task {task}"


def _build_baselines(
    ablation: AblationPlan, graph: dict[str, Any], tasks: list[str]
) -> list[TableSpec]:
    lines = [
        ablation.add_variant("mfgcn", "MF-GCN", Variant(graph)),
        ablation.add_variant("lstm", "LSTM", Variant({"branches": "lstm"})),
        *(
            ablation.add_variant(
                name, label, Variant({}, partial(predict_baseline, name), is_slow=True)
            )
            for name, label in _CLASSICAL_LABELS.items()
        ),
        ablation.add_variant(
            "never", "Never alarming", Variant({"alarm_threshold": 1.0}, predict_no_alarm)
        ),
    ]
    note = (
        "Every baseline uses the best trial's inputs. The LSTM replaces both branches. "
        f"The SVM trains on at most {MAX_SVM_SAMPLES:,} samples of each task."
    )
    overall = TableSpec("baselines", "Baselines", _ALL_METRICS, lines, note)
    by_task = [
        TableSpec(
            "baselines",
            f"Baselines: {task}",
            _ALL_METRICS,
            [replace(line, scope=_get_scope(task)) for line in lines],
        )
        for task in tasks
    ]
    return [overall, *by_task] if len(tasks) > 1 else [overall]


def _build_branch_table(ablation: AblationPlan) -> TableSpec:
    labels = {"both": "Both", "semantic": "S-GCN alone", "attentive": "A-GCN alone"}
    lines = [
        ablation.add_variant(name, label, Variant({"branches": name}))
        for name, label in labels.items()
    ]
    return TableSpec("branches", "Branches", _SUMMARY_METRICS, lines, costs=True)


def _build_sweep(
    ablation: AblationPlan, name: str, title: str, values: Iterable[Any], required: dict[str, Any]
) -> TableSpec:
    """Sweep `name` over `values` and its best value. It has no effect without `required`."""
    lines = [
        ablation.add_variant(f"{name}={value}", str(value), Variant(required | {name: value}))
        for value in sorted({*values, ablation.params[name]})
    ]
    changed = [
        f"{key} = {value}" for key, value in required.items() if value != ablation.params[key]
    ]
    note = (
        f"With {' and '.join(changed)}, since it has no effect on the best trial."
        if changed
        else ""
    )
    return TableSpec(name, title, _SUMMARY_METRICS, lines, note, charted=("f1", "ap"))
