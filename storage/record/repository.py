"""The record repository: one shared database, or one SQLite file per search in the store."""

import copy
import os
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import psutil
import sqlalchemy as sa

from tidetune.core.errors import ConflictError, InputError, StorageError
from tidetune.core.rows import HEARTBEAT_TIMEOUT_SECONDS, ChildRow, SearchRow
from tidetune.storage.record import tables
from tidetune.storage.record.database import Database, parse_url, redact_url
from tidetune.storage.record.reader import Record, apply_liveness, find_local_driver, get_driver_id
from tidetune.storage.record.summaries import SearchSummary, select_summaries
from tidetune.storage.record.writer import RecordWriter, to_json_value, upsert_rows
from tidetune.storage.stores import (
    LocalStore,
    Store,
    check_writable,
    get_search_directory,
    open_store,
)

if TYPE_CHECKING:
    from tidetune.storage.record.mirror import RecordMirror
    from tidetune.storage.s3 import S3Store

DEFAULT_STORE = "tidetune-runs"
DELETING_STATE = "deleting"
"""The state of a search from the start of its deletion until its record is gone."""
_S3_CONCURRENCY = 10  # the size of boto3's connection pool


class UnknownSearchError(InputError):
    pass


def check_not_deleting(search: SearchRow) -> None:
    if search.state == DELETING_STATE:
        raise InputError(
            f"The search {search.name} is partly deleted. "
            f"Finish that with `tidetune delete {search.name}`."
        )


def get_report_key(name: str) -> str:
    return f"{get_search_directory(name)}/report.html"


def get_record_key(name: str) -> str:
    return f"{get_search_directory(name)}/record.sqlite"


def delete_search_rows(connection: sa.Connection, name: str) -> None:
    # SQLite does not enforce ON DELETE CASCADE by default.
    for child in tables.CHILD_TABLES.values():
        connection.execute(child.delete().where(child.c.search == name))
    connection.execute(tables.searches.delete().where(tables.searches.c.name == name))


def _noop() -> None:
    pass


