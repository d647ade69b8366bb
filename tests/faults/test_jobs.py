"""Job submission to a real three-node cluster."""

import os
import signal
import time
from pathlib import Path

import psycopg
import pytest
import requests

from tests.servers import wait_until
from tidetune.cluster.launchers.ray_jobs import JobsApi
from tidetune.storage.stores import open_store


@pytest.fixture(autouse=True)
def _cluster_connection(env, shared_cluster, monkeypatch):
    env.use_cluster(shared_cluster)
    monkeypatch.setenv("RAY_AUTH_TOKEN", shared_cluster.token)


def assert_shard_actors_on_workers(cluster, query):
    actors = [actor for actor in cluster.query_state(query) if actor["kind"] == "ShardActor"]
    assert {actor["node"] for actor in actors} == {worker["id"] for worker in cluster.workers}
    return actors


def test_submit_uses_all_nodes_and_leaks_no_secrets(env, shared_cluster, minio, postgres):
    env.environment["OTHER_SECRET"] = "marked-secret-of-the-laptop"
    outcome = env.submit_search("--wait", pause=0.2, save_every=0)
    assert outcome.code == 0, outcome.out + outcome.err
    assert "is the winner" in outcome.out
    env.assert_complete(8)
    assert len({trial["node"] for trial in env.get_trials()}) == 2
    assert_shard_actors_on_workers(shared_cluster, "all actors")

    headers, store = ({"Authorization": f"Bearer {shared_cluster.token}"}, open_store(env.bucket))
    with psycopg.connect(env.storage_args[-1]) as database:
        rows = [
            database.execute(f"TABLE tidetune_{table}").fetchall()
            for table in ("searches", "trials", "epochs")
        ]
    ray_files = [path for path in shared_cluster.directory.rglob("*") if path.is_file()]
    sources = {
        "bucket": b"".join(map(store.get, store.list_sizes())).decode("latin-1"),
        "record": str(rows),
        "jobs": requests.get(f"{env.address}/api/jobs/", headers=headers).text,
        "output": outcome.out + outcome.err + env.run_cli("logs", "toy").out,
        "Ray's files": b"".join(map(Path.read_bytes, ray_files)).decode("latin-1"),
    }
    secrets = (
        minio.secret,
        postgres.password,
        shared_cluster.token,
        env.environment["OTHER_SECRET"],
    )
    for source, text in sources.items():
        assert "toy" in text, source
        assert not any(secret in text for secret in secrets), source


def test_invalid_submit_reports_cause_and_creates_no_search(env):
    assert "has no GPU" in env.submit_search(resources={"gpus": 1}).expect_error()
    for variable, cause in (
        ("RAY_AUTH_TOKEN", "rejected the token"),
        ("AWS_SECRET_ACCESS_KEY", "secret key is wrong"),
    ):
        original, env.environment = (env.environment, env.environment | {variable: "wrong"})
        assert cause in env.submit_search().expect_error()
        env.environment = original
    # The nodes share this disk, but /proc/self/cwd resolves differently in each process.
    os.symlink(env.directory, env.directory / "here")
    env.storage_args = ("--store", "/proc/self/cwd/here/runs")
    assert "cannot access /proc/self/cwd/here/runs" in env.submit_search().expect_error()
    assert env.run_cli("list", "--json").json == []


@pytest.mark.faults
def test_doctor_runs_node_checks(env):
    diagnosis = env.run_cli("doctor", env.write_config(), "--address", env.address, "--json").json
    assert [check["check"] for check in diagnosis["checks"]][-2:] == ["data", "nodes"]
    assert not open_store(env.store).list_sizes()


@pytest.mark.faults
def test_wait_returns_exit_code_of_failed_search(env):
    outcome = env.submit_search(
        "--wait", space={"fault": "raise", "width": [1, 2]}, baseline={"fault": "raise"}
    )
    assert (outcome.code, env.get_state()) == (1, "failed")
    assert "cannot be built" in outcome.out


