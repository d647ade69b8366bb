import time
from dataclasses import replace

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tidetune.core.errors import ConflictError, InputError
from tidetune.core.rows import HEARTBEAT_TIMEOUT_SECONDS, SearchRow, TrialRow
from tidetune.storage.record import tables
from tidetune.storage.record.repository import RecordRepository

SEARCH = SearchRow("a", "m", {}, {"defaults": {"x": 0}}, "s", "f1", "max", {"f1": "max"}, ["x"], 3)


def test_trials_round_trip_in_rank_order(open_repository):
    assert open_repository().list_summaries() == []
    open_repository().create(SEARCH)
    writer = open_repository().acquire_writer("a", state="running")
    scores = [(None, 0.1), (0.5, 0.9), (0.5, 0.2), (0.7, float("nan"))]
    writer.write(
        *(
            TrialRow(number, {"x": "it's \0"}, 1, merit=merit, metrics={"loss": loss})
            for number, (merit, loss) in enumerate(scores)
        )
    )
    writer.publish()
    ranked = open_repository().open("a").get_trials(ranked=True)
    assert [trial.number for trial in ranked] == [3, 2, 1, 0]
    assert (ranked[0].metrics, ranked[0].params) == ({"loss": None}, {"x": "it's \ufffd"})


@pytest.mark.parametrize(("direction", "order"), [("max", [0, 2, 1, 3]), ("min", [0, 1, 2, 3])])
def test_ineligible_trials_rank_last_by_score(open_repository, direction, order):
    rows = [TrialRow(n, {}, 1, score=score) for n, score in enumerate([0.5, 0.1, 0.9, None])]
    rows[0].merit = -0.5
    open_repository().create(replace(SEARCH, direction=direction), rows)
    assert [trial.number for trial in open_repository().open("a").get_trials(ranked=True)] == order


def test_names_are_unique_and_close_matches_are_suggested(open_repository):
    open_repository().create(replace(SEARCH, name="harbour"))
    with pytest.raises(InputError, match="already used"):
        open_repository().check_name_available("harbour")
    with pytest.raises(InputError, match="already used"):
        open_repository().create(replace(SEARCH, name="harbour", budget=9))
    with pytest.raises(InputError, match="Did you mean harbour"):
        open_repository().open("harbor")


def test_live_driver_has_exclusive_access(open_repository):
    open_repository().create(SEARCH)
    open_repository().acquire_writer("a", state="running")
    with pytest.raises(InputError, match="already running"):
        open_repository().wait_until_released("a", print)
    with pytest.raises(InputError, match="already running"):
        open_repository().acquire_writer("a", state="running")


def test_timed_out_driver_is_replaced_and_fenced(open_repository):
    open_repository().create(SEARCH)
    stale_writer = open_repository().acquire_writer("a", state="running")
    stale_writer.write(
        TrialRow(0, {}, 1),
        driver="far:1:1",
        heartbeat_at=time.time() - HEARTBEAT_TIMEOUT_SECONDS - 1,
    )
    stale_writer._driver = "far:1:1"
    stale_writer.publish()
    assert open_repository().open("a").get_search().state == "interrupted"
    assert open_repository().open("a").get_trials()[0].state == "interrupted"
    open_repository().acquire_writer("a", state="running")
    with pytest.raises(ConflictError):
        stale_writer.write(state="succeeded")
        stale_writer.publish()
    assert open_repository().open("a").get_search().state == "running"


def test_migrations_match_table_metadata(open_repository):
    open_repository().create(SEARCH)
    with open_repository().open("a").database.begin_transaction() as connection:
        context = MigrationContext.configure(
            connection, opts={"version_table": tables.VERSION_TABLE}
        )
        changes = compare_metadata(context, tables.metadata)
    assert [change for change in changes if change[0] != "remove_index"] == []


def test_newer_revision_requires_upgrade(tmp_path):
    RecordRepository(tmp_path).create(SEARCH)
    with RecordRepository(tmp_path).acquire_writer("a").database.begin_transaction() as connection:
        connection.execute(sa.text(f"UPDATE {tables.VERSION_TABLE} SET version_num = '9999'"))
    with pytest.raises(InputError, match="Upgrade tidetune"):
        RecordRepository(tmp_path).open("a")


def test_authentication_error_omits_password(tmp_path, database, postgres):
    with pytest.raises(InputError, match="authentication failed") as exc_info:
        RecordRepository(
            tmp_path, database.replace(postgres.password, "hunter2")
        ).check_name_available("a")
    assert "hunter2" not in str(exc_info.value)
