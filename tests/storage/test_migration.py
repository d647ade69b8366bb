"""A record in a released format migrates without data loss and accepts the new row types."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command, config

from tests.dashboards.factories import make_search
from tests.dashboards.grafana.viewer import DashboardViewer, connect_as_reader, make_query_runner
from tests.runners import ROOT, invoke_cli
from tidetune.core.errors import StorageError
from tidetune.core.rows import AblationRow, AblationRunRow
from tidetune.dashboards.grafana.definitions import build_dashboards
from tidetune.storage.record import tables
from tidetune.storage.record.database import Database
from tidetune.storage.record.readonly_role import can_read_views, create_reader_role
from tidetune.storage.record.repository import RecordRepository
from tidetune.storage.record.transfer import copy_search
from tidetune.storage.record.views import ANALYSIS_VIEWS, BASE_VIEWS
from tidetune.storage.record.writer import to_json_value

ABLATION_ROWS = [
    AblationRow(3, 6, {"tables": []}, {"mid": {"parameters": 7}}, "cpu"),
    AblationRunRow(3, 6, "mid", 0, "completed", {"overall": {"f1": 0.5}}, {"bins": [1]}, 2, 1.5),
]


def read_all_rows(record):
    return record.get_search(), record.get_trials(), record.get_epochs(), record.get_confirmations()


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def create_legacy_record(database, revision, search, rows):
    alembic_config = config.Config()
    alembic_config.set_main_option("script_location", str(ROOT / "storage/record/migrations"))
    with database.begin_transaction() as connection:
        alembic_config.attributes["connection"] = connection
        command.upgrade(alembic_config, revision)
    for row_type, table in {type(search): tables.searches, **tables.CHILD_TABLES}.items():
        names = database.get_column_names(table)
        values = [{"search": search.name} | vars(r) for r in (search, *rows) if type(r) is row_type]
        if values:
            with database.begin_transaction() as connection:
                stored = [{name: entry[name] for name in names} for entry in values]
                connection.execute(table.insert(), to_json_value(stored))


@pytest.fixture(
    params=[
        *(("directory", revision) for revision in ("0001", "0002", "0003", "0004")),
        *(("postgresql", revision) for revision in ("0001", "0003")),
        ("sqlite", "0002"),
        ("bucket", "0002"),
    ],
    ids="-".join,
)
def legacy_record(request, tmp_path):
    """A repository at an earlier revision, that revision, and the expected rows."""
    (backend, revision), (search, rows) = request.param, make_search("harbour")
    for row in rows:
        if hasattr(row, "checkpoint"):
            row.checkpoint = None  # its URI depends on the backend
    store = request.getfixturevalue("bucket") if backend == "bucket" else tmp_path
    url = request.getfixturevalue("database") if backend == "postgresql" else None
    records = RecordRepository(
        store, f"sqlite:///{tmp_path}/a b.db" if backend == "sqlite" else url
    )
    database = records.shared_database or Database.create_in_memory("legacy")
    create_legacy_record(database, revision, search, rows)
    if records.shared_database is None:
        records.store.put("searches/harbour/record.sqlite", database.serialize())
    current = RecordRepository(tmp_path, f"sqlite:///{tmp_path}/current.db")
    current.create(search, rows)
    yield records, revision, read_all_rows(current.open("harbour"))
    database.engine.dispose()


def test_only_a_writer_migrates(legacy_record, tmp_path):
    records, revision, expected = legacy_record
    files, record = read_files(tmp_path), records.open("harbour")
    assert (read_all_rows(record), record.get_ablations()) == (expected, [])
    location = ["--store", records.store.uri]
    location += ["--db", records.url.render_as_string(hide_password=False)] if records.url else []
    for arguments in (["list"], ["trials", "harbour"], ["best", "harbour"], ["status", "harbour"]):
        assert invoke_cli(*arguments, *location, "--json").json
    assert records.open("harbour").database.get_revision() == revision
    assert read_files(tmp_path) == files

    writer = records.acquire_writer("harbour")
    writer.write(*ABLATION_ROWS)
    writer.publish()
    record, target = records.open("harbour"), f"sqlite:///{tmp_path}/copy.db"
    assert record.database.get_revision() == tables.REVISION
    assert read_all_rows(record)[1:] == expected[1:]
    copy = copy_search(record, target)
    assert [*copy.get_ablations(), *copy.get_ablation_runs()] == ABLATION_ROWS
    unablated = RecordRepository(db=f"sqlite:///{tmp_path}/current.db").open("harbour")
    assert copy_search(unablated, target, overwrite=True).get_ablation_runs() == []


@pytest.fixture(params=["sqlite", "postgresql"])
def shared_records(request, tmp_path):
    is_sqlite = request.param == "sqlite"
    url = f"sqlite:///{tmp_path}/old.db" if is_sqlite else request.getfixturevalue("database")
    records = RecordRepository(tmp_path, url)
    create_legacy_record(records.shared_database, "0002", *make_search("harbour"))
    yield records
    records.shared_database.engine.dispose()


def test_reader_rejects_writes(shared_records):
    database = shared_records.open("harbour").database
    with (
        pytest.raises(StorageError, match=r"read-?only"),
        database.begin_transaction() as connection,
    ):
        connection.execute(tables.epochs.delete())


def test_interrupted_migration_rolls_back(shared_records):
    engine, expected = (
        shared_records.shared_database.engine,
        read_all_rows(shared_records.open("harbour")),
    )

    def interrupt_migration(connection, cursor, statement, *_):
        if "CREATE TABLE tidetune_ablation_runs" in statement:
            raise OSError

    sa.event.listen(engine, "before_cursor_execute", interrupt_migration)
    with pytest.raises(OSError):
        shared_records.acquire_writer("harbour")
    sa.event.remove(engine, "before_cursor_execute", interrupt_migration)
    assert read_all_rows(shared_records.open("harbour")) == expected
    assert read_all_rows(shared_records.acquire_writer("harbour"))[1:] == expected[1:]


def restore_released_views(connection):
    """Revision 0002 creates the current definitions, which the release did not have."""
    connection.exec_driver_sql(f"DROP VIEW {', '.join(BASE_VIEWS)}")
    connection.exec_driver_sql("DROP FUNCTION tidetune_filter_type")
    connection.exec_driver_sql(Path(__file__).with_name("released_views.sql").read_text())


@pytest.mark.parametrize("revision", ["0001", "0002", "0003", "0004"])
def test_upgrade_creates_views_and_extends_grants(revision, database, tmp_path):
    records, role = RecordRepository(tmp_path, database), f'Reader "{revision}" 100% :a'
    search, rows = make_search("harbour")
    create_legacy_record(records.shared_database, revision, search, rows)
    if revision != "0001":
        with records.shared_database.begin_transaction() as connection:
            restore_released_views(connection)
            quoted_role = connection.dialect.identifier_preparer.quote(role)
            connection.exec_driver_sql(f"""
                CREATE ROLE {quoted_role} LOGIN PASSWORD 'secret';
                GRANT SELECT ON {", ".join(BASE_VIEWS)} TO {quoted_role};
                CREATE ROLE partial_{revision};
                GRANT SELECT ON tidetune_report_searches TO partial_{revision};
                CREATE VIEW custom AS SELECT * FROM tidetune_report_trials
            """)
        assert not can_read_views(records.url, role, "secret")
    records.shared_database.migrate()
    if revision == "0001":  # it had no views, and so no reader
        create_reader_role(records.shared_database, role, "secret")

    assert can_read_views(records.url, role, "secret")
    with connect_as_reader(database, role, "secret") as connection:
        query = make_query_runner(connection)
        for dashboard in build_dashboards():
            viewer = DashboardViewer(query, dashboard)
            results = [viewer.query_panel(*entry) for entry in viewer.iter_panels()]
            assert any(map(any, results))
        (importances,) = DashboardViewer(query, "Search").query_by_title("Importances")
        assert [row["Importance"] for row in importances] == list(search.importances.values())
        assert query("SELECT tags FROM tidetune_report_annotations") == [{"tags": []}]
        grantees = query(f"""
            SELECT rolname FROM pg_roles WHERE rolname ~ '^partial_'
                AND has_table_privilege(oid, '{ANALYSIS_VIEWS[0]}', 'SELECT')
        """)
        assert grantees == []
    records.shared_database.engine.dispose()


def test_hot_journal_is_read_in_a_read_only_directory(tmp_path):
    records = RecordRepository(tmp_path)
    records.create(*make_search("harbour"))
    expected, path = (
        read_all_rows(records.open("harbour")),
        tmp_path / "searches/harbour/record.sqlite",
    )
    program = (
        "import os, sqlite3, sys; c = sqlite3.connect(sys.argv[1]);"
        "c.execute('PRAGMA cache_size=1');"
        "c.execute('UPDATE tidetune_trials SET error = hex(zeroblob(50000))'); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", program, path], check=True)
    with (
        closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as connection,
        pytest.raises(sqlite3.OperationalError),
    ):
        connection.execute("PRAGMA schema_version")
    files = read_files(tmp_path)
    path.chmod(0o444)
    path.parent.chmod(0o555)
    assert read_all_rows(records.open("harbour")) == expected
    assert read_files(tmp_path) == files
    path.parent.chmod(0o755)
