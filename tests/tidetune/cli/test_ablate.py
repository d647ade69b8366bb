"""`ablate`, from a finished search to its tables. Only the last test starts Ray."""

import json
import shutil
import statistics
from contextlib import contextmanager
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
import sqlalchemy as sa
from sklearn.metrics import average_precision_score

from tests.runners import (
    SimulatedCrash,
    build_blob_config,
    create_worker,
    invoke_cli,
    resume_in_process,
    run_cli,
    run_controller,
    search_in_process,
    start_cli,
    wait_for_cli,
)
from tests.servers import wait_until
from tidetune.api import ablation as ablation_api
from tidetune.api.results import results
from tidetune.cluster.scheduling.controller import Controller
from tidetune.core import messages
from tidetune.core.errors import InputError, SearchFailedError
from tidetune.maritime.maft.generate import generate_dataset
from tidetune.storage.record import tables
from tidetune.storage.record.repository import RecordRepository
from tidetune.storage.stores import open_store
from tidetune.training.run_context import RunContext


def make_maft_search(dataset, name="m", **space):
    small = {"width": 8, "heads": 2, "layers": 1}
    fixed = {"encoders": "frozen", "pretrained": False, "sensors": "sar+ais"}
    return {
        "name": name,
        "model": "maft",
        "data": dataset.uri,
        "space": small | fixed | {"lr": {"log": [1e-3, 1e-2]}} | space,
        "baseline": small,
        "budget": {"trials": 2, "epochs": 2},
        "confirm": False,
    }


@pytest.fixture(scope="module")
def maft_dataset(tmp_path_factory):
    return generate_dataset(tmp_path_factory.mktemp("scenes"), groups=12, image_size=32)


@pytest.fixture(scope="module")
def template_store(maft_dataset, tmp_path_factory):
    store = tmp_path_factory.mktemp("searched")
    search_in_process(make_maft_search(maft_dataset), maft_dataset, store)
    return store


@pytest.fixture
def store(template_store, tmp_path):
    return shutil.copytree(template_store, tmp_path / "store")


@pytest.fixture(scope="module")
def workers():
    return {}


@pytest.fixture
def cluster(monkeypatch, workers):
    """A fake Ray cluster. `intercept` can replace each result; `ended` lists finished attempts."""
    cluster = SimpleNamespace(
        ended=[], intercept=lambda attempt, message: message, profile_costs=False
    )

    def record_result(attempt, message):
        message = cluster.intercept(attempt, message)
        if not isinstance(message, messages.EpochResult):
            cluster.ended.append(attempt)
        return message

    @contextmanager
    def prepare_fake_cluster(config, dataset, observer, initial_params):
        def run_ablation(ablation, lease, store):
            context = RunContext(config, dataset, store).to_ablation_context(ablation.epochs)
            worker = workers.setdefault(context.config.epochs, create_worker(context))

            def execute_run(run):
                if (
                    isinstance(run, messages.CostSpec) and not cluster.profile_costs
                ):  # slow for ResNets
                    return iter([messages.CostResult({name: {} for name in run.params}, "nothing")])
                return worker.execute_run(run)

            controller = Controller(ablation.iter_phases(lease.record, observer), observer)
            run_controller(
                controller, SimpleNamespace(execute_run=execute_run), intercept=record_result
            )

        yield SimpleNamespace(run_ablation=run_ablation)

    def pop_trained_runs():
        ended_runs = [attempt.run for attempt in cluster.ended]
        cluster.ended.clear()
        return sorted(
            (run.name, run.repeat) for run in ended_runs if isinstance(run, messages.VariantSpec)
        )

    cluster.pop_trained_runs = pop_trained_runs
    monkeypatch.setattr(ablation_api, "prepare_cluster", prepare_fake_cluster)
    return cluster


def get_table_rows(result, title):
    (table,) = (table for table in result["tables"] if table["title"].startswith(title))
    return {row["label"]: row for row in table["rows"]}


