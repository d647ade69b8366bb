"""The report's summary: the recommended trial, its gain over the baseline and the interval."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tidetune.core.rows import SearchRow, TrialRow
from tidetune.dashboards.report.text import format_interval, format_number, format_signed

_STATE_MESSAGES = {
    "pending": "The search has not started.",
    "running": "The search is still running, so this may change.",
    "stopped": "The search was stopped before completion.",
    "interrupted": "The search was interrupted before completion.",
    "failed": "The search failed.",
}


@dataclass(frozen=True)
class SplitScore:
    """The scores of the best trial and the baseline on one data split."""

    title: str
    score: float | None
    baseline: float | None
    interval: Sequence[float | None] | None = None


@dataclass
class Summary:
    headline: str
    sentences: list[str]
    best: TrialRow | None = None
    is_baseline_best: bool = False
    baseline: TrialRow | None = None
    """The baseline, unless it is the best trial or the search has none."""
    finalist: dict[str, Any] | None = None
    """The best trial's confirmation result, if it was compared with the baseline."""
    test_table: tuple[list[str], list[list[str]]] | None = None
    """The headings and rows of every test metric."""
    scores: list[SplitScore] = field(default_factory=list)
    changes: list[tuple[str, Any, Any]] = field(default_factory=list)
    """(name, value, baseline value) for each hyperparameter that differs from the baseline."""


def build_summary(search: SearchRow, trials: Sequence[TrialRow]) -> Summary:
    confirmation = search.confirmation or {}
    messages = (_STATE_MESSAGES.get(search.state), search.error, confirmation.get("reason"))
    sentences = [sentence for sentence in messages if sentence]
    by_number = {trial.number: trial for trial in trials}
    best = None if search.best is None else by_number.get(search.best)
    if best is None:
        is_active = search.state in ("pending", "running")
        return Summary(
            "No trial has completed yet" if is_active else "No trial completed", sentences
        )

    baseline_number = search.baseline_number
    is_baseline_best = best.number == baseline_number
    baseline = next((row for row in trials if row.number == baseline_number != best.number), None)
    finalists = confirmation.get("finalists", ()) if baseline else ()
    finalist = next((entry for entry in finalists if entry["number"] == best.number), None)
    baseline_params = (baseline or best).params
    return Summary(
        _format_headline(search, best, is_baseline_best, finalist),
        sentences,
        best,
        is_baseline_best,
        baseline,
        finalist,
        _tabulate_test_metrics(search.metric, best, is_baseline_best, baseline),
        _collect_scores(search.metric, best, baseline),
        [
            (name, value, baseline_params.get(name))
            for name, value in best.params.items()
            # As JSON, 1, 1.0 and true differ.
            if json.dumps(value, sort_keys=True)
            != json.dumps(baseline_params.get(name), sort_keys=True)
        ],
    )


def _format_headline(
    search: SearchRow, best: TrialRow, is_baseline_best: bool, finalist: dict[str, Any] | None
) -> str:
    if search.verdict == "unconfirmed":
        trial_name = "The baseline" if is_baseline_best else f"Trial {best.number}"
        return f"{trial_name} leads, unconfirmed"
    if is_baseline_best:
        return "Keep the baseline: no trial was shown to beat it"
    if search.verdict == "no_clear_winner":
        return f"No clear winner: trial {best.number} is recommended"
    if finalist is None:
        return f"Trial {best.number} is recommended"
    scope = ", across seeds only" if (search.confirmation or {}).get("groups") == 0 else ""
    gain = format_number(abs(finalist["difference"]))
    return f"Trial {best.number} beats the baseline by {gain} in {search.metric}{scope}"


def _tabulate_test_metrics(
    objective: str, best: TrialRow, is_baseline_best: bool, baseline: TrialRow | None
) -> tuple[list[str], list[list[str]]] | None:
    if not best.test:
        return None
    tests = {"baseline" if is_baseline_best else f"trial {best.number}": best.test}
    if baseline and baseline.test:
        tests["baseline"] = baseline.test
    names = dict.fromkeys(name for test in tests.values() for name in test["metrics"])
    has_difference, rows = len(tests) == 2, []
    for name in sorted(names, key=lambda name: name != objective):
        values = [test["metrics"].get(name) for test in tests.values()]
        cells = [name, *map(format_number, values)]
        if has_difference:
            cells.append(format_signed(None if None in values else values[0] - values[1]))
        rows.append(cells + [format_interval(t["intervals"].get(name)) for t in tests.values()])
    interval_headings = [f"{label}, 95% interval" for label in tests]
    return ["metric", *tests, *["difference"] * has_difference, *interval_headings], rows


def _collect_scores(metric: str, best: TrialRow, baseline: TrialRow | None) -> list[SplitScore]:
    scores = []
    if best.test:
        baseline_metrics = baseline.test["metrics"] if baseline and baseline.test else {}
        interval = best.test["intervals"].get(metric)
        score = best.test["metrics"].get(metric)
        scores.append(SplitScore("Test split", score, baseline_metrics.get(metric), interval))
    scores.append(SplitScore("Validation", best.score, baseline.score if baseline else None))
    return scores
