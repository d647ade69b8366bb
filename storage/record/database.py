"""Connections to the record's database, with error translation and schema migration."""

import shutil
import sqlite3
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy import exc

from tidetune.core.errors import InputError, StorageError, UnavailableError
from tidetune.storage.record.tables import REVISION, VERSION_TABLE

_MIGRATION_LOCK = 0x7469_6465
_URL_HINT = "Write it as postgresql://user@host/database or sqlite:///path."
_REJECTION_MESSAGES = (
    "authentication failed",
    "no password supplied",
    "does not exist",
    "no pg_hba.conf",
)


def parse_url(text: str) -> sa.URL:
    try:
        url = sa.make_url(text)
    except exc.ArgumentError, ValueError:
        # Omit `text` from the message, because it may contain a password.
        raise InputError(f"The database URL cannot be read. {_URL_HINT}") from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql")
    if url.get_backend_name() != "sqlite" or not url.database:
        raise InputError(f"The record needs PostgreSQL or an SQLite file. {_URL_HINT}")
    return url.set(database=str(Path(url.database).absolute()))


def redact_url(url: sa.URL) -> str:
    query = {key: value for key, value in url.query.items() if "password" not in key}
    redacted = sa.URL.create(
        url.drivername, url.username, None, url.host, url.port, url.database, query
    )
    return redacted.render_as_string()


def _connect_read_only(path: Path) -> sqlite3.Connection:
    """Connect to the SQLite file `path` without writing to it or to its directory."""
    while True:
        connection = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", timeout=30, uri=True)
        try:
            connection.execute("PRAGMA schema_version")
            return connection
        except sqlite3.Error as error:
            connection.close()
            if error.sqlite_errorcode != sqlite3.SQLITE_READONLY_ROLLBACK:
                raise
        with suppress(FileNotFoundError):  # a writer has rolled the journal back
            if recovered := _recover_copy(path.resolve()):
                return recovered


def _recover_copy(path: Path) -> sqlite3.Connection | None:
    """Roll back a killed writer's hot journal in a copy. Return None if the journal changed."""
    journal_path = Path(f"{path}-journal")
    with tempfile.TemporaryDirectory() as directory:
        copy_path, journal = Path(directory, "record"), journal_path.read_bytes()
        shutil.copyfile(path, copy_path)
        if journal_path.read_bytes() != journal:
            return None
        Path(f"{copy_path}-journal").write_bytes(journal)
        recovered = sqlite3.connect(":memory:")
        with closing(sqlite3.connect(copy_path)) as connection:
            connection.backup(recovered)
    recovered.execute("PRAGMA query_only = ON")
    return recovered


class Database:
    def __init__(self, engine: sa.Engine, label: str) -> None:
        self.engine, self.label = engine, label
        self._lock = threading.RLock()
        self._is_current = False

    @classmethod
    def from_url(cls, url: sa.URL) -> Database:
        if url.drivername == "sqlite":
            return cls(sa.create_engine(url, connect_args={"timeout": 30}), str(url.database))
        # TCP timeouts detect a server that goes down without closing its connections.
        options = {"connect_timeout": 5, "tcp_user_timeout": 30_000, "keepalives_idle": 10}
        engine = sa.create_engine(url.set(drivername="postgresql+psycopg"), connect_args=options)
        return cls(engine, redact_url(url))

    @classmethod
    def create_in_memory(cls, label: str, content: bytes = b"") -> Database:
        """Return an in-memory SQLite database, deserialized from `content` if that is not empty."""
        connection = sqlite3.connect(":memory:", check_same_thread=False)
        if content:
            connection.deserialize(content)
        engine = sa.create_engine("sqlite://", creator=lambda: connection, poolclass=sa.StaticPool)
        return cls(engine, label)

    def to_read_only(self) -> Database:
        """Return a view of this database file or server that rejects writes."""
        if self.is_postgresql:
            return Database(self.engine.execution_options(postgresql_readonly=True), self.label)
        path = Path(self.label)
        engine = sa.create_engine(
            "sqlite://", creator=lambda: _connect_read_only(path), poolclass=sa.NullPool
        )
        return Database(engine, self.label)

    @property
    def is_postgresql(self) -> bool:
        return self.engine.dialect.name == "postgresql"

    def serialize(self) -> bytes:
        """Return an SQLite database as the bytes of a database file."""
        with self.begin_transaction() as connection:
            sqlite = connection.connection.driver_connection
            assert sqlite is not None
            return sqlite.serialize()

    @contextmanager
    def begin_transaction(self) -> Iterator[sa.Connection]:
        try:
            with self._lock, self.engine.begin() as connection:
                yield connection
        except exc.IntegrityError:
            raise
        except exc.DBAPIError as error:
            raise self._translate_error(error) from None

    def get_revision(self) -> str | None:
        """Return the Alembic revision, or None without record tables. Reject a newer revision."""
        with self.begin_transaction() as connection:
            if not sa.inspect(connection).has_table(VERSION_TABLE):
                return None
            revision = connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}"))
        if revision and revision > REVISION:
            raise InputError(
                f"The record at {self.label} has format version {revision}, and this tidetune "
                f"reads up to {REVISION}. Upgrade tidetune."
            )
        self._is_current = revision == REVISION
        return revision

    def get_column_names(self, table: sa.Table) -> set[str]:
        """Return the stored columns of `table`. An earlier revision may lack some or all."""
        if self._is_current or self.get_revision() in (REVISION, None):
            return set(table.c.keys())
        with self.begin_transaction() as connection:
            inspector = sa.inspect(connection)
            columns = inspector.get_columns(table.name) if inspector.has_table(table.name) else []
        return {column["name"] for column in columns}

    def migrate(self) -> None:
        """Create the tables, or upgrade them to `REVISION`."""
        if self.get_revision() == REVISION:
            return
        from alembic import command, config  # slow to import and rarely needed

        alembic_config = config.Config()
        directory = str(Path(__file__).parent / "migrations")
        alembic_config.set_main_option("script_location", directory.replace("%", "%%"))
        with self.begin_transaction() as connection:
            if self.is_postgresql:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            else:  # sqlite3 would otherwise autocommit each DDL statement
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            alembic_config.attributes["connection"] = connection
            command.upgrade(alembic_config, "head")

    def _translate_error(self, error: exc.DBAPIError) -> Exception:
        reason = str(error.orig).strip().splitlines()[0].rstrip(".")
        if self.is_postgresql:
            state = getattr(error.orig, "sqlstate", None) or ""
            if state == "42501" or (
                not state and any(fragment in reason for fragment in _REJECTION_MESSAGES)
            ):
                return InputError(
                    f"The database {self.label} refused: {reason}. "
                    "Check its name, the user's privileges and the password (URL or PGPASSWORD)."
                )
            if isinstance(error, exc.OperationalError) and state != "53100":
                return UnavailableError(
                    f"Cannot reach the database {self.label}: {reason}. Check that it is running."
                )
        elif "locked" in reason:
            return UnavailableError(f"The record at {self.label} is locked by another process.")
        return StorageError(f"The record at {self.label} failed: {reason}.")
