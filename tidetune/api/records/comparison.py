"""Compare trials of one search or of several."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tidetune.analysis import comparison
from tidetune.api.records.selection import select_trial
from tidetune.core.errors import InputError
from tidetune.storage.record.reader import Record
from tidetune.storage.record.repository import RecordRepository

if TYPE_CHECKING:
    from tidetune.api.results import Results

MAX_TRIAL_COUNT = 100
"""Every pair is compared, so the output grows quadratically."""


def compare_trials(
    *references: str | Results, store: str | Path | None = None, db: str | None = None
) -> dict[str, Any]:
    """Return what differs between trials, and whether their scores are comparable.

    Each reference is "NAME:NUMBER", "NAME:baseline", or for a search's winner "NAME:best", "NAME"
    or its `Results`, which may come from another store.
    """
    open_record, selections = cache(RecordRepository(store, db).open), []
    for reference in references:
        if isinstance(reference, str):
            name, separator, selector = reference.partition(":")
            selections.append((open_record(name), selector if separator else "best"))
        else:
            selections.append((reference.record, "best"))
    return compare_selections(selections)


def compare_selections(selections: Sequence[tuple[Record, int | str]]) -> dict[str, Any]:
    """Compare the trial that each selector (a number, "best" or "baseline") names in its record."""
    if not 0 < len(selections) <= MAX_TRIAL_COUNT:
        raise InputError(f"Give 1 to {MAX_TRIAL_COUNT} trials to compare, not {len(selections):,}.")
    searches = {record: record.get_search() for record in dict(selections)}
    trials = [(record, select_trial(record, selector)) for record, selector in selections]
    histories = {
        record: comparison.compute_best_so_far(record.get_trials())
        for record in searches
        if len(searches) > 1
    }
    return comparison.compare_trials([(searches[record], row) for record, row in trials]) | {
        "curves": [_read_curve(record, row.number) for record, row in trials],
        "best_so_far": [histories[record] for record, _ in trials] if histories else None,
    }


def _read_curve(record: Record, number: int) -> dict[str, list[Any]]:
    epochs = record.get_epochs([number])
    return {"epoch": [row.epoch for row in epochs], "score": [row.score for row in epochs]}
