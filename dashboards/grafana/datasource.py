"""Grafana's PostgreSQL data source and its read-only role."""

import hashlib
import os
import secrets
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from tidetune.core.errors import InputError
from tidetune.dashboards.grafana.checksums import add_datasource_checksum, is_datasource_unedited
from tidetune.storage.record.database import Database, parse_url
from tidetune.storage.record.readonly_role import (
    READER_ROLE,
    can_read_views,
    create_reader_role,
    list_extra_privileges,
)

PLUGIN_ID = "grafana-postgresql-datasource"
PASSWORD_VARIABLE = "TIDETUNE_READER_PASSWORD"

WarningCallback = Callable[[str], None]


def build_datasource(
    uid: str, address: str, database: str, sslmode: str, user: str, password: str
) -> dict[str, Any]:
    """Build a data source definition, valid for both the HTTP API and provisioning files."""
    return {
        "name": uid,
        "uid": uid,
        "type": PLUGIN_ID,
        "access": "proxy",
        "url": address,
        "user": user,
        "jsonData": {
            "database": database,
            "sslmode": sslmode,
            "postgresVersion": 1500,
            "maxOpenConns": 10,
        },
        "secureJsonData": {"password": password},
    }


def resolve_postgresql_url(db: str | None) -> sa.URL:
    db = db or os.environ.get("TIDETUNE_DB")
    url = parse_url(db) if db else None
    if url is None or url.drivername != "postgresql":
        raise InputError(
            "Grafana requires a PostgreSQL record. Pass --db postgresql://user@host/database, or "
            "set TIDETUNE_DB. `tidetune record copy` copies a search from SQLite."
        )
    return url


def set_up_reader(db: str | None, warn: WarningCallback) -> str:
    """Create the read-only role with the password in PASSWORD_VARIABLE, and return its name."""
    database = Database.from_url(resolve_postgresql_url(db))
    password = os.environ.get(PASSWORD_VARIABLE)
    if not password:
        raise InputError(f"Set {PASSWORD_VARIABLE} to the password that Grafana will log in with.")
    create_reader_role(database, READER_ROLE, password)
    _warn_extra_privileges(database, READER_ROLE, warn)
    return READER_ROLE


def prepare_datasource(
    url: sa.URL,
    grafana_url: str,
    uid: str,
    address: str | None,
    warn: WarningCallback,
    existing: dict[str, Any] | None = None,
) -> dict[str, Any] | None:
    """Ensure that a read-only role can log in at `url`, and return a data source that uses it.

    If a user has edited `existing`, return None and keep the role's password, which it stores.
    """
    database = Database.from_url(url)
    database.migrate()
    with database.begin_transaction() as connection:
        driver = connection.connection.driver_connection
        assert driver is not None
        # `url` may omit these and rely on libpq's defaults or environment, which Grafana lacks.
        host, port, name = driver.info.host, driver.info.port, driver.info.dbname
        sslmode = driver.info.get_parameters().get("sslmode", "")
        if not sslmode.startswith("verify"):
            sslmode = "require" if driver.pgconn.ssl_in_use else "disable"

    role, password = READER_ROLE, os.environ.get(PASSWORD_VARIABLE)
    if not password:
        # Only this data source stores the random password, so it gets a dedicated role.
        digest = hashlib.sha256(f"{grafana_url} {uid} {name}".encode()).hexdigest()
        role, password = f"{READER_ROLE}_{digest[:8]}", secrets.token_urlsafe(32)
    address = address or (f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    datasource = build_datasource(uid, address, name, sslmode, role, password)
    if existing and not is_datasource_unedited(existing, datasource):
        return None
    if role != READER_ROLE or not can_read_views(url, role, password):
        create_reader_role(database, role, password)
    _warn_extra_privileges(database, role, warn)
    return add_datasource_checksum(datasource)


def _warn_extra_privileges(database: Database, role: str, warn: WarningCallback) -> None:
    if privileges := list_extra_privileges(database, role):
        warn(
            f"Warning: anyone who can view a dashboard can also {', '.join(privileges)}. "
            f"{role} inherits PUBLIC's privileges, which tidetune does not revoke because other "
            f"roles may need them. An administrator can revoke them from PUBLIC and from {role}."
        )
