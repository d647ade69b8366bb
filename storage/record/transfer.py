"""Copy one search to another database, for example from local SQLite to PostgreSQL."""

import sqlalchemy as sa

from tidetune.core.errors import InputError
from tidetune.core.rows import ChildRow
from tidetune.storage.record import tables
from tidetune.storage.record.database import Database, parse_url
from tidetune.storage.record.reader import Record
from tidetune.storage.record.repository import check_not_deleting, delete_search_rows
from tidetune.storage.record.writer import to_json_value, upsert_rows

_ACTIVE_STATES = ("pending", "running")


def copy_search(record: Record, url: str, overwrite: bool = False) -> Record:
    """Copy `record` to `url` in one transaction. The source and its checkpoints are unchanged."""
    search, target = record.get_search(), Database.from_url(parse_url(url))
    check_not_deleting(search)
    if search.state in _ACTIVE_STATES:
        raise InputError(
            f"The search {search.name} is {search.state}, so a copy would be incomplete. "
            f"Wait for it, or end it with `tidetune stop {search.name}`."
        )
    if search.ablating:
        raise InputError(
            f"The search {search.name} is being ablated, so a copy would be incomplete. "
            "Wait for that to end."
        )
    if target.label == record.database.label:
        raise InputError(f"The search is already in {target.label}. Give another URL to --to.")
    rows: list[ChildRow] = [*record.get_trials(), *record.get_epochs(), *record.get_confirmations()]
    rows += [*record.get_ablations(), *record.get_ablation_runs()]
    target.migrate()
    copy, table = Record(target, search.name), tables.searches
    with target.begin_transaction() as connection:
        matches_name = table.c.name == search.name
        if (
            connection.scalar(sa.select(table.c.name).where(matches_name).with_for_update())
            is not None
        ):
            _check_replaceable(copy, overwrite)
            delete_search_rows(connection, search.name)
        connection.execute(table.insert().values(to_json_value(vars(search))))
        upsert_rows(connection, search.name, rows)
        # Without fresh statistics, the query planner underestimates the new search's row count.
        for child in (tables.trials, tables.epochs):
            connection.execute(sa.text(f"ANALYZE {child.name}"))
    return copy


def check_database_url(url: str) -> sa.URL:
    """Test the connection to `url` and return it with the driver name, for use by Optuna."""
    database = Database.from_url(parse_url(url))
    with database.begin_transaction():
        return database.engine.url


def _check_replaceable(existing: Record, overwrite: bool) -> None:
    conflict = f"{existing.database.label} already has a search named {existing.name}"
    search = existing.get_search()
    if search.state in _ACTIVE_STATES or search.ablating:
        raise InputError(f"{conflict}, which has not ended. Wait for it, or stop it.")
    if not overwrite:
        raise InputError(f"{conflict}. Add --overwrite to replace it.")
