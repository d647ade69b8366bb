"""A training function as a job on two nodes, with its record and checkpoints in S3."""

import os
import shutil
import signal

import pytest

import tidetune
from tests.runners import ROOT, write_search_file
from tests.servers import wait_until
from tidetune.storage.stores import open_store

pytestmark = pytest.mark.faults
SLOW_EXAMPLE = """
import time
from pytorch_mlp import train_model

def train_slowly(params, trial):
    report = trial.report

    def report_slowly(metrics, checkpoint):
        time.sleep(1)
        report(metrics | {"start_epoch": trial.start_epoch}, checkpoint)

    trial.report = report_slowly
    train_model(params, trial)
"""


def test_example_resumes_after_sigkill(env, shared_cluster):
    env.use_cluster(shared_cluster)
    env.storage_args = env.storage_args[:2]
    shutil.copy(ROOT / "examples/functions/pytorch_mlp.py", env.directory)
    (env.directory / "slow.py").write_text(SLOW_EXAMPLE)
    content = {
        "name": "toy",
        "model": "slow:train_slowly",
        "objective": {"accuracy": "max"},
        "budget": {"trials": 4, "epochs": 10},
        "space": {"width": {"int": [8, 64]}, "lr": {"log": [0.01, 1]}},
        "confirm": False,
        "stopping": False,
        "save_every": 0,
    }
    path = write_search_file(env.directory / "search.yaml", content)
    outcome = env.run_cli("submit", path, "--address", env.address)
    assert outcome.code == 0, outcome.err
    env.wait_for_trials(2)
    finished, store = env.get_finished_trials(), open_store(env.store)
    wait_until(lambda: store.exists("searches/toy/resume/trial-3.state"), 120, "a resume state")
    driver = tidetune.results("toy", store=env.store).record.get_search().driver
    os.kill(int(driver.split(":")[1]), signal.SIGKILL)

    outcome = env.run_cli("resume", "toy", "--address", env.address, "--wait")
    assert outcome.code == 0, outcome.out + outcome.err
    env.assert_complete(4)
    results = tidetune.results("toy", store=env.store)
    assert [row["score"] for row in results.trials()[:2]] == [row["score"] for row in finished[:2]]
    assert len({row["node"] for row in results.trials()}) == 2
    assert results.curve(3)[-1]["start_epoch"] > 0
    assert (results.download_checkpoint(env.directory / "out") / "model.pt").is_file()
