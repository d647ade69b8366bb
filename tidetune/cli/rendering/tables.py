"""Human-readable tables of search results."""

import os
import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tidetune.cli.rendering.console import build_table, console, format_cell, log_line, print_line
from tidetune.cli.rendering.effects import show_effects
from tidetune.core.utils.formatting import format_param
from tidetune.core.utils.tracebacks import strip_traceback
from tidetune.search_spaces.values import is_same_value

if TYPE_CHECKING:
    from tidetune.core.rows import SearchRow, TrialRow
    from tidetune.storage.record.repository import RecordRepository


def format_location_options(repository: RecordRepository) -> str:
    """Return the non-default --store and --db options that select `repository` in a command."""
    from tidetune.storage.record.repository import RecordRepository

    defaults, options = RecordRepository(), ""
    if repository.store.uri != defaults.store.uri:
        options += f" --store {shlex.quote(repository.store.uri)}"
    if repository.redacted_url and repository.redacted_url != defaults.redacted_url:
        options += f" --db {shlex.quote(repository.redacted_url)}"
    return options


def log_dashboard_url(name: str) -> None:
    if grafana_url := os.environ.get("GRAFANA_URL"):
        from tidetune.dashboards.urls import get_dashboard_url

        log_line(f"Grafana: {get_dashboard_url(grafana_url, name)}")


def format_trial_line(row: TrialRow, param_names: Sequence[str]) -> str:
    params_text = " ".join(f"{name}={format_param(row.params[name])}" for name in param_names)
    outcome = (
        strip_traceback(row.error or "")
        or f"score {format_cell(row.score)} after {row.epochs} epochs"
    )
    return f"Trial {row.number} {row.state}: {outcome} [{params_text}]"


def show_screened_candidates(search: SearchRow) -> None:
    print_line("Screened scores come from shared encoders. They nominate trials, and rank none.\n")
    rows = (
        [
            entry["cohort"],
            (entry["screened_metrics"] or {}).get(search.metric),
            *(format_param(entry["params"][name]) for name in search.searched),
            entry["error"] or "nominated" * entry["nominated"],
        ]
        for entry in search.screened
    )
    console.print(build_table(["cohort", f"screened {search.metric}", *search.searched, ""], rows))


def show_best_summary(best: Mapping[str, Any]) -> None:
    search, baseline, metric = best["search"], best["baseline"], best["metric"]
    role = "winner" if search["state"] == "succeeded" else f"best so far ({search['state']})"
    print_line(f"Search {search['name']}: trial {best['number']} is the {role}.")
    print_line(f"Verdict: {best['verdict']}. {(best['confirmation'] or {}).get('reason', '')}\n")
    columns = [best, baseline] if baseline and best["number"] != baseline["number"] else [best]
    headers = [f"trial {trial['number']}" for trial in columns]
    headers[-1] += " (baseline)" if baseline else ""
    rows = [
        [name, *(format_param(trial["params"][name]) for trial in columns)]
        for name, value in best["params"].items()
        if name in best["searched"] or not is_same_value(value, columns[-1]["params"][name])
    ]
    if "parameters" in best["metrics"]:
        rows.append(["parameters", *(trial["metrics"].get("parameters") for trial in columns)])
    rows += [
        [f"validation {name}", *(trial["metrics"].get(name) for trial in columns)]
        for name in best["objectives"]
        if name != "parameters"
    ]
    names = sorted(best["test"].keys() - {"parameters"}, key=lambda name: (name != metric, name))
    rows += [
        [f"test {name}", *(_format_test_metric(trial, name) for trial in columns)] for name in names
    ]
    console.print(build_table(["", *headers], rows))
    if best["test_intervals"]:
        print_line("Test intervals are 95%, from resampling groups.")
    _show_confirmation(best["confirmation"] or {}, metric)
    _show_pareto_front(best)
    show_effects(best)
    print_line(f"\nWeights: {best['checkpoint']}" if best["checkpoint"] else "")


def _format_test_metric(trial: Mapping[str, Any], metric: str) -> str:
    interval = trial["test_intervals"].get(metric)
    value = format_cell(trial["test"].get(metric))
    return (
        f"{value} ({format_cell(interval[0])} to {format_cell(interval[1])})" if interval else value
    )


def _show_confirmation(confirmation: Mapping[str, Any], metric: str) -> None:
    if "finalists" not in confirmation:
        return
    groups, reference = confirmation["groups"], confirmation.get("reference")
    scope = f"{groups:,} validation groups that the search did not see"
    print_line(f"\nRetrained on new seeds, and scored on {scope if groups else 'the same data'}:")
    seeds, level = confirmation["seeds"], f"{confirmation['level']:.0%} interval"
    rows = [
        [
            trial["number"],
            trial.get("seeds", seeds),
            trial["mean"],
            f"{trial['difference']:+.4f}",
            _format_interval(trial["low"], trial["high"]),
            trial.get("estimate"),
        ]
        for trial in confirmation["finalists"]
    ]
    means = confirmation["baseline_mean"], "", "", confirmation.get("baseline_estimate")
    label = "baseline" if reference is None else f"trial {reference}"
    headers = ["trial", "seeds", f"mean {metric}", f"minus {label}", level, "on both halves"]
    rows.append(["baseline" if reference is None else reference, seeds, *means])
    end = None if groups else -1
    console.print(build_table(headers[:end], [row[:end] for row in rows]))


def _format_interval(low: float | None, high: float | None) -> str:
    return "unbounded" if low is None or high is None else f"{low:+.4f} to {high:+.4f}"


def _show_pareto_front(best: Mapping[str, Any]) -> None:
    if not best["pareto"]:
        return
    print_line("\nPareto front: no other trial is better in one objective and as good in the rest.")
    rows = (
        [trial["number"], *(trial["metrics"][name] for name in best["objectives"])]
        for trial in sorted(best["pareto"], key=lambda trial: -trial["merit"])
    )
    console.print(build_table(["trial", *best["objectives"]], rows))
