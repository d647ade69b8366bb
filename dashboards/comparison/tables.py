"""The tables of a comparison, as text. Each has one column per search, and groups of rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tidetune.core.rows import SearchRow
from tidetune.core.utils.formatting import format_param
from tidetune.dashboards.report.chart_data import collect_names
from tidetune.dashboards.report.text import (
    MISSING,
    format_compute,
    format_interval,
    format_number,
)

type Rows = dict[str, list[str]]
"""The cells of each row, by its name."""

_DIFFERENCE_TITLES = {
    "space": "Search space",
    "settings": "Settings",
    "data": "Data",
    "code": "Code",
    "versions": "Versions",
}


def tabulate_winners(
    searches: Sequence[SearchRow], comparison: Mapping[str, Any]
) -> dict[str, Rows]:
    columns = [
        _describe_winner(search, entry)
        for search, entry in zip(searches, comparison["searches"], strict=True)
    ]
    return {"": _build_rows(columns, str)}


def tabulate_results(comparison: Mapping[str, Any]) -> dict[str, Rows]:
    winners = [entry["winner"] or {} for entry in comparison["searches"]]
    groups = {
        "Differing hyperparameters": _format_differences(comparison["winner_params"]),
        "Test metrics": _build_rows([row.get("test", {}) for row in winners], format_number),
        "Validation metrics": _build_rows(
            [row.get("metrics", {}) for row in winners], format_number
        ),
    }
    return {title: rows for title, rows in groups.items() if rows}


def tabulate_differences(comparison: Mapping[str, Any]) -> dict[str, Rows]:
    """A group without rows has no differences."""
    return {
        _DIFFERENCE_TITLES.get(section, section): _format_differences(table, is_exact=True)
        for section, table in comparison["differences"].items()
    }


def _describe_winner(search: SearchRow, entry: Mapping[str, Any]) -> dict[str, str | None]:
    winner, baseline_number = entry["winner"] or {}, search.baseline_number
    baseline = (entry["baseline"] if baseline_number is not None else None) or {}
    label = "the baseline" if search.best == baseline_number else f"trial {search.best}"
    interval = winner.get("test_intervals", {}).get(search.metric)
    scores = {
        "validation score": winner.get("score"),
        "test score": winner.get("test", {}).get(search.metric),
        "95% interval": interval,
        "baseline's test score": baseline.get("test", {}).get(search.metric),
    }
    return {
        "state": search.state,
        "model": search.model,
        "objective": f"{search.metric} ({search.direction})",
        "winner": label if winner else "none",
        "verdict": search.verdict.replace("_", " "),
        **{name: None if value is None else _format_score(value) for name, value in scores.items()},
        "trials": f"{entry['trial_count']:,} of {search.budget:,}",
        "epochs": f"{entry['epochs']:,}",
        "compute of trials": format_compute(entry["seconds"]),
        "tags": ", ".join(search.tags or ()) or None,
        "note": search.note,
    }


def _format_score(value: float | list[float | None]) -> str:
    return format_interval(value) if isinstance(value, list) else format_number(value)


def _build_rows(columns: Sequence[Mapping[str, Any]], format_cell: Callable[[Any], str]) -> Rows:
    """Omit the rows that no column has a value for."""
    table = {name: [column.get(name) for column in columns] for name in collect_names(columns)}
    return {
        name: [MISSING if value is None else format_cell(value) for value in values]
        for name, values in table.items()
        if any(value is not None for value in values)
    }


def _format_differences(table: Mapping[str, Sequence[Any]], is_exact: bool = False) -> Rows:
    """With `is_exact`, floats are not rounded, which could hide the difference."""

    def format_cell(value: Any) -> str:
        if value is None:
            return MISSING
        return repr(value) if is_exact and isinstance(value, float) else format_param(value)

    return {name: list(map(format_cell, values)) for name, values in table.items()}
