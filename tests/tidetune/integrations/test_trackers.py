"""Exports to MLflow and TensorBoard, read back with their own clients."""

import json
import os
import sys

import pytest

import tidetune
from tests.dashboards.factories import INJECTION_TEXT
from tests.recorded_searches import make_annotated_search
from tests.runners import SimulatedCrash, invoke_cli
from tidetune.core.rows import TrialRow
from tidetune.storage.record.repository import RecordRepository


@pytest.fixture
def results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    RecordRepository().create(*make_annotated_search("a"))
    return tidetune.results("a")


def read_mlflow_runs(client):
    runs = client.search_runs([client.get_experiment_by_name("a").experiment_id])
    by_name = {run.info.run_name: run for run in runs}
    assert len(by_name) == len(runs)
    return by_name


def test_mlflow_export_matches_the_record_and_is_idempotent(results, tmp_path):
    from mlflow import MlflowClient

    uri, best = f"sqlite:///{tmp_path}/mlflow.db", results.best()

    def interrupt(*_, **__):
        raise SimulatedCrash

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SimulatedCrash):
        patch.setattr(MlflowClient, "set_tag", interrupt)
        results.to_mlflow(uri)
    assert invoke_cli("record", "mlflow", "a", "--to", uri, "--json").json["written_count"] == 8
    runs = read_mlflow_runs(client := MlflowClient(uri))
    parent, winner = runs["a"], runs[f"a:{best['number']}"]
    assert runs.keys() == {"a", *(f"a:{number}" for number in range(8))}
    assert winner.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert winner.data.metrics["best/f1"] == best["score"]
    assert winner.data.metrics["test/f1"] == best["test"]["f1"]
    assert float(winner.data.params["lr"]) == best["params"]["lr"]
    assert [runs[f"a:{n}"].data.params["hidden"] for n in (0, 2)] == ["[128, 64]", "null"]
    assert INJECTION_TEXT in runs["a:0"].data.params.values()
    assert [runs[f"a:{n}"].info.status for n in (0, 5, 7)] == ["FINISHED", "FAILED", "KILLED"]
    assert json.loads(parent.data.tags["tidetune.tags"]) == [INJECTION_TEXT]
    assert parent.data.tags["mlflow.note.content"] == f"    ![x](y)\n\n    {INJECTION_TEXT}"

    results.set_note("second")
    assert results.to_mlflow(uri)["written_count"] == 0
    updated = read_mlflow_runs(client)
    assert [run.info.run_id for run in updated.values()] == [r.info.run_id for r in runs.values()]
    assert updated["a"].data.tags["tidetune.note"] == "second"
    history = client.get_metric_history(winner.info.run_id, "epoch/f1")
    assert sorted((metric.step, metric.value) for metric in history) == [
        (row["epoch"], row["f1"]) for row in results.curve(best["number"])
    ]

    retried = TrialRow(5, {"lr": 1.0}, 0, "completed", 0.99, {"f1": 0.99}, 1, 1, merit=0.99)
    results.records.acquire_writer("a").write(retried, TrialRow(8, {}, 0))
    assert results.to_mlflow(uri)["written_count"] == 2
    updated = read_mlflow_runs(client)
    assert (len(updated), updated["a:5"].data.metrics) == (10, {"best/f1": 0.99})
    assert updated["a:0"].data.tags["mlflow.parentRunId"] == updated["a"].info.run_id


def test_invalid_mlflow_uri_is_rejected_without_its_password(results):
    assert "directory" in invoke_cli("record", "mlflow", "a", "--to", "sqlite:///.").expect_error()
    assert "MLFLOW_TRACKING_URI" in invoke_cli("record", "mlflow", "a").expect_error()
    error = invoke_cli("record", "mlflow", "a", "--to", "other://me:hunter2@x/y").expect_error()
    assert "Cannot export to MLflow" in error
    assert "hunter2" not in error


def test_mlflow_is_imported_with_telemetry_disabled(results, monkeypatch):
    def record_environment(*_):
        raise SimulatedCrash(os.environ["MLFLOW_DISABLE_TELEMETRY"])

    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    monkeypatch.setattr("tidetune.integrations.mlflow_runs.import_optional", record_environment)
    with pytest.raises(SimulatedCrash, match="true"):
        results.to_mlflow("sqlite:///mlflow.db")
    assert "MLFLOW_DISABLE_TELEMETRY" not in os.environ


def test_tensorboard_export_matches_the_record_and_is_idempotent(results, tmp_path):
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.context import RequestContext
    from tensorboard.plugins.base_plugin import TBContext
    from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

    user_file, best = tmp_path / "logs/a/trial-0/notes.txt", results.best()
    assert results.to_tensorboard("logs")["trial_count"] == 8
    user_file.write_text("mine")
    (tmp_path / "logs/a/trial-1").copy(tmp_path / "logs/a/trial-99")
    assert "tensorboard --logdir" in invoke_cli("record", "tensorboard", "a", "--to", "logs").out
    assert user_file.read_text() == "mine"

    multiplexer = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory("logs").Reload()
    assert multiplexer.Runs().keys() == {"a/search", *(f"a/trial-{n}" for n in range(8))}
    events = multiplexer.Tensors(f"a/trial-{best['number']}", "epoch/f1")
    assert [(event.step, event.tensor_proto.float_val[0]) for event in events] == [
        (row["epoch"], pytest.approx(row["f1"])) for row in results.curve(best["number"])
    ]
    (note,) = multiplexer.Tensors("a/search", "note")
    assert note.tensor_proto.string_val[0].decode() == f"    ![x](y)\n\n    {INJECTION_TEXT}"

    provider = data_provider.MultiplexerDataProvider(multiplexer, "logs")
    context = backend_context.Context(TBContext(data_provider=provider))
    request = api_pb2.ListSessionGroupsRequest(
        slice_size=100, allowed_statuses=api_pb2.Status.values()
    )
    response = list_session_groups.Handler(RequestContext(), context, "", request).run()
    groups = {group.name: group for group in response.session_groups}
    winner = groups[f"a/trial-{best['number']}"]
    scores = {value.name.tag: value.value for value in winner.metric_values}
    assert (len(groups), winner.hparams["lr"].number_value) == (8, best["params"]["lr"])
    assert scores["best/f1"] == pytest.approx(best["score"])


@pytest.mark.parametrize("extra", ["mlflow", "tensorboard"])
def test_missing_extra_gives_the_install_command(results, monkeypatch, extra):
    monkeypatch.setitem(sys.modules, extra, None)
    error = invoke_cli("record", extra, "a", "--to", "sqlite:///x").expect_error()
    assert f'pip install ".[{extra}]"' in error