def snapshot_search(store):
    record = RecordRepository(store).open("m")
    columns = vars(record.get_search()) | {"driver": None, "heartbeat_at": None}
    weights = {path: path.read_bytes() for path in store.glob("searches/m/checkpoints/*/*")}
    assert weights
    return columns, record.get_trials(), record.get_epochs(), weights


def test_ablation_runs_each_variant_once_and_preserves_search(store, cluster):
    snapshot, cluster.profile_costs = snapshot_search(store), True
    result = ablation_api.ablate("m", seeds=1, store=store)
    assert snapshot_search(store) == snapshot
    (profiling_attempt,) = (attempt for attempt in cluster.ended if attempt.exclusive)
    assert profiling_attempt is cluster.ended[-1]
    variants = ["ais", "decision", "early", "mid", "no-dropout", "sar", "winner"]
    assert cluster.pop_trained_runs() == [(name, 0) for name in variants]
    assert not result["failures"]

    fusion = get_table_rows(result, "Fusion")
    early, winner = fusion["Early fusion, CNN trained at lr 0.0005"], fusion["MAFT (attention)"]
    assert (early["changes"]["encoders"], winner["changes"]) == ("finetune", {})
    for row in (early, winner):  # costs include the best trial's frozen ResNet
        costs = row["costs"]
        assert costs["parameters"] > 11e6
        assert 4 < costs["memory_mb"] * 1e6 / costs["parameters"] < 8
    masked = get_table_rows(result, "Sensors switched off: the winner's")
    assert masked["sar+ais"]["metrics"] == winner["metrics"] != masked["ais"]["metrics"]
    anomalies, classes = result["confusions"]
    assert (len(anomalies["classes"]), len(classes["classes"])) == (4, 16)
    counts = classes["counts"]
    accuracy = sum(row[i] for i, row in enumerate(counts)) / sum(map(sum, counts))
    assert accuracy == pytest.approx(winner["metrics"]["accuracy"]["mean"])
    assert "Early fusion, CNN trained" in (store / "searches/m/report.html").read_text()


def test_sensor_subset_score_is_independent_of_cached_view(store, cluster, maft_dataset, workers):
    result = ablation_api.ablate("m", seeds=1, only="sar", store=store)
    (sar_run,) = (a.run for a in cluster.ended if getattr(a.run, "name", "") == "sar")
    assert sar_run.view_params["sensors"] == "sar+ais"
    *_, message = workers[2].execute_run(
        messages.VariantSpec(**vars(sar_run) | {"view_params": sar_run.params})
    )
    recorded = get_table_rows(result, "Sensors, retrained")["sar"]["metrics"]["ece"]["mean"]
    assert recorded == message.scores["overall"]["ece"]


def test_ablation_resumes_and_adds_seeds_without_repeating_runs(store, cluster):
    def crash_on_third_run(attempt, message):
        if len(cluster.ended) == 2:
            raise SimulatedCrash
        return message

    snapshot, cluster.intercept = snapshot_search(store), crash_on_third_run
    with pytest.raises(SimulatedCrash):
        ablation_api.ablate("m", seeds=2, only=["mid"], store=store)
    assert cluster.pop_trained_runs() == [("winner", 0), ("winner", 1)]
    assert snapshot_search(store) == snapshot
    cluster.intercept = lambda attempt, message: message
    ablation_api.ablate("m", seeds=2, only=["mid"], store=store)
    assert cluster.pop_trained_runs() == [("mid", 0), ("mid", 1)]
    result = ablation_api.ablate("m", seeds=3, only=["mid"], store=store)
    assert cluster.pop_trained_runs() == [("mid", 2), ("winner", 2)]
    scores = [run["scores"]["overall"]["ece"] for run in result["runs"] if run["variant"] == "mid"]
    assert len(set(scores)) == 3
    expected = {"mean": statistics.fmean(scores), "std": statistics.stdev(scores)}
    assert get_table_rows(result, "Fusion")["Mid fusion"]["metrics"]["ece"] == expected
    assert "early fusion" not in json.dumps(result["tables"]).lower()

    shorter = ablation_api.ablate("m", seeds=1, only=["decision"], epochs=1, store=store)
    assert [(run["variant"], run["best_epoch"]) for run in shorter["runs"]] == [
        ("decision", 1),
        ("winner", 1),
    ]
    cluster.pop_trained_runs()
    assert invoke_cli("ablate", "m", "--only", "mid", "--json", "--store", store).json == result
    assert not cluster.ended


