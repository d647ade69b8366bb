"""A trial's role in its search and the reason that it was pruned, for tables and exports."""

import json
from collections.abc import Mapping
from typing import Any

from tidetune.core.rows import SearchRow, TrialRow
from tidetune.core.utils.formatting import format_value


def get_roles(search: SearchRow, trial: TrialRow) -> list[str]:
    roles = {
        "best": trial.number == search.best,
        "baseline": trial.number == search.baseline_number,
        "front": trial.pareto,
    }
    return [role for role, applies in roles.items() if applies]


def describe_pruning(pruning: Mapping[str, Any] | None) -> str | None:
    """Return `TrialRow.pruning` as a phrase."""
    if not pruning:
        return None
    score, cutoff = pruning["score"], pruning["cutoff"]
    texts = format_value(score), format_value(cutoff)
    if texts[0] == texts[1] and score != cutoff:  # rounding would hide the difference
        texts = repr(score), repr(cutoff)
    outcome = "was stopped" if cutoff is None else f"missed the cut-off {texts[1]}"
    return (
        f"{texts[0]} at epoch {pruning['epoch']} {outcome} among {pruning['trial_count']} trials: "
        f"{pruning['reason']}"
    )


def to_scalar(value: Any) -> Any:
    """Encode a list or a mapping as JSON, for a table cell. Return other values unchanged."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
