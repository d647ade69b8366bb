"""`tidetune record`: copying a search to another database, and exporting an Optuna study."""

import optuna
import pytest
import sqlalchemy as sa

from tests.dashboards.cli_runner import run_cli
from tests.dashboards.factories import make_search
from tidetune.core.errors import InputError, StorageError
from tidetune.storage.record import transfer
from tidetune.storage.record.database import parse_url
from tidetune.storage.record.repository import RecordRepository
from tidetune.storage.record.transfer import copy_search


@pytest.fixture
def source(tmp_path):
    records = RecordRepository(tmp_path / "store")
    records.create(*make_search("harbour", cost_metric="latency_ms"))
    return records


@pytest.fixture(params=["postgresql", "sqlite"])
def target(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'shared.sqlite'}"
    return request.getfixturevalue("database")


def read_all_rows(record):
    return (
        record.get_search(),
        record.get_trials(ranked=True),
        record.get_epochs(),
        record.get_confirmations(),
    )


def test_copy_command_populates_tables_and_views(source, database, monkeypatch):
    monkeypatch.setenv("GRAFANA_URL", "http://127.0.0.1:3000")
    result = run_cli("record", "copy", "harbour", "--store", source.store.uri, "--to", database)
    assert "12 trials" in result.stdout
    assert "/d/tidetune-search?var-search=harbour" in result.stdout
    assert parse_url(database).password not in result.stdout + result.stderr
    copy = RecordRepository(db=database).open("harbour")
    assert read_all_rows(copy) == read_all_rows(source.open("harbour"))
    with copy.database.begin_transaction() as connection:
        assert connection.scalar(sa.text("SELECT finished FROM tidetune_report_progress")) == 12


def test_replacing_search_requires_overwrite(source, target):
    RecordRepository(db=target).create(*make_search("harbour", 20))
    with pytest.raises(InputError, match="--overwrite"):
        copy_search(source.open("harbour"), target)
    copy = copy_search(source.open("harbour"), target, overwrite=True)
    assert read_all_rows(copy) == read_all_rows(source.open("harbour"))


def test_failed_copy_rolls_back(source, target, monkeypatch):
    def raise_disk_full(*_):
        raise StorageError("No space left.")

    RecordRepository(db=target).create(*make_search("harbour", 20))
    before = read_all_rows(RecordRepository(db=target).open("harbour"))
    monkeypatch.setattr(transfer, "upsert_rows", raise_disk_full)
    with pytest.raises(StorageError):
        copy_search(source.open("harbour"), target, overwrite=True)
    assert read_all_rows(RecordRepository(db=target).open("harbour")) == before


def test_copy_rejects_running_source_or_target(source, target):
    RecordRepository(db=target).create(*make_search("harbour", running_count=2))
    with pytest.raises(InputError, match="has not ended"):
        copy_search(source.open("harbour"), target, overwrite=True)
    source.create(*make_search("busy", running_count=2))
    with pytest.raises(InputError, match="tidetune stop busy"):
        copy_search(source.open("busy"), target)


def test_copy_rejects_same_database(source, target):
    copy = copy_search(source.open("harbour"), target)
    with pytest.raises(InputError, match="already in"):
        copy_search(copy, target, overwrite=True)


def test_study_export_reports_authentication_error(source, database):
    invalid_url = parse_url(database).set(password="mistyped").render_as_string(False)
    arguments = "record", "optuna", "harbour", "--store", source.store.uri, "--to", invalid_url
    stderr = run_cli(*arguments, exit_code=2).stderr
    assert "refused" in stderr
    assert "mistyped" not in stderr


def test_exported_study_matches_record(source, tmp_path):
    source.create(*make_search("single"))
    url, record = f"sqlite:///{tmp_path / 'study.sqlite'}", source.open("single")
    result = run_cli("record", "optuna", "single", "--store", source.store.uri, "--to", url)
    assert f"optuna-dashboard {url}" in result.stdout
    study, trials = optuna.load_study(study_name="single", storage=url), record.get_trials()
    assert [trial.params for trial in study.trials] == [
        {name: trial.params[name] for name in record.get_search().searched} for trial in trials
    ]
    assert study.best_trial.number == record.get_trials(ranked=True)[0].number
    assert study.trials[0].intermediate_values == {e.epoch: e.score for e in record.get_epochs([0])}
