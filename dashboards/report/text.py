"""Formats numbers and search metadata for the report."""

import io
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from tidetune.core.rows import ConfirmationRow, SearchRow, TrialRow
from tidetune.core.utils.formatting import format_param

MISSING = "\N{EN DASH}"
MAX_SCREENED_ROWS = 50


def format_number(value: float | None) -> str:
    """Format `value`, with four decimals in the usual score range so that digits align."""
    if value is None:
        return MISSING
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.2e}" if 0 < abs(value) < 1e-4 else f"{value:.4f}"


def format_signed(value: float | None) -> str:
    return ("+" if value is not None and value > 0 else "") + format_number(value)


def format_interval(interval: Sequence[float | None] | None) -> str:
    return " to ".join(map(format_number, interval)) if interval else MISSING


def format_compute(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    return f"{seconds / 3600:,.1f} h" if seconds >= 3600 else f"{seconds / 60:.1f} min"


def format_yaml(params: Mapping[str, Any]) -> str:
    """Return `params` as YAML that has the same values and types in YAML 1.1 and 1.2."""

    def quote_strings(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: quote_strings(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(quote_strings, value))
        return DoubleQuotedScalarString(value) if isinstance(value, str) else value

    yaml, stream = YAML(), io.StringIO()
    # Version 1.1 writes 1e-05 as 1.0e-05, which PyYAML would otherwise read as a string.
    yaml.version, yaml.width = (1, 1), sys.maxsize
    yaml.dump(quote_strings(params), stream)
    return stream.getvalue().partition("---")[2].lstrip()


def format_metadata(
    search: SearchRow, trials: Sequence[TrialRow], confirmations: Sequence[ConfirmationRow]
) -> list[str]:
    states = Counter(trial.state for trial in trials)
    counts = ", ".join(f"{count:,} {state}" for state, count in states.most_common())
    seconds = sum(trial.seconds for trial in trials) + sum(run.seconds for run in confirmations)
    return [
        search.model,
        ", ".join(f"{metric} ({direction})" for metric, direction in search.objectives.items()),
        f"{len(trials):,} of {search.budget:,} trials" + (f": {counts}" if counts else ""),
        f"{format_compute(seconds)} of compute",
        datetime.fromtimestamp(search.created_at, UTC).strftime("%Y-%m-%d %H:%M UTC"),
    ]


def format_screening_table(search: SearchRow) -> tuple[list[str], list[list[str]]]:
    """Return the table headings and rows for the top MAX_SCREENED_ROWS screened candidates."""
    rows = [
        [
            entry["error"] or ("nominated" if entry["nominated"] else "not nominated"),
            format_number((entry["screened_metrics"] or {}).get(search.metric)),
            *(format_param(entry["params"].get(name)) for name in search.searched),
            str(entry["cohort"]),
        ]
        for entry in search.screened[:MAX_SCREENED_ROWS]
    ]
    return ["", f"screened {search.metric}", *search.searched, "cohort"], rows


FILTERS: dict[str, Callable[..., str]] = {
    "number": format_number,
    "signed": format_signed,
    "param": format_param,
    "interval": format_interval,
    "yaml": format_yaml,
}
"""The Jinja filters of the reports' templates."""
