"""Hung runs and stop signals, through the CLI and a local Ray instance."""

import os
import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests.runners import build_blob_config, start_cli, wait_for_cli, write_search_file
from tests.servers import wait_until
from tidetune.storage.checkpoints import CheckpointStore
from tidetune.storage.record.repository import RecordRepository

pytestmark = pytest.mark.faults


@pytest.fixture
def start_search(blobs, tmp_path):
    drivers = []

    def start_driver(fault_point="", **overrides):
        defaults = {"model": "tests.faults.tasks:HangingBlobs", "resources": {"concurrent": 1}}
        content = build_blob_config(blobs, **defaults | overrides)
        file = write_search_file(tmp_path / "toy.yaml", content)
        environment = {"MARKER_DIRECTORY": str(tmp_path), "FAULT_POINT": fault_point}
        arguments = "search", file, "--store", tmp_path / "store"
        drivers.append(start_cli(*arguments, environment=environment, start_new_session=True))
        return drivers[-1]

    yield start_driver
    for driver in drivers:
        driver.kill()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def stop_driver(driver, signum):
    """Signal the process group, and then each descendant, as a cgroup-based supervisor does."""
    descendants, started = psutil.Process(driver.pid).children(recursive=True), time.monotonic()
    os.killpg(driver.pid, signum)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signum)
    message = wait_for_cli(driver).expect_error(1)
    elapsed_seconds = time.monotonic() - started
    print(f"{signum.name}: exited after {elapsed_seconds:.1f} s")
    assert elapsed_seconds < 10
    assert "Stopped." in message
    assert "timed out" not in message
    wait_until(lambda: not any(map(is_alive, descendants)), timeout=2)


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP], ids=str)
def test_signal_saves_resume_state(start_search, tmp_path, signum):
    driver = start_search(budget={"trials": 1, "epochs": 100_000}, save_every="1h")
    wait_until((tmp_path / "none").exists, timeout=180)
    stop_driver(driver, signum)
    records = RecordRepository(tmp_path / "store")
    assert records.open("toy").get_search().state == "stopped"
    search_id = records.open("toy").get_search().origin["id"]
    assert CheckpointStore(records.store, "toy", search_id).load_state(0)


def test_hung_trials_are_killed_and_a_slow_trial_completes(start_search, tmp_path):
    space = {"mode": ["none", "sleep", "gil", "slow"], "batch_size": 64}
    driver = start_search(space=space, sampler="grid", budget={"epochs": 1}, stall_timeout="6s")
    wait_until((tmp_path / "slow").exists, timeout=240)
    for mode in ("sleep", "gil"):
        pid = int(wait_until(lambda file=tmp_path / mode: file.exists() and file.read_text(), 120))
        wait_until(lambda pid=pid: not psutil.pid_exists(pid), timeout=20)
    result = wait_for_cli(driver)
    assert result.code == 0, result.err
    rows = RecordRepository(tmp_path / "store").open("toy").get_trials()
    by_mode = {row.params["mode"]: row for row in rows}
    assert (by_mode["slow"].state, by_mode["slow"].seconds > 6) == ("completed", True)
    assert by_mode["sleep"].state == by_mode["gil"].state == "failed"
    assert "in HangingBlobs.loss (tasks.py, line" in by_mode["sleep"].error
    assert "`stall_timeout`" in by_mode["gil"].error


@pytest.mark.parametrize(
    ("fault_point", "expected"),
    [
        ("decode", "no progress for 5 s in HangingBlobs.decode"),
        ("decode-error", r"UnpicklableError: mar\udce9e \x1b[2J"),
    ],
)
def test_decode_fault_is_one_message(start_search, fault_point, expected):
    assert expected in wait_for_cli(start_search(fault_point, stall_timeout=5)).expect_error()


def test_signal_during_hung_confirmation(start_search, tmp_path):
    driver = start_search("build-3", budget={"trials": 2, "epochs": 1}, confirm=True)
    wait_until((tmp_path / "build-3").exists, timeout=180)
    stop_driver(driver, signal.SIGTERM)
    record = RecordRepository(tmp_path / "store").open("toy")
    assert record.get_search().state == "stopped"
    assert record.get_confirmations() == []


@pytest.mark.parametrize("process_name", ["gcs_server", "raylet"])
def test_signal_during_ray_startup(start_search, process_name):
    driver = start_search()
    children = psutil.Process(driver.pid).children
    wait_until(lambda: any(child.name() == process_name for child in children()), timeout=180)
    stop_driver(driver, signal.SIGTERM)