def is_cluster_idle(cluster):
    actors = [
        actor for actor in cluster.query_state("actors") if "ray" not in actor["kind"].lower()
    ]
    return cluster.query_state("free").get("CPU") == 2 and not actors


@pytest.mark.faults
def test_stop_releases_resources_and_resume_completes(env, shared_cluster):
    env.storage_args = env.storage_args[:2]  # store the record in the bucket
    assert env.submit_search(pause=0.5).code == 0
    env.wait_for_trials(2)
    stop_time = time.monotonic()
    assert env.run_cli("stop", "toy", "--json").json["state"] == "stopped"
    wait_until(
        lambda: is_cluster_idle(shared_cluster), stop_time + 30 - time.monotonic(), "free resources"
    )
    before = env.get_finished_trials()
    assert env.run_cli("resume", "toy", "--address", env.address, "--wait").code == 0
    env.assert_complete(8)
    assert all(env.get_trials()[t["number"]]["finished_at"] == t["finished_at"] for t in before)


@pytest.mark.faults
def test_stop_cancels_pending_search(env, shared_cluster):
    process = env.start_cli("submit", env.write_config(), "--address", env.address)
    api = JobsApi(env.address)

    def get_submitted_search():
        searches = env.run_cli("list", "--json").json
        return searches and api.get_job(searches[0]["job"]["id"]) and searches[0]

    pending = wait_until(get_submitted_search)
    assert pending["state"] == "pending"
    stop_time = time.monotonic()
    assert env.run_cli("stop", "toy", "--json").json["state"] == "stopped"
    process.communicate()
    wait_until(
        lambda: not api.is_active(pending["job"]["id"]) and is_cluster_idle(shared_cluster),
        stop_time + 30 - time.monotonic(),
    )
    assert (env.get_state(), env.get_trials()) == ("stopped", [])


@pytest.mark.faults
def test_oversized_dataset_streams_within_memory_limit(env, shared_cluster):
    from tests.toys import write_blobs

    limit, rows, log = 2**27, 2050, env.directory / "seen"
    dataset = write_blobs(f"{env.bucket}/wide", groups=rows // 2, shard_bytes=1500)
    assert rows * 2**18 > 4 * limit
    overrides = {
        "model": "own_task:Wide",
        "data": dataset.uri,
        "space": {"log": str(log), "batch_size": 8},
    }
    assert (
        env.submit_search(
            **overrides,
            baseline={"batch_size": 8},
            budget={"trials": 1, "epochs": 3},
            resources={"memory": limit},
        ).code
        == 0
    )
    store_usage = []

    def is_finished():
        store_usage.append(
            3 * 300 * 2**20 - shared_cluster.query_state("free")["object_store_memory"]
        )
        return env.get_state() != "running"

    wait_until(is_finished, 300)
    env.assert_complete(1)
    steps = [list(map(int, line.split())) for line in log.read_text().splitlines()]
    row_ids = [row for step in steps for row in step[1:]]
    expected = sorted(
        row for table in dataset.iter_tables("train") for row in table["id"].to_pylist()
    )
    assert [sorted(row_ids[n * len(expected) :][: len(expected)]) for n in range(4)] == [
        expected
    ] * 3 + [[]]
    # One block is loaded before the first step, so RSS grows by less than the worker's limit.
    assert max(step[0] for step in steps) - steps[0][0] < limit / 2
    assert limit / 4 < max(store_usage) < 2 * limit * 0.75  # two nodes' object stores


@pytest.mark.faults
def test_trials_survive_shard_actor_crashes(env, shared_cluster):
    # This memory limit forces streaming, so workers call the shard actors every epoch.
    assert env.submit_search(pause=0.2, resources={"memory": 40_000}).code == 0
    env.wait_for_trials(2)
    for actor in assert_shard_actors_on_workers(shared_cluster, "actors"):
        os.kill(actor["pid"], signal.SIGKILL)
    env.wait_for_search()
    env.assert_complete(8)
    assert_shard_actors_on_workers(shared_cluster, "all actors")