def test_failed_variant_is_reported_and_retried(store, cluster):
    pending_failures = ["decision"]

    def inject_failure(attempt, message):
        name = getattr(attempt.run, "name", None)
        if name in pending_failures:
            return messages.Failure("lost", pending_failures.pop())
        return messages.Failure("raised", "[bold]no room") if name == "mid" else message

    cluster.intercept = inject_failure
    arguments = "ablate", "m", "--seeds", 1, "--only", "mid", "--only", "decision", "--store", store
    outcome = invoke_cli(*arguments)
    assert outcome.code == 0
    lines = {line.split("  ")[0]: line for line in outcome.out.splitlines()}
    assert "1 failed" in lines["Mid fusion"]
    assert "failed" not in lines["Decision ensemble"]
    assert "mid failed: [bold]no room" in lines
    cluster.pop_trained_runs()
    cluster.intercept = lambda attempt, message: message
    assert "1 failed" not in invoke_cli(*arguments).out
    assert cluster.pop_trained_runs() == [("mid", 0)]


def test_ablation_fails_if_all_runs_fail(store, cluster):
    cluster.intercept = lambda attempt, message: messages.Failure("raised", "no torch here")
    with pytest.raises(SearchFailedError, match="no torch here"):
        ablation_api.ablate("m", seeds=1, only="mid", store=store)


def test_ablation_blocks_concurrent_writers(store, cluster, maft_dataset, tmp_path):
    def try_concurrent_writes(attempt, message):
        assert results("m", store=store).summary()["state"] == "succeeded"
        with pytest.raises(InputError, match="being ablated"):
            resume_in_process("m", maft_dataset, store)
        copy = "record", "copy", "m", "--to", f"sqlite:///{tmp_path}/copy.db"
        for arguments in (("ablate", "m"), ("resume", "m"), copy):
            assert "being ablated" in invoke_cli(*arguments, "--store", store).expect_error()
        return message

    cluster.intercept = try_concurrent_writes
    ablation_api.ablate("m", seeds=1, only="winner", epochs=1, store=store)
    assert cluster.pop_trained_runs() == [("winner", 0)]
    RecordRepository(store).acquire_writer("m", ablating=True, driver="far:1:1", heartbeat_at=0)
    assert len(resume_in_process("m", maft_dataset, store, trials=3).trials()) == 3


def test_ablate_rejects_invalid_input_before_training(store, blobs):
    def get_error_message(*arguments):
        return invoke_cli("ablate", *arguments, "--store", store).expect_error()

    assert "Did you mean `fusion`?" in get_error_message("m", "--only", "fuson")
    assert "--seeds" in get_error_message("m", "--seeds", 0)
    assert "--epochs" in get_error_message("m", "--epochs", -1)
    assert "has changed" in get_error_message("m", "--data", blobs.uri)
    search_in_process(build_blob_config(blobs, budget={"trials": 1, "epochs": 1}), blobs, store)
    assert "sampler: grid" in get_error_message("toy")
    RecordRepository(store).acquire_writer("m", state="stopped")
    assert "tidetune resume m" in get_error_message("m")


