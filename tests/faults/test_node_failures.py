"""Crashes of the driver, worker nodes and the head node."""

import random
import subprocess
import time

import psutil
import pytest

from tests.clusters import Cluster
from tests.servers import wait_until
from tests.tidetune.cli.test_search import is_alive

pytestmark = [pytest.mark.faults, pytest.mark.timeout(1200)]
COMPARED_KEYS = ("number", "state", "params", "score", "best_epoch", "epochs")


def summarize_trials(trials):
    return [{key: trial[key] for key in COMPARED_KEYS} for trial in trials]


def kill_driver(env, arguments, wait_for_trigger):
    """SIGKILL only the driver once `wait_for_trigger` returns. Its Ray processes must exit."""
    driver = env.start_cli(*arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    wait_for_trigger()
    descendants = psutil.Process(driver.pid).children(recursive=True)
    assert driver.poll() is None
    driver.kill()
    driver.wait()
    wait_until(lambda: not any(map(is_alive, descendants)), 30, "exit of the driver's children")


def test_random_driver_kills_preserve_finished_trials(env):
    rng, arguments, finished = (
        random.Random(0),
        ("search", env.write_config(0.25, budget={"trials": 50}, save_every=0)),
        [],
    )

    def wait_for_trigger():
        wait_until(lambda: env.get_trials() and env.get_state() == "running", 120)
        if rng.random() < 0.7:
            env.wait_for_trials(len(finished) + 1)
        time.sleep(rng.uniform(0, 2))

    for _ in range(10):
        kill_driver(env, arguments, wait_for_trigger)
        assert env.get_state() == "interrupted"
        env.check_listed_checkpoints()
        current = [
            (trial["finished_at"], trial["seconds"], *summarize_trials([trial]))
            for trial in env.get_finished_trials()
        ]
        assert all(trial in current for trial in finished)
        arguments, finished = ("resume", "toy"), current
    assert env.run_cli("resume", "toy").code == 0
    env.assert_complete(50)
    current = [
        (trial["finished_at"], trial["seconds"], *summarize_trials([trial]))
        for trial in env.get_finished_trials()
    ]
    assert all(trial in current for trial in finished)


@pytest.mark.parametrize("record", ["postgresql", "bucket"])
def test_resumed_serial_search_matches_uninterrupted_search(env, record):
    env.storage_args = env.storage_args if record == "postgresql" else env.storage_args[:2]
    file = env.write_config(0.4, budget={"trials": 12}, resources={"concurrent": 1}, save_every=0)
    assert env.run_cli("search", file, "--name", "expected").code == 0
    kill_driver(env, ("search", file), lambda: env.wait_for_trials(2))
    kill_driver(env, ("resume", "toy"), lambda: env.wait_for_trials(6))
    assert env.run_cli("resume", "toy").code == 0
    assert summarize_trials(env.get_trials()) == summarize_trials(env.get_trials("expected"))


def test_trials_survive_node_failure_and_use_new_node(env, minio, postgres):
    with Cluster(minio.get_environment() | {"PGPASSWORD": postgres.password}) as cluster:
        env.use_cluster(cluster)
        # Each node declares a logical GPU, so trials reserve one but train on the CPU.
        first, _ = (cluster.add_node(num_cpus=2, num_gpus=1) for _ in range(2))
        assert (
            env.submit_search(pause=0.5, budget={"trials": 24}, resources={"memory": 40_000}).code
            == 0
        )
        env.wait_for_trials(3)
        wait_until(
            lambda: "GPU" not in cluster.query_state("free"), description="allocation of every GPU"
        )
        cluster.kill_node(first)
        new_node = cluster.add_node(num_cpus=2, num_gpus=1)
        env.wait_for_search()
    env.assert_complete(24)
    assert any(trial["node"].endswith(new_node["id"][:6]) for trial in env.get_trials())


def test_head_failure_interrupts_search_and_new_cluster_resumes(env, minio):
    env.storage_args = env.storage_args[:2]
    with Cluster(minio.get_environment()) as cluster:
        env.use_cluster(cluster)
        cluster.add_node(num_cpus=2)
        assert env.submit_search(pause=0.5, budget={"trials": 12}).code == 0
        env.wait_for_trials(2)
        cluster.kill_node(cluster.head)
        wait_until(
            lambda: env.run_cli("status", "toy", "--json").json["state"] == "interrupted", 60
        )
        before = summarize_trials(env.get_finished_trials())
        assert "log from the record" in env.run_cli("logs", "toy").err
    with Cluster(minio.get_environment(), head_cpus=2) as cluster:
        env.use_cluster(cluster)
        assert env.run_cli("resume", "toy", "--address", env.address, "--wait").code == 0
    env.assert_complete(12)
    assert all(trial in summarize_trials(env.get_trials()) for trial in before)
