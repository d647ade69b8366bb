"""Discards recorded results, so that the driver runs them again."""

from collections.abc import Sequence

from tidetune.core.rows import TrialRow
from tidetune.storage.record.tables import confirmations, epochs
from tidetune.storage.record.writer import RecordWriter, upsert_rows


def reset_runs(record: RecordWriter, trials: Sequence[TrialRow]) -> None:
    """Return `trials` to epoch 0, and delete the failed confirmation runs, in one transaction."""
    rows = [TrialRow(row.number, row.params, row.seed, state="interrupted") for row in trials]
    has_trial = epochs.c.trial.in_([row.number for row in rows])
    has_failed = confirmations.c.score.is_(None)
    with record.database.begin_transaction() as connection:
        for table, condition in ((epochs, has_trial), (confirmations, has_failed)):
            connection.execute(table.delete().where(table.c.search == record.name, condition))
        upsert_rows(connection, record.name, rows)
