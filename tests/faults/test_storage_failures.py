"""Bucket, database and disk failures during a search."""

import subprocess
import time
from pathlib import Path

import pytest

from tests.clusters import Cluster
from tests.faults.environment import FlakyProxy
from tests.runners import invoke_cli, wait_for_cli
from tests.servers import wait_until
from tidetune.storage.checkpoints import CorruptCheckpointError

pytestmark = pytest.mark.faults


@pytest.fixture(scope="module")
def proxy(minio):
    with FlakyProxy(minio.port) as proxy:
        yield proxy
        proxy.shutdown()


@pytest.fixture(scope="module")
def cluster(minio, postgres, proxy):
    secrets = minio.get_environment() | {
        "AWS_ENDPOINT_URL": proxy.url,
        "PGPASSWORD": postgres.password,
    }
    with Cluster(secrets) as cluster:
        for _ in range(2):
            cluster.add_node(num_cpus=1)
        yield cluster


def check_checkpoints_until_finished(env):
    def is_finished():
        try:
            env.check_listed_checkpoints()
        except CorruptCheckpointError as error:
            # The checkpoint may have been evicted between the list and the read.
            assert not any(f"{t['checkpoint']} " in str(error) for t in env.get_trials())
        return env.get_state() != "running"

    wait_until(is_finished, 400)


@pytest.mark.parametrize("record", ["postgresql", "bucket"])
def test_search_survives_bucket_outage_and_transient_errors(env, cluster, proxy, record):
    env.use_cluster(cluster)
    env.storage_args = env.storage_args if record == "postgresql" else env.storage_args[:2]
    proxy.failure_rate = 0
    assert env.submit_search(pause=0.6, budget={"trials": 40}, save_every=0).code == 0
    env.wait_for_trials(2)
    proxy.failure_rate = 2  # no request is forwarded
    time.sleep(30)
    proxy.failure_rate, proxy.failure_count = 0.1, 0
    check_checkpoints_until_finished(env)
    assert proxy.failure_count > 0
    env.assert_complete(40)


def test_search_survives_server_restarts(env, cluster, proxy, postgres, minio):
    env.use_cluster(cluster)
    proxy.failure_rate = 0
    assert env.submit_search(pause=0.3, budget={"trials": 16}, save_every=0).code == 0
    for count, server in ((2, postgres), (6, minio)):
        env.wait_for_trials(count)
        server.stop()
        time.sleep(5)
        server.start()
    check_checkpoints_until_finished(env)
    env.assert_complete(16)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", disk]).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_full_disk_is_reported_and_store_stays_readable(env, small_disk):
    env.store, env.storage_args = str(small_disk), ("--store", small_disk)
    search = env.start_cli("search", env.write_config(0.2, budget={"trials": 20}, save_every=0))
    wait_until(env.check_listed_checkpoints, 120)
    filler = small_disk / "filler"
    with filler.open("wb", buffering=0) as file:
        while search.poll() is None:
            try:
                file.write(bytes(4096))
            except OSError:
                time.sleep(0.001)
    message = wait_for_cli(search).expect_error(code=1)
    assert "No space left" in message or "disk is full" in message
    assert env.check_listed_checkpoints()
    assert invoke_cli("best", "toy", *env.storage_args).code == 0
    filler.unlink()
    assert env.run_cli("resume", "toy").code == 0
    env.assert_complete(20)


def test_corrupt_checkpoint_is_reported_and_restorable(env):
    env.store, env.storage_args = (str(env.directory / "runs"), ("--store", env.directory / "runs"))
    search = env.start_cli("search", env.write_config(0.3, budget={"trials": 4}, stopping=False))
    baseline = Path(wait_until(lambda: env.get_trials() and env.get_trials()[0]["checkpoint"], 120))
    (baseline / "weights.safetensors").write_bytes(b"rot")
    assert "trial-0 is corrupted" in wait_for_cli(search).expect_error(code=1)
    assert len(env.get_finished_trials()) == 4
    assert env.run_cli("replay", "toy", 0, "--restore").code == 0
    assert env.run_cli("resume", "toy").code == 0
    env.assert_complete(4)
