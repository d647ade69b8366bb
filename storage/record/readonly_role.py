"""Grafana's read-only PostgreSQL role. Any dashboard viewer can run arbitrary SQL as it."""

import sqlalchemy as sa
from psycopg import sql

from tidetune.core.errors import InputError
from tidetune.storage.record.database import Database
from tidetune.storage.record.views import VIEWS

READER_ROLE = "tidetune_reader"

_SCHEMA_QUERY = """
    SELECT current_database(), nspname
    FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE pg_class.oid = 'tidetune_searches'::regclass
"""

# PostgreSQL cannot deny a privilege to one role, and other roles may depend on PUBLIC's. Read-only
# transactions block their use by default; a session can override that, so they are reported.
_GRANTS = """
    ALTER ROLE {role} LOGIN PASSWORD {verifier};
    GRANT CONNECT ON DATABASE {database} TO {role};
    GRANT USAGE ON SCHEMA {schema} TO {role};
    GRANT SELECT ON {views} TO {role};
    ALTER ROLE {role} IN DATABASE {database} SET search_path = {schema};
    ALTER ROLE {role} IN DATABASE {database} SET statement_timeout = '30s';
    ALTER ROLE {role} IN DATABASE {database} SET default_transaction_read_only = on;
    -- Compiling a panel's query takes longer than running it.
    ALTER ROLE {role} IN DATABASE {database} SET jit = off;
"""

_EXTRA_PRIVILEGES_QUERY = """
    SELECT 'create temporary tables' WHERE has_database_privilege(:role, current_database(), 'TEMP')
    UNION ALL
    SELECT 'create large objects' WHERE has_function_privilege(:role, 'lo_create(oid)', 'EXECUTE')
    UNION ALL
    SELECT 'create tables in ' || nspname FROM pg_namespace
    WHERE nspname NOT LIKE 'pg\\_%' AND has_schema_privilege(:role, oid, 'CREATE')
    UNION ALL
    SELECT 'use ' || nspname || '.' || relname
    FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE nspname NOT IN ('pg_catalog', 'information_schema')
        AND relkind IN ('r', 'v', 'm', 'p', 'f')
        AND has_table_privilege(:role, pg_class.oid, 'INSERT, UPDATE, DELETE, TRUNCATE'
            || CASE WHEN relname = ANY(:views) THEN '' ELSE ', SELECT' END)
"""


def create_reader_role(database: Database, role: str, password: str) -> None:
    """Create the tables and `role` if missing, and set the role's `password` and privileges."""
    database.migrate()
    try:
        with database.begin_transaction() as connection:
            name, schema = connection.execute(sa.text(_SCHEMA_QUERY)).one()
            role_query = sa.text("SELECT 1 FROM pg_roles WHERE rolname = :role")
            create_sql = (
                "" if connection.scalar(role_query, {"role": role}) else "CREATE ROLE {role};"
            )
            driver = connection.connection.driver_connection
            assert driver is not None
            # Hash on the client, so that `password` is in neither the server log nor an error.
            verifier = driver.pgconn.encrypt_password(
                password.encode(), role.encode(), b"scram-sha-256"
            )
            statements = sql.SQL(create_sql + _GRANTS).format(
                role=sql.Identifier(role),
                verifier=sql.Literal(verifier.decode()),
                database=sql.Identifier(name),
                schema=sql.Identifier(schema),
                views=sql.SQL(", ").join(map(sql.Identifier, VIEWS)),
            )
            connection.exec_driver_sql(statements.as_string(driver).replace("%", "%%"))
    except InputError as error:
        raise InputError(
            f"The user of {database.label} may not set up the role {role}. Have an administrator "
            "run `tidetune dashboards reader` with TIDETUNE_READER_PASSWORD set, then use the "
            "same password here."
        ) from error


def can_read_views(url: sa.URL, role: str, password: str) -> bool:
    database = Database.from_url(
        url.difference_update_query(["password"]).set(None, role, password)
    )
    select_clause = (
        "SELECT bool_and(coalesce(has_table_privilege(to_regclass(name), 'SELECT'), false))"
    )
    query = sa.text(f"{select_clause} FROM unnest(CAST(:views AS text[])) AS name")
    try:
        with database.begin_transaction() as connection:
            return bool(connection.scalar(query, {"views": list(VIEWS)}))
    except InputError:
        return False
    finally:
        database.engine.dispose()


def list_extra_privileges(database: Database, role: str) -> list[str]:
    """Return the privileges of `role` beyond reading the views, including those from PUBLIC."""
    with database.begin_transaction() as connection:
        return list(
            connection.scalars(sa.text(_EXTRA_PRIVILEGES_QUERY), {"role": role, "views": [*VIEWS]})
        )
