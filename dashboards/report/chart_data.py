"""The JSON payload for the report's scripts, kept compact for thousands of trials."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tidetune.core.rows import EpochRow, SearchRow, TrialRow
from tidetune.storage.record.overview import read_trial_overview
from tidetune.storage.record.reader import Record

MAX_DETAILED_RANK = 300
"""In a file, lower-ranked trials include only the score curve, and no per-class results."""

BACKGROUND_CURVE_COUNT = 30
"""The number of top trials whose learning curves are drawn behind the selected ones."""


@dataclass(frozen=True)
class History:
    trials: list[TrialRow]
    """In rank order."""
    epochs: list[EpochRow]
    detailed_numbers: set[int]
    """The trials that are sent with per-class results and every curve."""
    is_live: bool


def read_history(record: Record, search: SearchRow, is_live: bool) -> History:
    """A live page starts with what it draws first, and fetches other trials when selected."""
    numbers = {search.best, search.baseline_number}
    if not is_live:
        trials = record.get_trials(ranked=True)
        detailed_numbers = {
            trial.number
            for rank, trial in enumerate(trials, start=1)
            if rank <= MAX_DETAILED_RANK or trial.pareto or trial.number in numbers
        }
        return History(trials, record.get_epochs(), detailed_numbers, is_live)
    trials = read_trial_overview(record, numbers)
    detailed_numbers = {trial.number for trial in trials if trial.number in numbers}
    top_numbers = {trial.number for trial in trials[:BACKGROUND_CURVE_COUNT]}
    epochs = record.get_epochs(detailed_numbers | top_numbers)
    return History(trials, epochs, detailed_numbers, is_live)


def build_chart_data(
    search: SearchRow, history: History, ablations: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """Each trial's "settings" and "metrics" align with the name lists of the same keys."""
    trials, baseline_number = history.trials, search.baseline_number
    param_names = collect_names(trial.params for trial in trials)
    metrics = collect_names([[search.metric], search.objectives, *(row.metrics for row in trials)])
    param_columns = [
        _distinguish_floats([trial.params.get(name) for trial in trials]) for name in param_names
    ]
    epochs = defaultdict(list)
    for epoch in history.epochs:
        epochs[epoch.trial].append(epoch)

    def serialize_trial(rank: int, trial: TrialRow) -> dict[str, Any]:
        settings = [column[rank - 1] for column in param_columns]
        entry = {"rank": rank, "settings": settings, **_serialize_row(trial, param_names, metrics)}
        if trial.number in history.detailed_numbers:
            return entry | build_trial_details(trial, epochs[trial.number])
        curve_names, rows = metrics if history.is_live else [search.metric], epochs[trial.number]
        return entry | {"curves": build_curves(rows, curve_names) if rows else []}

    space = search.spec.get("space") or {}
    finalists = (search.confirmation or {}).get("finalists", [])
    return {
        "name": search.name,
        "direction": search.direction,
        "objectives": list(search.objectives.items()),
        "best": search.best,
        "baseline": baseline_number,
        "detailed": MAX_DETAILED_RANK,
        "background": BACKGROUND_CURVE_COUNT,
        "settings": param_names,
        "searched": [name for name in search.searched if name in param_names],
        "logarithmic": [name for name, entry in space.items() if _is_logarithmic(entry)],
        "metrics": metrics,
        "effects": _list_effects(search),
        "finalists": [
            [finalist[key] for key in ("number", "difference", "low", "high")]
            for finalist in (finalists if baseline_number is not None else ())
        ],
        "tested": [
            (trial.number, trial.test["metrics"].get(search.metric), *interval)
            for trial in trials
            if trial.number in (search.best, baseline_number)
            and trial.test
            and (interval := trial.test["intervals"].get(search.metric))
        ],
        "winner": next(
            (_build_diagnostics(row) for row in trials if row.number == search.best), None
        ),
        "ablations": [
            {key: ablation[key] for key in ("tables", "reliability", "confusions")}
            for ablation in ablations
        ],
        "trials": [serialize_trial(rank, trial) for rank, trial in enumerate(trials, start=1)],
    }