def test_record_without_fusion_param_loads_replays_and_resumes(store, cluster, maft_dataset):
    def drop_fusion(params):
        return {name: value for name, value in params.items() if name != "fusion"}

    record = RecordRepository(store).open("m")
    origin, first, second = record.get_search().origin, *record.get_trials()
    with RecordRepository(store).acquire_writer("m").database.begin_transaction() as connection:
        old = origin | {"defaults": drop_fusion(origin["defaults"])}
        connection.execute(sa.update(tables.searches).values(origin=old))
        for row in (first, second):
            update = sa.update(tables.trials).where(tables.trials.c.number == row.number)
            connection.execute(update.values(params=drop_fusion(row.params)))
    for path in store.glob("searches/m/checkpoints/*/manifest.json"):
        manifest = json.loads(path.read_text())
        path.write_text(json.dumps(manifest | {"settings": drop_fusion(manifest["settings"])}))

    result = results("m", store=store)
    assert "fusion" not in result.best()["params"]
    assert result.score(1)["loss"] == second.metrics["loss"]
    assert result.replay(1)["metrics"]["loss"] == second.metrics["loss"]
    assert not ablation_api.ablate("m", seeds=1, only="mid", store=store)["failures"]
    RecordRepository(store).acquire_writer("m").write(
        type(first)(1, drop_fusion(second.params), second.seed, "interrupted")
    )
    resumed = resume_in_process("m", maft_dataset, store, trials=3).trials()
    assert (resumed[1]["metrics"], resumed[2]["state"]) == (second.metrics, "completed")


def test_mfgcn_ablation_and_export_on_ray_s3_and_postgresql(tmp_path, bucket, database):
    from tidetune.maritime.mfgcn.generate import generate_dataset

    dataset, store = generate_dataset(f"{bucket}/data", segments=100), f"{bucket}/runs"
    content = {"name": "g", "model": "mfgcn", "data": dataset.uri, "confirm": False}
    content |= {"space": {"calm_share": 0.1, "lr": [0.01]}, "budget": {"trials": 1, "epochs": 1}}
    content["baseline"] = {"width": 4, "depth": 1, "graphs": 2, "window": 2, "batch_size": 256}
    record = search_in_process(content, dataset, store, database).record
    only_options = [
        argument
        for name in ("svm", "lstm", "never", "pooling=max")
        for argument in ("--only", name)
    ]
    location = ("--store", store, "--db", database)
    process = start_cli("ablate", "g", "--epochs", 100_000, "--only", "lstm", *location)
    wait_until(lambda: record.get_search().ablating, 60)
    assert invoke_cli("stop", "g", "--json", *location).json["state"] == "succeeded"
    assert "Finished runs are saved" in wait_for_cli(process).expect_error(code=1)
    result = run_cli("ablate", "g", "--seeds", 1, *only_options, *location, "--json").json
    assert not result["failures"]
    bridge = get_table_rows(result, "Baselines: bridge")
    assert list(bridge) == ["MF-GCN", "LSTM", "SVM", "Never alarming"]
    no_alarm = {name: stats["mean"] for name, stats in bridge["Never alarming"]["metrics"].items()}
    assert no_alarm["accuracy"] == pytest.approx(1 - no_alarm["ap"])
    assert no_alarm["f1"] == 0
    assert get_table_rows(result, "Pooling")["max"]["changes"] == {"window": 3, "pooling": "max"}
    assert b"Never alarming" in open_store(store).get("searches/g/report.html")

    model, predictions = tmp_path / "model", tmp_path / "predictions.parquet"
    assert invoke_cli("export", "g", "--out", model, *location).code == 0
    assert (
        invoke_cli("predict", model, dataset.uri, "--split", "test", "--out", predictions).code == 0
    )
    rows, best = pq.read_table(predictions), invoke_cli("best", "g", "--json", *location).json
    ap = average_precision_score(rows["label_bridge"], rows["probability_bridge"])
    assert ap == pytest.approx(best["test"]["ap_bridge"])
