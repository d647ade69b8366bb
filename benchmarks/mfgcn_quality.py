"""Test scores of a finished MF-GCN search, versus gradient boosting and closest-approach ranking.

    python -m benchmarks.mfgcn_quality NAME [--json]

Every baseline is scored on the same time steps by the same code, and its threshold is fitted on the
validation split. The store and database come from TIDETUNE_STORE and TIDETUNE_DB.
"""

import json
import subprocess
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import typer

from tidetune.cli.options import Json, Name
from tidetune.cli.rendering.console import build_table, console, print_json
from tidetune.core.splits import SPLIT_PARTS
from tidetune.core.task_loader import apply_task_defaults, get_default_params
from tidetune.maritime.mfgcn.baselines import (
    ArraysBySplit,
    fit_boosting,
    predict_baseline,
    score_best_candidate,
)
from tidetune.maritime.mfgcn.data.encounters import ENCOUNTER_FEATURES, MAX_NEIGHBORS
from tidetune.maritime.mfgcn.data.nodes import build_node_kinds
from tidetune.maritime.mfgcn.data.segments import Arrays
from tidetune.maritime.mfgcn.metrics import compute_task_metrics, fit_threshold
from tidetune.maritime.mfgcn.task import MfgcnTask
from tidetune.storage.datasets.reader import Dataset, open_dataset
from tidetune.training.shard_cache import ShardCache, get_view

MethodScores = dict[str, dict[str, dict[str, float]]]
"""{method: {task: {metric: value}}}"""

ENCOUNTER_TASKS = ("collision", "close_quarters")
APPROACH_FEATURES = (
    "range",
    "closing_speed",
    "straight_closest",
    "straight_closest_time",
    "straight_closest_in_horizon",
)
_BOOSTING_METHODS = {"gradient boosting": "gbdt", "gradient boosting on margins": "gbdt-margins"}
_DEFAULT_PARAMS = get_default_params(apply_task_defaults(MfgcnTask))


def load_splits(dataset: Dataset, params: Mapping[str, Any]) -> dict[str, Arrays]:
    """Return a trial's input arrays for `params` by split, without subsampling normal steps."""
    task = apply_task_defaults(MfgcnTask)(dataset.info)
    view = get_view(task, _DEFAULT_PARAMS | dict(params) | {"calm_share": 1.0})
    splits = {}
    for split, parts in SPLIT_PARTS.items():
        shards = list(
            ShardCache(task, dataset, limit=0).iter_arrays(dataset.get_shards(parts), view)
        )
        splits[split] = {key: np.concatenate([shard[key] for shard in shards]) for key in shards[0]}
    return splits


def evaluate_scores(
    scores: ArraysBySplit, splits: dict[str, Arrays], index: int
) -> dict[str, float]:
    """Compute the test metrics of `scores` for the task at `index`."""
    targets = splits["validation"]["margins"][:, index] < 0
    threshold = fit_threshold(scores["validation"], targets, np.inf)
    rows = splits["test"] | {key: splits["test"][key][:, [index]] for key in ("margins", "waits")}
    return compute_task_metrics(scores["test"][:, None], [threshold], rows)[0]


def evaluate_boosting_baselines(dataset: Dataset, params: Mapping[str, Any]) -> MethodScores:
    task, splits = MfgcnTask(dataset.info), load_splits(dataset, params)
    results: MethodScores = {}
    for label, method in _BOOSTING_METHODS.items():
        outputs = predict_baseline(method, task, _DEFAULT_PARAMS | dict(params), splits, seed=0)
        results[label] = {
            name: evaluate_scores(
                {split: values[:, index] for split, values in outputs.items()}, splits, index
            )
            for index, name in enumerate(task.tasks)
        }
    return results


def evaluate_approach_baselines(dataset: Dataset) -> MethodScores:
    """These baselines use every neighbor and time step, regardless of the best trial's params."""
    params = {"interval": 10, "window": 1, "neighbours": MAX_NEIGHBORS, "features": "all"}
    splits = load_splits(dataset, params)
    columns = build_node_kinds(dataset.info, params)[-1].columns
    neighbors = {
        split: rows["nodes"][:, 0, columns].reshape(-1, MAX_NEIGHBORS, len(ENCOUNTER_FEATURES))
        for split, rows in splits.items()
    }

    def score_by_feature(feature: str) -> ArraysBySplit:
        column = ENCOUNTER_FEATURES.index(feature)
        return {
            split: -np.nan_to_num(values[:, :, column].astype(float), nan=1e3).min(axis=1)
            for split, values in neighbors.items()
        }

    indices = [ENCOUNTER_FEATURES.index(name) for name in APPROACH_FEATURES]
    features = {split: values[:, 0, indices] for split, values in neighbors.items()}
    results: MethodScores = {}
    for index, task in enumerate(dataset.info["tasks"]):
        if task not in ENCOUNTER_TASKS:
            continue
        candidates = [(features, partial(fit_boosting, leaves=leaves)) for leaves in (8, 31)]
        methods = {
            "closest approach": score_by_feature("straight_closest_in_horizon"),
            "closest approach along the lanes": score_by_feature("closest_in_horizon"),
            "gradient boosting on five features": score_best_candidate(
                candidates, splits, index, seed=0
            ),
        }
        for method, scores in methods.items():
            results.setdefault(method, {})[task] = evaluate_scores(scores, splits, index)
    return results


def compare_methods(dataset: Dataset, best: Mapping[str, Any]) -> MethodScores:
    """`best` is the output of `tidetune best --json`."""
    test_scores = {
        "MF-GCN, tuned": best["test"],
        "MF-GCN, paper's settings": best["baseline"]["test"],
    }
    results: MethodScores = {
        method: {
            task: {metric: scores[f"{metric}_{task}"] for metric in ("ap", "f1")}
            for task in dataset.info["tasks"]
        }
        for method, scores in test_scores.items()
    }
    return (
        results
        | evaluate_boosting_baselines(dataset, best["params"])
        | evaluate_approach_baselines(dataset)
    )


def main(name: Name, as_json: Json = False) -> None:
    command = [sys.executable, "-m", "tidetune", "best", name, "--json"]
    process = subprocess.run(command, stdout=subprocess.PIPE)
    if process.returncode:
        raise typer.Exit(process.returncode)
    best = json.loads(process.stdout)
    results = compare_methods(open_dataset(best["search"]["data"]), best)
    if as_json:
        print_json(results)
        return
    rows = [
        [task, int(metrics["events"]), method, by_task[task]["ap"], by_task[task]["f1"]]
        for task, metrics in results["gradient boosting"].items()
        for method, by_task in results.items()
        if task in by_task
    ]
    console.print(build_table(["task", "test events", "method", "ap", "f1"], rows))


if __name__ == "__main__":
    typer.run(main)