class RecordRepository:
    def __init__(self, store: str | Path | None = None, db: str | None = None) -> None:
        self.store = open_store(store or os.environ.get("TIDETUNE_STORE") or DEFAULT_STORE)
        db = db or os.environ.get("TIDETUNE_DB")
        self.url = parse_url(db) if db else None
        self.shared_database = Database.from_url(self.url) if self.url else None
        self._shared_reader = self.shared_database and self.shared_database.to_read_only()

    @property
    def redacted_url(self) -> str | None:
        return redact_url(self.url) if self.url else None

    def list_names(self) -> list[str]:
        if self._shared_reader is None:
            return self.store.list_directories("searches")
        if not self._has_shared_tables():
            return []
        with self._shared_reader.begin_transaction() as connection:
            return sorted(connection.scalars(sa.select(tables.searches.c.name)))

    def list_summaries(
        self, on_error: Callable[[str, Exception], None] | None = None
    ) -> list[SearchSummary]:
        """Return the summary of every search, oldest first.

        `on_error` receives the name and error of each unreadable record, which is then skipped.
        """

        def read_summaries(name: str) -> list[SearchSummary]:
            try:
                return self._read_stored_summaries(name)
            except UnknownSearchError:
                pass  # the store has only its checkpoints; its record is in a database
            except (InputError, StorageError) as error:
                if on_error is None:
                    raise
                on_error(name, error)
            return []

        if self._shared_reader:
            summaries = select_summaries(self._shared_reader) if self._has_shared_tables() else []
        else:
            with ThreadPoolExecutor(
                1 if isinstance(self.store, LocalStore) else _S3_CONCURRENCY
            ) as pool:
                batches = pool.map(read_summaries, self.list_names())
            summaries = [summary for batch in batches for summary in batch]
        return sorted(map(apply_liveness, summaries), key=lambda row: (row.created_at, row.name))

    def open(self, name: str) -> Record:
        """Open the record read-only, at whichever revision it has."""
        database, _ = self._open_database(name)
        if self._shared_reader:
            return Record(self._shared_reader, name)
        if isinstance(self.store, LocalStore):  # otherwise it is an in-memory copy
            database = database.to_read_only()
        database.get_revision()
        return Record(database, name, self.store.uri)

    def with_search_store(self, name: str) -> RecordRepository:
        """Return a copy whose `store` contains the checkpoints of search `name`.

        A shared database records that store. Otherwise it is the store that contains the record.
        """
        repository = copy.copy(self)
        if self.shared_database:
            repository.store = open_store(self.open(name).get_search().store)
        return repository

    def with_store_records(self, store: Store) -> RecordRepository:
        """Return a repository of the SQLite records in `store`, whatever TIDETUNE_DB is."""
        repository = copy.copy(self)
        repository.store = store
        repository.url = repository.shared_database = repository._shared_reader = None
        return repository

    def check_name_available(self, name: str) -> None:
        """Raise InputError early if `create` would fail for `name`."""
        try:
            exists = self.store.list_sizes(get_search_directory(name)) or (
                self.shared_database and name in self.list_names()
            )
        except StorageError as error:
            raise InputError(str(error)) from error
        if exists:
            raise self._build_name_conflict_error(name)
        check_writable(self.store)

    def create(self, search: SearchRow, rows: Sequence[ChildRow] = ()) -> None:
        if self.shared_database and not self.shared_database.is_postgresql:
            Path(self.shared_database.label).parent.mkdir(parents=True, exist_ok=True)
        database = self.shared_database or Database.create_in_memory(self._get_label(search.name))
        database.migrate()
        try:
            with database.begin_transaction() as connection:
                connection.execute(tables.searches.insert().values(to_json_value(vars(search))))
                upsert_rows(connection, search.name, rows)
            if self.shared_database is None and isinstance(self.store, LocalStore):
                self.store.put(get_record_key(search.name), database.serialize(), exclusive=True)
            elif self.shared_database is None:
                self._create_mirror(search.name, database, etag=None).upload()
        except sa.exc.IntegrityError, ConflictError:
            raise self._build_name_conflict_error(search.name) from None

    def delete_search(self, name: str) -> None:
        """Delete the record of search `name`, and none of its other files."""
        if self.shared_database is None:
            self.store.delete(get_record_key(name))
            return
        with self.shared_database.begin_transaction() as connection:
            delete_search_rows(connection, name)

    def wait_until_released(self, name: str, log: Callable[[str], None]) -> None:
        """Return when search `name` has no live driver. Raise InputError if its driver is alive."""
        search = initial = self.open(name).get_search()
        check_not_deleting(search)
        if search.has_active_driver and not find_local_driver(search):
            log(
                f"Waiting up to {HEARTBEAT_TIMEOUT_SECONDS} s "
                f"to see whether the driver of {name} is alive."
            )
        deadline = time.monotonic() + HEARTBEAT_TIMEOUT_SECONDS + 5
        while search.has_active_driver:
            alive = find_local_driver(search) or search.heartbeat_at != initial.heartbeat_at
            if alive or time.monotonic() > deadline:
                raise self._build_running_error(search)
            time.sleep(1)
            search = self.open(name).get_search()

    def acquire_writer(self, name: str, **changes: Any) -> RecordWriter:
        """Acquire exclusive write access to search `name`, and set its columns to `changes`."""
        database, mirror = self.open_for_update(name)
        search, publish = Record(database, name).get_search(), mirror.publish if mirror else _noop
        if search.has_active_driver:
            raise self._build_running_error(search)
        if changes.get("state") != DELETING_STATE:
            check_not_deleting(search)
        database.migrate()
        driver, table = get_driver_id(psutil.Process()), tables.searches
        # Compare-and-swap on `heartbeat_at`: only one of two concurrent callers succeeds.
        unchanged = (table.c.name == name) & (table.c.heartbeat_at == search.heartbeat_at)
        lease_columns = {"driver": driver, "heartbeat_at": time.time(), "ablating": False}
        values = to_json_value(lease_columns | changes)
        with database.begin_transaction() as connection:
            if not connection.execute(table.update().where(unchanged).values(values)).rowcount:
                raise self._build_running_error(search)
        try:
            publish()
        except ConflictError:
            raise self._build_running_error(search) from None
        return RecordWriter(database, name, driver, publish)

    def open_for_update(self, name: str) -> tuple[Database, RecordMirror | None]:
        """Return the writable database of search `name` and, if it is a copy, its uploader."""
        database, etag = self._open_database(name)
        if etag is None:
            return database, None
        database.get_revision()
        return database, self._create_mirror(name, database, etag)

    def _open_database(self, name: str) -> tuple[Database, str | None]:
        """Return the database of search `name` and, if it was downloaded, its ETag."""
        if self.shared_database:
            if name not in self.list_names():
                raise self._build_unknown_error(name)
            return self.shared_database, None
        key = get_record_key(name)
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise self._build_unknown_error(name)
        if isinstance(self.store, LocalStore):
            if not (path := self.store.root / key).is_file():
                raise self._build_unknown_error(name)
            return Database.from_url(sa.URL.create("sqlite", database=str(path))), None
        from tidetune.storage.record.mirror import download_record  # boto3 is slow to import

        try:
            return download_record(cast("S3Store", self.store), key)
        except FileNotFoundError:
            raise self._build_unknown_error(name) from None

    def _create_mirror(self, name: str, database: Database, etag: str | None) -> RecordMirror:
        from tidetune.storage.record.mirror import RecordMirror

        return RecordMirror(cast("S3Store", self.store), get_record_key(name), database, etag)

    def _read_stored_summaries(self, name: str) -> list[SearchSummary]:
        if not isinstance(self.store, LocalStore):
            from tidetune.storage.record.mirror import fetch_summary

            if summary := fetch_summary(cast("S3Store", self.store), get_record_key(name)):
                return [summary]
        return select_summaries(self.open(name).database)

    def _has_shared_tables(self) -> bool:
        assert self._shared_reader is not None
        if not self._shared_reader.is_postgresql and not Path(self._shared_reader.label).exists():
            return False
        return self._shared_reader.get_revision() is not None

    def _get_label(self, name: str) -> str:
        return f"{self.store.uri}/{get_record_key(name)}"

    def _build_unknown_error(self, name: str) -> UnknownSearchError:
        close_matches = [
            other for other in get_close_matches(name, self.list_names()) if other != name
        ]
        hint = f"Did you mean {close_matches[0]}?" if close_matches else "Check --store and --db."
        location = self.redacted_url or self.store.uri
        return UnknownSearchError(f"There is no search named {name!r} in {location}. {hint}")

    def _build_name_conflict_error(self, name: str) -> InputError:
        return InputError(
            f"The name {name} is already used. Choose another with --name, "
            f"or continue that search with `tidetune resume {name}`."
        )

    def _build_running_error(self, search: SearchRow) -> InputError:
        activity = "being ablated" if search.ablating else "already running"
        return InputError(
            f"The search {search.name} is {activity} (driver {search.driver}). "
            f"Wait for it, or end it with `tidetune stop {search.name}`."
        )
