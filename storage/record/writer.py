"""Write access to a search's record, restricted to its driver. A replaced driver is fenced."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from tidetune.core.errors import ConflictError
from tidetune.core.rows import ChildRow
from tidetune.core.utils.retry import call_with_retry
from tidetune.core.utils.text import escape_surrogates
from tidetune.storage.record import tables
from tidetune.storage.record.database import Database
from tidetune.storage.record.reader import Record

HEARTBEAT_INTERVAL_SECONDS = 5


def to_json_value(value: Any) -> Any:
    """Convert NumPy values, and the floats and text that JSON or a database would reject."""
    if isinstance(value, dict):
        return {to_json_value(str(key)): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if hasattr(value, "tolist"):
        return to_json_value(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    return escape_surrogates(value.replace("\0", "\ufffd")) if isinstance(value, str) else value


@cache  # building the statement takes longer than executing it
def _build_upsert(table: sa.Table, dialect: str) -> sa.Insert:
    statement = (postgresql.insert if dialect == "postgresql" else sqlite.insert)(table)
    updates = {column.name: statement.excluded[column.name] for column in table.c}
    return statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=updates)


def upsert_rows(connection: sa.Connection, name: str, rows: Sequence[ChildRow]) -> None:
    for row_type, table in tables.CHILD_TABLES.items():
        values = [
            {"search": name, **to_json_value(vars(row))} for row in rows if type(row) is row_type
        ]
        if values:
            connection.execute(_build_upsert(table, connection.dialect.name), values)


class RecordWriter(Record):
    """Thread-safe. Every write retries during a database outage."""

    def __init__(
        self, database: Database, name: str, driver: str | None, publish: Callable[[], None]
    ) -> None:
        super().__init__(database, name)
        self._driver, self._publish = driver, publish
        self._publish_lock = threading.Lock()

    def write(self, *rows: ChildRow, **search: Any) -> None:
        """Upsert `rows` and set the `search` columns, in one transaction."""

        def write_rows() -> None:
            table = tables.searches
            holds_lease = (table.c.name == self.name) & (table.c.driver == self._driver)
            values = to_json_value({"heartbeat_at": time.time(), **search})
            with self.database.begin_transaction() as connection:
                if not connection.execute(
                    table.update().where(holds_lease).values(values)
                ).rowcount:
                    raise ConflictError(
                        f"Another driver has taken over the search {self.name}, so this one ends."
                    )
                upsert_rows(connection, self.name, rows)

        call_with_retry(write_rows)

    def publish(self) -> None:
        """Make all previous writes durable and visible to other hosts."""
        with self._publish_lock:
            self._publish()

    def send_heartbeats(self, stop_event: threading.Event) -> None:
        """Write and publish a heartbeat periodically until `stop_event` is set."""
        while not stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
            self.write()
            self.publish()
