"""The summary of each search in a database, read in two queries however many there are."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from tidetune.storage.record import tables
from tidetune.storage.record.database import Database

_JSON_COLUMNS = ("job", "tags")
_COLUMNS = (
    *("name", "model", "state", "budget", "metric", "direction", "best", "verdict", "error"),
    *("created_at", "heartbeat_at", "finished_at", "driver", "ablating", "note", *_JSON_COLUMNS),
)


@dataclass
class SearchSummary:
    """Fields have the meanings of `SearchRow`'s."""

    name: str
    model: str
    state: str
    budget: int
    metric: str
    direction: str
    best: int | None
    score: float | None
    """The score of trial `best`."""
    verdict: str
    error: str | None
    job: dict[str, str] | None
    created_at: float
    heartbeat_at: float
    finished_at: float | None
    driver: str | None
    trials: dict[str, int]
    """The number of trials in each state."""
    ablating: bool = False
    tags: list[str] = field(default_factory=list)
    note: str | None = None

    @property
    def has_active_driver(self) -> bool:
        return self.state == "running" or self.ablating


def select_summaries(database: Database, name: str | None = None) -> list[SearchSummary]:
    """Return the stored summaries of all searches, or of search `name`, without liveness checks."""
    stored_names = database.get_column_names(tables.searches)
    # Textual SQL: each SQLite file has its own engine, which would compile an expression again.
    columns = ", ".join(
        f"CAST({column} AS TEXT) AS {column}" if column in _JSON_COLUMNS else column
        for column in _COLUMNS
        if column in stored_names
    )
    search_filter, trial_filter = (
        ("WHERE name = :name", "WHERE search = :name") if name else ("", "")
    )
    search_query = (
        f"SELECT {columns}, (SELECT score FROM tidetune_trials WHERE search = name AND "
        f"number = best) AS score FROM tidetune_searches {search_filter}"
    )
    count_query = (
        f"SELECT search, state, count(*) FROM tidetune_trials {trial_filter} GROUP BY 1, 2"
    )
    counts: dict[str, dict[str, int]] = defaultdict(dict)
    with database.begin_transaction() as connection:
        rows = connection.execute(sa.text(search_query), {"name": name}).all()
        for search, state, count in connection.execute(sa.text(count_query), {"name": name}):
            counts[search][state] = count
    return [_build_summary(row._asdict(), counts[row.name]) for row in rows]


def _build_summary(values: dict[str, Any], trial_counts: dict[str, int]) -> SearchSummary:
    job, tags = (json.loads(values.get(column) or "null") for column in _JSON_COLUMNS)
    decoded = {"job": job, "tags": tags or [], "ablating": bool(values.get("ablating"))}
    return SearchSummary(**values | decoded, trials=trial_counts)
