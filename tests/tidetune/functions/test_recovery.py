"""Sparse checkpoints, killed workers' directories, and a torch import in the function's body."""

import random
import signal
import subprocess
import sys
import tempfile

import pytest

import tidetune
from tests.runners import SimulatedCrash
from tests.tidetune.functions.helpers import build_function_config, resume_function, search_function
from tidetune.api.config_loader import load_config
from tidetune.api.function_runs import dry_run_function
from tidetune.core.errors import InputError
from tidetune.core.utils.locked_directories import create_trial_directory
from tidetune.storage.datasets.reader import NO_DATASET
from tidetune.storage.record.repository import RecordRepository
from tidetune.training.run_context import RunContext


def train_with_sparse_checkpoints(params, trial):
    """Pass `checkpoint` in every third epoch. Epoch 4 is best, and epoch 3 is best of those."""
    if trial.resume_directory:
        assert (trial.resume_directory / "epoch").read_text() == str(trial.start_epoch)

    def save_epoch(directory):
        (directory / "epoch").write_text(str(epoch))

    for epoch in range(trial.start_epoch + 1, trial.max_epochs + 1):
        metrics = {"error": abs(epoch - 4), "start_epoch": trial.start_epoch}
        trial.report(metrics, None if epoch % 3 else save_epoch)


def assert_result_is_epoch_three(results, output_directory):
    best = results.best()
    assert (best["best_epoch"], best["score"]) == (3, 1)
    assert (results.download_checkpoint(output_directory) / "epoch").read_text() == "3"


def test_result_is_the_best_epoch_with_a_checkpoint(tmp_path):
    budget = {"trials": 1, "epochs": 8}
    results = search_function(train_with_sparse_checkpoints, tmp_path, budget=budget)
    assert_result_is_epoch_three(results, tmp_path / "out")


def test_epoch_without_a_checkpoint_preserves_the_resume_state(tmp_path):
    def crash_in_epoch_eight(attempt, result):
        if result.epoch.epoch == 8:
            raise SimulatedCrash
        return result

    options = {"budget": {"trials": 1, "epochs": 9}, "save_every": 0}
    with pytest.raises(SimulatedCrash):
        search_function(train_with_sparse_checkpoints, tmp_path, crash_in_epoch_eight, **options)
    results = resume_function(train_with_sparse_checkpoints, tmp_path)
    assert results.curve(0)[-1]["start_epoch"] == 6
    assert_result_is_epoch_three(results, tmp_path / "out")


def test_dry_run_evaluates_the_first_checkpoint(tmp_path):
    def evaluate_checkpoint(params, directory, split):
        raise ValueError(f"evaluated epoch {(directory / 'epoch').read_text()}")

    @tidetune.add_evaluator(evaluate_checkpoint)
    def train_model(params, trial):
        for epoch in "123":
            checkpoint = lambda path: (path / "epoch").write_text("2")  # noqa: E731
            trial.report({"error": 1}, checkpoint if epoch == "2" else None)

    records = RecordRepository(tmp_path)
    content = build_function_config(train_model, budget={"trials": 2, "epochs": 3}, confirm=True)
    context = RunContext(load_config(content, records), NO_DATASET, records.store, 10**9)
    with pytest.raises(InputError, match="evaluated epoch 2"):
        dry_run_function(context, [{"x": 1}])


def test_next_search_removes_only_a_killed_workers_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    script = (
        "import signal, sys; from tests.tidetune.functions.helpers import search_function; "
        "search_function(lambda params, trial: signal.raise_signal(signal.SIGKILL), sys.argv[1])"
    )
    process = subprocess.run([sys.executable, "-c", script, tmp_path / "killed"], check=False)
    assert process.returncode == -signal.SIGKILL
    assert list(tmp_path.glob("tidetune-trial-*"))
    with create_trial_directory() as locked_directory:
        search_function(lambda params, trial: 1, tmp_path / "next")
        assert list(tmp_path.glob("tidetune-trial-*")) == [locked_directory]
    assert not locked_directory.exists()


def test_torch_imported_in_the_body_is_seeded(tmp_path):
    def train_model(params, trial):
        import torch

        return torch.rand(1).item() + random.random()

    results = search_function(train_model, tmp_path, budget={"trials": 2})
    assert results.replay(1, model=train_model)["same"]  # the first trial of a new process