def build_trial_details(trial: TrialRow, epochs: Sequence[EpochRow]) -> dict[str, Any]:
    """Return every curve of `trial`, and its `results` as (name, value) pairs."""
    test = trial.test or {}
    return {
        "curves": build_curves(epochs),
        "results": {
            "validation_classes": _flatten_class_metrics(trial.details),
            "test_metrics": list(test.get("metrics", {}).items()),
            "test_classes": _flatten_class_metrics(test.get("details") or {}),
        },
    }


def build_curves(
    epochs: Sequence[EpochRow], metrics: Sequence[str] | None = None
) -> list[tuple[str, list[float | None]]]:
    """Return (name, values from epoch 1) for each of `metrics` (default: all) that is reported."""
    by_number = {epoch.epoch: epoch.metrics for epoch in epochs}
    steps = [by_number.get(number, {}) for number in range(1, max(by_number, default=0) + 1)]
    curves = (
        (name, [_round_value(step.get(name)) for step in steps])
        for name in metrics or collect_names(steps)
    )
    return [(name, curve) for name, curve in curves if any(value is not None for value in curve)]


def collect_names(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in groups for name in names))


def _serialize_row(
    trial: TrialRow, param_names: Sequence[str], metrics: Sequence[str]
) -> dict[str, Any]:
    optional_fields = {
        "pareto": trial.pareto,
        "checkpoint": trial.checkpoint,
        "error": trial.error,
        "pruning": trial.pruning,
        # Null is a possible value, so it cannot also mark a hyperparameter that the trial lacks.
        "absent": [index for index, name in enumerate(param_names) if name not in trial.params],
    }
    return {
        "number": trial.number,
        "state": trial.state,
        "score": trial.score,
        "eligible": trial.merit is not None,
        "epochs": trial.epochs,
        "best_epoch": trial.best_epoch,
        "seconds": _round_value(trial.seconds),
        "metrics": [trial.metrics.get(name) for name in metrics],
        **{key: value for key, value in optional_fields.items() if value},
    }


def _list_effects(search: SearchRow) -> list[dict[str, Any]]:
    """Most important first. Records of release 0.2.0 have no intervals or marginal effects."""
    if search.effects is None:
        effects = [{"name": key, "importance": value} for key, value in search.importances.items()]
    else:
        effects = [
            effect | {"marginal": marginal | {"value": _distinguish_floats(marginal["value"])}}
            if (marginal := effect.get("marginal"))
            else effect | {"marginal": None}
            for effect in search.effects.get("hyperparameters") or ()
        ]
    return sorted(effects, key=lambda effect: -effect["importance"])


def _is_logarithmic(entry: Any) -> bool:
    """Return whether a search space `entry`, or any of its branches, is a log range."""
    branches = entry if isinstance(entry, list) else [entry]
    return any(isinstance(branch, dict) and branch.get("log") for branch in branches)


def _distinguish_floats(values: Sequence[Any]) -> list[Any]:
    """Send a float that equals an int in `values` as text: JavaScript reads both as one number."""
    integers = {value for value in values if type(value) is int}
    return [repr(v) if isinstance(v, float) and v in integers else v for v in values]


def _round_value(value: Any) -> Any:
    return float(f"{value:.5g}") if isinstance(value, float) else value


def _flatten_class_metrics(details: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [
        (f"{name}: {metric}", _round_value(value))
        for name, metrics in details.get("per_class", {}).items()
        for metric, value in metrics.items()
    ]


def _build_diagnostics(trial: TrialRow) -> dict[str, Any]:
    test_details = (trial.test or {}).get("details")
    details = test_details or trial.details
    return {
        "split": "test split" if test_details else "validation data",
        "confusion": details.get("confusion"),
        "curves": list(details.get("precision_recall", {}).items()),
    }
