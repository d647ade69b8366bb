"""The shared synthetic searches, with annotations, effects and test resamples, and a function's."""

import numpy as np

from tests.dashboards.factories import INJECTION_TEXT, make_all_searches, make_search
from tidetune.core.rows import EpochRow, TrialRow
from tidetune.storage.record.views import get_search_key
from tidetune.training.bootstrap_summary import summarize_bootstrap

COMPLETE_SEARCHES = ("two-objectives", INJECTION_TEXT)
"""The searches for which every panel has rows."""

FUNCTION_CHOICES = {
    "hidden": [[64], [128, 64]],
    "schedule": [{"kind": "cosine", "period": 2}, None, "null?"],
    "depth": [None, 4, 8, 16],
}


def get_search_selection(dashboard, name):
    """Return the `search` variable that shows `name`, with other searches if it is compared."""
    others = ["finished", "1.10"] if dashboard["title"] == "Compare searches" else []
    return [get_search_key(name), *others] if others else get_search_key(name)


def make_effect(name, importance, values, *, log=False, condition=None, edge=None):
    scores = [importance + index / 100 for index in range(len(values))]
    return {
        "name": name,
        "importance": importance,
        "low": importance / 2,
        "high": importance + 0.1,
        "log": log,
        "condition": condition,
        "edge": edge,
        "marginal": {
            "value": values,
            "score": scores,
            "low": [score - 0.02 for score in scores],
            "high": [score + 0.03 for score in scores],
        },
    }


def _make_effects(text):
    high_edge = {"side": "high", "suggested": [1e-05, 0.3]}
    return {
        "reason": None,
        "hyperparameters": [
            make_effect("layers", 0.1, [1, 4, 8], edge={"side": "low", "suggested": [0, 8]}),
            make_effect("lr", 0.4, [1e-5, 1e-3, 0.03], log=True, condition=text, edge=high_edge),
            make_effect("lr", 0.3, [0.01, 0.1], log=True, condition="pooling == 'max'"),
            make_effect(text, 0.15, [text, "1.10", None, [128, 64], {"a": 1}, True]),
            make_effect("depth", 0.05, [None, 4, 8]),
        ],
    }


def _make_function_search():
    """It has no dataset, baseline, `loss` metric or test result."""
    search, _ = make_search("function", 0, metric="error", direction="min")
    search.spec = {"space": FUNCTION_CHOICES, "baseline": None, "confirm": None}
    search.origin = {"defaults": dict.fromkeys(FUNCTION_CHOICES)}
    search.searched, search.fingerprint = list(FUNCTION_CHOICES), None
    search.state, search.best, search.budget = "succeeded", 5, 6
    search.effects = {"reason": "There are too few trials (6) to estimate importances."}
    rows = []
    for number in range(6):
        params = {name: values[number % len(values)] for name, values in FUNCTION_CHOICES.items()}
        score, end_time = 1 / (number + 2), search.created_at + number + 1
        metrics = {"error": score, "auc": 1 - score}
        trial = TrialRow(number, params, number, "completed", score, metrics, 2, 2, -score)
        trial.started_at, trial.finished_at, trial.seconds = end_time - 1, end_time, 1.0
        trial.node, trial.device, trial.details = "node-0", "cpu", {"per_class": [1, 2]}
        rows.append(trial)
        for epoch, reported in enumerate([{"error": 2 * score}, metrics], start=1):
            timing = 0.5, 0.0, 0.0, 1e8, "node-0", "cpu", end_time
            rows.append(EpochRow(number, epoch, reported["error"], reported, *timing))
    return search, rows


def _add_provenance(search, index):
    search.fingerprint = "b" * 64 if search.name == "1.10" else "a" * 64
    search.data = f"s3://lab/{search.fingerprint[:4]}"
    search.versions = {"python": "3.14.2", "torch": f"2.1{index % 2}"}
    search.origin |= {"code": {search.model: f"{index % 3}" * 64}}
    search.spec |= {
        "name": search.name,
        "baseline": {"hidden": {"width": index % 2}} if index % 3 else {},
        "generate": {"groups": 40 + index % 2},
        "budget": {"trials": None, "epochs": 6},
        "confirm": {"seeds": 2, "margin": 1 if index % 2 else 1.0},
    }
    search.spec["space"].pop("batch", None)
    search.spec["space"]["lr"] = {"log": [1e-5, 0.03 * (1 + index % 2)]}


def make_grafana_searches():
    """Return (search, rows) by search name."""
    searches, rng = make_all_searches(), np.random.default_rng(0)
    for index, (search, rows) in enumerate(searches.values()):
        _add_provenance(search, index)
        search.tags, search.note, search.effects = [], None, None
        if search.name in COMPLETE_SEARCHES:
            search.effects = _make_effects(search.model)
            search.tags, search.note = ["river", search.model, "1.10"], f"**{search.model}**"
        for trial in (row for row in rows if isinstance(row, TrialRow)):
            trial.pruning = None
            if trial.state == "pruned" and search.name != "finished":
                cutoff = None if len(search.objectives) > 1 else trial.score + 0.01
                trial.pruning = {"epoch": 3, "score": trial.score, "cutoff": cutoff}
                trial.pruning["trial_count"] = trial.number
                trial.pruning["reason"] = "its curve was too low"
            if trial.test:
                scores = rng.normal(trial.test["metrics"][search.metric], 0.01, 200).tolist()
                trial.test |= summarize_bootstrap({search.metric: scores}, np.arange(40))
    searches["finished"][0].tags = ["river", "frozen"]
    return searches | {"function": _make_function_search()}
