"""Reads trials without `details`, whose curves are most of the bytes of a large search."""

import copy
from collections.abc import Container

import sqlalchemy as sa

from tidetune.core.rows import TrialRow
from tidetune.storage.record.database import Database
from tidetune.storage.record.reader import Record


class _DatabaseWithoutDetails(Database):
    def get_column_names(self, table: sa.Table) -> set[str]:
        return super().get_column_names(table) - {"details"}


def read_trial_overview(
    record: Record, detailed_numbers: Container[int | None] = ()
) -> list[TrialRow]:
    """Return the trials in rank order. `details` is empty except in `detailed_numbers`."""
    overview = copy.copy(record)
    overview.database = _DatabaseWithoutDetails(record.database.engine, record.database.label)
    return [
        (trial.number in detailed_numbers and record.get_trial(trial.number)) or trial
        for trial in overview.get_trials(ranked=True)
    ]
