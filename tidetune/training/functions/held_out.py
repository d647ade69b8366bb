"""Scores a training function's checkpoints on groups that no trial has seen."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tidetune.core.errors import InputError
from tidetune.core.metrics import iter_bootstrap_indices
from tidetune.training.functions import protocol
from tidetune.training.functions.splits import Split, SplitReader
from tidetune.training.functions.trial import check_metric_names, to_number
from tidetune.training.shard_cache import hash_group_name

Evaluate = Callable[[dict[str, Any], Path, Split], Mapping[str, Any] | None]
_Scorer = Callable[[np.ndarray], float]


def add_evaluator(evaluate: Evaluate) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a training function, so that its verdict covers held-out groups as well as seeds.

    `evaluate(params, directory, split)` loads the checkpoint in `directory`, and scores the rows
    of `split`, whose `name` is "confirm" or "test". It maps each metric to an array with a value
    for each row, which is averaged, or to a function of an array of row indices. If the search has
    no `data`, it also maps "group" to each row's group, and may return None for "test".
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def train_model(params: dict[str, Any], trial: Any) -> Any:
            return function(params, trial)

        vars(train_model)["tidetune_evaluator"] = evaluate
        return train_model

    return decorate


def score_split(
    evaluate: Evaluate, request: protocol.Evaluate, reader: SplitReader, objective: str
) -> protocol.Scores | None:
    split, has_data = Split(request.split, reader), bool(reader.dataset.shards)
    if has_data and not split.row_count:
        return None
    result: Any = evaluate(request.params, request.directory, split)
    if result is None and split.name == "test":
        return None
    check_metric_names(result, [objective])
    entries = dict(result)
    names = entries.pop("group", None)
    if has_data:
        names = split.to_arrow("group")["group"].to_pylist()
    elif names is None or np.ndim(names) != 1:
        raise InputError(
            'The evaluator must map "group" to an array with each row\'s group, such as its user '
            "or its recording. For independent rows, give np.arange(row_count)."
        )
    groups = np.array([hash_group_name(str(name)) for name in np.asarray(names).tolist()], np.int64)
    if not has_data and split.name == "confirm" and len(np.unique(groups)) < 2:
        raise InputError("The evaluator's confirm rows must have at least 2 groups. Add some.")
    scorers = {name: _build_scorer(name, entry, len(groups)) for name, entry in entries.items()}
    resampled: dict[str, list[float]] = {
        name: [] for name in scorers if request.metric in (None, name)
    }
    metrics = {name: score(np.arange(len(groups))) for name, score in scorers.items()}
    for indices, _ in iter_bootstrap_indices(groups):
        for name, scores in resampled.items():
            scores.append(scorers[name](indices))
    return protocol.Scores(metrics, resampled, np.unique(groups))


def _build_scorer(name: str, entry: Any, row_count: int) -> _Scorer:
    if callable(entry):
        return lambda indices: to_number(name, entry(indices))
    values = np.asarray(entry.detach().cpu() if hasattr(entry, "detach") else entry)
    if values.shape != (row_count,) or values.dtype.kind not in "biuf":
        raise InputError(
            f"The evaluator's {name} has the shape {values.shape} and the type {values.dtype}. "
            f"Give a number for each of the {row_count:,} rows, or a function of row indices: "
            "one total cannot be resampled by group."
        )
    return lambda indices: float(values[indices].mean(dtype=np.float64))
