"""Compares searches, and trials of different searches. No I/O; every result is valid JSON."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from tidetune.analysis.comparison_interval import (
    compare_test_scores,
    deduplicate_searches,
    explain_data_mismatch,
)
from tidetune.core.rows import SearchRow, TrialRow

_OUTCOME_FIELDS = ("state", "epochs", "best_epoch", "error", "pruning")
_NON_SETTING_KEYS = ("name", "model", "data", "generate", "space", "objective")


def compare_searches(searches: Sequence[tuple[SearchRow, Sequence[TrialRow]]]) -> dict[str, Any]:
    """Compare `searches`, each given with all its trials. Lists follow the order of `searches`."""
    rows = [search for search, _ in searches]
    winners = [(search, _find_trial(trials, search.best)) for search, trials in searches]
    return {
        "searches": [_summarize_search(*entry) for entry in searches],
        "winner_params": diff_mappings([trial.params if trial else {} for _, trial in winners]),
        **_compare_origins(rows, winners),
    }


def compare_trials(trials: Sequence[tuple[SearchRow, TrialRow]]) -> dict[str, Any]:
    """Compare `trials`, each given with its search. Tables have only the rows that differ."""
    searches, rows = [search for search, _ in trials], [trial for _, trial in trials]
    return {
        "trials": [trial.number for trial in rows],
        "searches": [search.name for search in searches],
        "winners": [search.best == trial.number for search, trial in trials],
        "verdicts": [search.verdict for search in searches],
        "score_metrics": [search.metric for search in searches],
        "scores": [trial.score for trial in rows],
        "params": diff_mappings([trial.params for trial in rows]),
        "metrics": diff_mappings([trial.metrics for trial in rows]),
        "outcome": diff_mappings(
            [{name: getattr(trial, name) for name in _OUTCOME_FIELDS} for trial in rows]
        ),
        "test": diff_mappings([(trial.test or {}).get("metrics", {}) for trial in rows]),
        **_compare_origins(searches, trials),
    }


def compute_best_so_far(trials: Sequence[TrialRow]) -> dict[str, list[Any]]:
    """Return the best eligible `score` and its `trial` against cumulative `epochs` and `seconds`.

    A trial's compute counts when it ends. There is a point for each improvement, and a last one
    at the total. Screening and confirmation runs are not counted.
    """
    points: list[tuple[int, float, float | None, int]] = []
    best, epoch_count, seconds = None, 0, 0.0
    for trial in sorted(trials, key=lambda trial: (trial.finished_at or math.inf, trial.number)):
        epoch_count, seconds = epoch_count + trial.epochs, seconds + trial.seconds
        if trial.merit is not None and (best is None or trial.merit > (best.merit or 0)):
            best = trial
            points.append((epoch_count, seconds, trial.score, trial.number))
    if best and points[-1][:2] != (epoch_count, seconds):
        points.append((epoch_count, seconds, best.score, best.number))
    names = ("epochs", "seconds", "score", "trial")
    return {name: [point[index] for point in points] for index, name in enumerate(names)}


def diff_mappings(mappings: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Return the value in each of `mappings` (None if absent) for every key that differs."""
    names = dict.fromkeys(name for mapping in mappings for name in mapping)
    table = {name: [mapping.get(name) for mapping in mappings] for name in names}
    return {name: values for name, values in table.items() if not _are_equal(values)}


def explain_incomparability(searches: Sequence[SearchRow]) -> list[str]:
    """Return a sentence for each reason that the validation scores cannot be compared."""
    searches = deduplicate_searches(searches)
    if len(searches) < 2:
        return []
    reasons = [reason] if (reason := explain_data_mismatch(searches)) else []
    if not _are_equal([search.objectives for search in searches]) or not _are_equal(
        [search.metric for search in searches]
    ):
        objectives = (f"{search.name} has {_format_objectives(search)}" for search in searches)
        reasons.append(f"The objectives differ: {'; '.join(objectives)}.")
    unconfirmed = [search.name for search in searches if not search.spec.get("confirm", True)]
    if not reasons and 0 < len(unconfirmed) < len(searches):
        reasons.append(
            f"The validation groups differ: with `confirm: false` ({', '.join(unconfirmed)}), "
            "trials are scored on all of them, and otherwise on half."
        )
    return reasons


def _compare_origins(
    searches: Sequence[SearchRow], trials: Sequence[tuple[SearchRow, TrialRow | None]]
) -> dict[str, Any]:
    reasons, origins = explain_incomparability(searches), list(map(_get_origin, searches))
    return {
        "comparable": not reasons,
        "reasons": reasons,
        "differences": {
            section: diff_mappings([origin[section] for origin in origins])
            for section in origins[0]
        },
        "paired": [
            {"first": first, "second": second, **compare_test_scores(trials[first], trials[second])}
            for first, second in combinations(range(len(trials)), 2)
        ],
    }


def _get_origin(search: SearchRow) -> dict[str, Mapping[str, Any]]:
    settings = {key: value for key, value in search.spec.items() if key not in _NON_SETTING_KEYS}
    generator_options = dict(_flatten_mapping(search.spec.get("generate") or {}, "generate."))
    code = {name: digest[:12] for name, digest in (search.origin.get("code") or {}).items()}
    return {
        # A hyperparameter that the space omits is fixed at its default.
        "space": search.origin.get("defaults", {}) | (search.spec.get("space") or {}),
        "settings": {"objective": _format_objectives(search)}
        | dict(_flatten_mapping(settings))
        | {"budget.trials": search.budget},
        "data": {
            "fingerprint": search.fingerprint and search.fingerprint[:12],
            "location": search.spec.get("data") or search.data,
            **generator_options,
        },
        "code": {"model": search.model} | code,
        "versions": search.versions,
    }


def _summarize_search(search: SearchRow, trials: Sequence[TrialRow]) -> dict[str, Any]:
    fields = ("name", "model", "state", "metric", "direction", "verdict", "tags", "note")
    return {name: getattr(search, name) for name in fields} | {
        "reason": (search.confirmation or {}).get("reason"),
        "winner": _summarize_trial(_find_trial(trials, search.best)),
        "baseline": _summarize_trial(_find_trial(trials, search.baseline_number)),
        "trial_count": len(trials),
        "epochs": sum(trial.epochs for trial in trials),
        "seconds": sum(trial.seconds for trial in trials),
        "best_so_far": compute_best_so_far(trials),
    }


def _summarize_trial(trial: TrialRow | None) -> dict[str, Any] | None:
    if trial is None:
        return None
    test = trial.test or {}
    return {name: getattr(trial, name) for name in ("number", "params", "score", "metrics")} | {
        "test": test.get("metrics", {}),
        "test_intervals": test.get("intervals", {}),
    }


def _find_trial(trials: Sequence[TrialRow], number: int | None) -> TrialRow | None:
    return next((trial for trial in trials if trial.number == number), None)


def _format_objectives(search: SearchRow) -> str:
    return ", ".join(f"{direction} {name}" for name, direction in search.objectives.items())


def _flatten_mapping(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, dict):
            yield from _flatten_mapping(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _are_equal(values: Sequence[Any]) -> bool:
    """Compare as JSON, in which `true`, `1` and `1.0` differ and key order does not matter."""
    return len({json.dumps(value, sort_keys=True) for value in values}) <= 1
