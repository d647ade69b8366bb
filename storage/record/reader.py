"""Read access to one search in the record."""

import socket
import time
from collections.abc import Collection
from dataclasses import fields
from typing import Any

import psutil
import sqlalchemy as sa

from tidetune.core.rows import (
    HEARTBEAT_TIMEOUT_SECONDS,
    AblationRow,
    AblationRunRow,
    ChildRow,
    ConfirmationRow,
    EpochRow,
    SearchRow,
    TrialRow,
)
from tidetune.storage.record import tables
from tidetune.storage.record.database import Database
from tidetune.storage.record.summaries import SearchSummary, select_summaries


def get_driver_id(process: psutil.Process) -> str:
    """Return `host:pid:start time`. The start time guards against PID reuse."""
    start_time = round(process.create_time() - psutil.boot_time(), 1)
    return f"{socket.gethostname()}:{process.pid}:{start_time}"


def find_local_driver(search: SearchRow | SearchSummary) -> psutil.Process | None:
    """Return the driver process of `search` if it is running on this host."""
    if not search.driver:
        return None
    try:
        process = psutil.Process(int(search.driver.split(":")[-2]))
        alive = get_driver_id(process) == search.driver and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return None
    return process if alive else None


def _is_driver_dead(search: SearchRow | SearchSummary) -> bool:
    if search.driver and search.driver.startswith(f"{socket.gethostname()}:"):
        return find_local_driver(search) is None
    return time.time() - search.heartbeat_at > HEARTBEAT_TIMEOUT_SECONDS


def apply_liveness[Search: SearchRow | SearchSummary](search: Search) -> Search:
    """Mark `search`, and a summary's running trials, as interrupted if their driver is dead."""
    if search.has_active_driver and _is_driver_dead(search):
        search.state = "interrupted" if search.state == "running" else search.state
        search.ablating = False
    if isinstance(search, SearchSummary) and search.state != "running":
        counts = search.trials
        if running_count := counts.pop("running", 0):
            counts["interrupted"] = counts.get("interrupted", 0) + running_count
    return search


class Record:
    def __init__(self, database: Database, name: str, store: str | None = None) -> None:
        """`store` is the current URI of the store that contains the record, which may be moved."""
        self.database, self.name, self._store_uri = database, name, store

    def get_search(self) -> SearchRow:
        """Return the search row. A running search whose driver is dead reads as interrupted."""
        (search,) = self._select_rows(
            SearchRow, tables.searches, tables.searches.c.name == self.name
        )
        return apply_liveness(search)

    def get_summary(self) -> SearchSummary:
        (summary,) = select_summaries(self.database, self.name)
        return apply_liveness(summary)

    def get_trials(self, ranked: bool = False, number: int | None = None) -> list[TrialRow]:
        """Return all trials, or only trial `number`. With `ranked`, in leaderboard order."""
        table, search = tables.trials, self.get_search()
        order = tables.RANKING if ranked else (table.c.number,)
        condition = table.c.search == self.name
        if number is not None:
            condition &= table.c.number == number
        trials = self._select_rows(TrialRow, table, condition, order)
        param_names = [*search.origin.get("defaults", ()), *search.searched]
        for trial in trials:
            # PostgreSQL's JSONB does not preserve the order of keys.
            ordered = dict.fromkeys(name for name in param_names if name in trial.params)
            trial.params = ordered | trial.params
            if trial.checkpoint and self._store_uri:
                trial.checkpoint = self._store_uri + "".join(
                    trial.checkpoint.rpartition("/searches/")[1:]
                )
            if trial.state == "running" and search.state != "running":
                trial.state = "interrupted"
        return trials

    def count_trials_by_state(self) -> dict[str, int]:
        """Return the number of trials in each state."""
        table = tables.trials
        query = sa.select(table.c.state, sa.func.count()).where(table.c.search == self.name)
        with self.database.begin_transaction() as connection:
            return {row[0]: row[1] for row in connection.execute(query.group_by(table.c.state))}

    def get_trial(self, number: int) -> TrialRow | None:
        return next(iter(self.get_trials(number=number)), None) if abs(number) < 2**31 else None

    def get_epochs(
        self, trials: Collection[int] | None = None, epoch_numbers: Collection[int] | None = None
    ) -> list[EpochRow]:
        """Return the epoch rows, optionally filtered by `trials` and `epoch_numbers`."""
        table = tables.epochs
        condition = table.c.search == self.name
        if trials is not None:
            condition &= table.c.trial.in_(trials)
        if epoch_numbers is not None:
            condition &= table.c.epoch.in_(epoch_numbers)
        return self._select_rows(EpochRow, table, condition, (table.c.trial, table.c.epoch))

    def get_confirmations(self) -> list[ConfirmationRow]:
        return self._select_children(ConfirmationRow)

    def get_ablations(self) -> list[AblationRow]:
        return self._select_children(AblationRow)

    def get_ablation_runs(self) -> list[AblationRunRow]:
        return self._select_children(AblationRunRow)

    def _select_children[Row: ChildRow](self, row_type: type[Row]) -> list[Row]:
        table = tables.CHILD_TABLES[row_type]
        return self._select_rows(
            row_type, table, table.c.search == self.name, tuple(table.primary_key)
        )

    def _select_rows[Row: SearchRow | ChildRow](
        self, row_type: type[Row], table: sa.Table, condition: Any, order: tuple[Any, ...] = ()
    ) -> list[Row]:
        """Fields that the record's revision lacks take their defaults."""
        stored_names = self.database.get_column_names(table)
        columns = [table.c[field.name] for field in fields(row_type) if field.name in stored_names]
        if not columns:
            return []
        query = sa.select(*columns).where(condition).order_by(*order)
        with self.database.begin_transaction() as connection:
            return [row_type(**row._asdict()) for row in connection.execute(query)]
