"""The reporting views and the read-only role."""

import time
from urllib.parse import quote

import psycopg
import pytest
import sqlalchemy as sa
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.dashboards.factories import DEFAULT_PARAMS, make_search
from tests.dashboards.grafana.searches import make_grafana_searches
from tests.dashboards.grafana.viewer import READER_PASSWORD, connect_as_reader
from tidetune.core.rows import HEARTBEAT_TIMEOUT_SECONDS, TrialRow
from tidetune.storage.record import tables
from tidetune.storage.record.readonly_role import (
    READER_ROLE,
    can_read_views,
    create_reader_role,
    list_extra_privileges,
)
from tidetune.storage.record.repository import RecordRepository
from tidetune.storage.record.views import VIEWS, get_search_key


@pytest.fixture(scope="module")
def records(postgres, tmp_path_factory):
    records = RecordRepository(tmp_path_factory.mktemp("store"), postgres.create_database())
    for name in ("finished", "two-objectives"):
        records.create(*make_grafana_searches()[name])
    execute_sql(records, "CREATE TABLE payroll AS SELECT 1 AS pay")
    create_reader_role(records.shared_database, READER_ROLE, READER_PASSWORD)
    return records


@pytest.fixture(scope="module")
def reader(records):
    with connect_as_reader(records.url.render_as_string(False)) as connection:
        yield connection


def execute_sql(records, statement):
    with records.shared_database.begin_transaction() as connection:
        connection.execute(sa.text(statement))


def test_role_can_read_all_views(reader):
    assert len(VIEWS) == 14
    for view in VIEWS:
        assert reader.execute(f"SELECT * FROM {view}").fetchall()


@pytest.mark.parametrize(
    "statement",
    [
        *(f"SELECT * FROM {table}" for table in tables.metadata.tables),
        f"SELECT * FROM {tables.VERSION_TABLE}",
        "SELECT * FROM payroll",
        "SELECT * FROM pg_authid",
        "UPDATE tidetune_trials SET score = 1",
        "UPDATE tidetune_report_searches SET best = 1",
        "UPDATE tidetune_report_annotations SET note = ''",
        "DELETE FROM tidetune_report_epochs",
        "INSERT INTO tidetune_report_epochs (search, trial, epoch) VALUES ('finished', 0, 99)",
        "TRUNCATE tidetune_epochs",
        "DROP VIEW tidetune_report_epochs",
        "CREATE TABLE notes (line text)",
        "CREATE SCHEMA notes",
        "CREATE ROLE another",
    ],
)
def test_role_is_denied_other_statements(reader, statement):
    reader.execute("SET default_transaction_read_only = off")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        reader.execute(statement)


def test_role_is_read_only_by_default(records):
    with (
        connect_as_reader(records.url.render_as_string(False)) as connection,
        pytest.raises(psycopg.errors.ReadOnlySqlTransaction),
    ):
        connection.execute("CREATE TEMPORARY TABLE notes (line text)")


def test_other_roles_keep_their_privileges(postgres, tmp_path):
    records = RecordRepository(tmp_path, postgres.create_database())
    execute_sql(records, "GRANT CREATE ON SCHEMA public TO PUBLIC")
    execute_sql(records, "CREATE ROLE analyst")
    expected = ["create temporary tables", "create large objects", "create tables in public"]
    create_reader_role(records.shared_database, READER_ROLE, READER_PASSWORD)
    assert list_extra_privileges(records.shared_database, "analyst") == expected


def test_inherited_privileges_are_detected(records):
    defaults = ["create temporary tables", "create large objects"]
    assert list_extra_privileges(records.shared_database, READER_ROLE) == defaults
    execute_sql(records, "GRANT SELECT ON payroll TO PUBLIC")
    privileges = list_extra_privileges(records.shared_database, READER_ROLE)
    execute_sql(records, "REVOKE SELECT ON payroll FROM PUBLIC")
    assert privileges == [*defaults, "use public.payroll"]


def test_recreating_role_updates_password(records):
    create_reader_role(records.shared_database, "second_reader", "first")
    create_reader_role(records.shared_database, "second_reader", "second")
    assert can_read_views(records.url, "second_reader", "second")
    assert not can_read_views(records.url, "second_reader", "first")


def test_views_reflect_writes_and_heartbeat_timeout(records, reader):
    def query_states():
        query = """SELECT searches.state AS search, trials.state AS trial
            FROM tidetune_report_searches searches JOIN tidetune_report_trials trials USING (search)
            WHERE search = 'live'"""
        return [tuple(row.values()) for row in reader.execute(query)]

    records.create(*make_search("live", 0))
    writer = records.acquire_writer("live", state="running")
    assert query_states() == []
    writer.write(TrialRow(0, DEFAULT_PARAMS, 0))
    assert query_states() == [("running", "running")]
    writer.write(heartbeat_at=time.time() - HEARTBEAT_TIMEOUT_SECONDS - 1)
    assert query_states() == [("interrupted", "interrupted")]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"log": [8, 64]}, True),
        ({"int": [8, 64], "log": True}, True),
        ({"int": [8, 64], "log": False}, False),
        ([{"log": [8, 16], "when": "bias"}, {"int": [32, 64]}], True),
        ([{"int": [8, 16], "when": "bias"}, 64], False),
        ([8, 64, None], False),
    ],
)
def test_logarithmic_follows_the_space(records, reader, entry, expected):
    search, _ = make_search("scale", 0)
    search.spec, search.searched = {"space": {"width": entry}}, ["width"]
    records.delete_search("scale")
    records.create(search, [TrialRow(width, {"width": width}, 0) for width in (8, 64)])
    query = "SELECT logarithmic FROM tidetune_report_settings WHERE search = 'scale'"
    assert reader.execute(query).fetchall() == [{"logarithmic": expected}]


_SCORES_WITH_TIES = st.sampled_from([None, -1.0, 0.5, 0.75])


@settings(max_examples=25)
@given(st.lists(st.tuples(_SCORES_WITH_TIES, _SCORES_WITH_TIES), max_size=8))
def test_view_rank_matches_leaderboard_order(records, reader, rank_keys):
    trials = [
        TrialRow(number, DEFAULT_PARAMS, 0, "completed", merit=merit, metrics={"loss": loss})
        for number, (merit, loss) in enumerate(rank_keys)
    ]
    records.delete_search("ranked")
    records.create(make_search("ranked", 0)[0], trials)
    query = "SELECT number FROM tidetune_report_trials WHERE search = 'ranked' ORDER BY rank"
    assert [row["number"] for row in reader.execute(query)] == [
        trial.number for trial in records.open("ranked").get_trials(ranked=True)
    ]


@given(
    st.text("aZ0._-~é $'\n", max_size=4) | st.text(st.characters(codec="utf-8", min_codepoint=1))
)
def test_search_key_matches_sql_and_is_url_safe(reader, name):
    assert reader.execute("SELECT tidetune_key(%s) AS key", [name]).fetchone()[
        "key"
    ] == get_search_key(name)
    assert quote(get_search_key(name), safe="") == get_search_key(name)
