"""A training function's reports, pruning, failures, checkpoints and resume state."""

import functools
import json
import math
import os
import random
import threading
import time

import numpy as np
import pytest

import tidetune
from tests.runners import SimulatedCrash, invoke_cli, write_search_file
from tests.tidetune.functions.helpers import (
    build_function_config,
    resume_function,
    search_function,
    search_source,
)
from tidetune.api.config_loader import load_config
from tidetune.core.errors import InputError, SearchFailedError
from tidetune.core.task_loader import get_model_name
from tidetune.core.utils.code_fingerprint import compute_code_fingerprints
from tidetune.storage import checkpoint_files
from tidetune.storage.checkpoints import CorruptCheckpointError
from tidetune.storage.datasets.reader import NO_DATASET
from tidetune.storage.record.repository import RecordRepository
from tidetune.training.input_checks import check_function


def compute_error(params, trial):
    return {"error": (params["x"] - 2) ** 2}


def count_epochs(params, trial):
    """Best at epoch 3. The checkpoint holds the number of epochs that were trained."""
    print("output of the function")
    count = 0
    if trial.resume_directory:
        count = int((trial.resume_directory / "nested/count.txt").read_text())

    def save_count(directory):
        (directory / "nested").mkdir()
        (directory / "nested/count.txt").write_text(str(count))

    for _ in range(trial.start_epoch, trial.max_epochs):
        count += 1
        trial.report({"error": params["x"] + abs(count - 3), "count": count}, save_count)


def test_function_without_data_baseline_or_loss(tmp_path):
    results = search_function(compute_error, tmp_path, budget={"trials": 8}, confirm=True)
    best, trials = results.best(), results.trials()
    assert all(trial["score"] == (trial["params"]["x"] - 2) ** 2 for trial in trials)
    assert best["score"] == min(trial["score"] for trial in trials)
    assert (best["baseline"], best["search"]["spec"]["baseline"], best["checkpoint"]) == (None,) * 3
    assert (best["search"]["data"], best["verdict"], best["test"]) == (None, "better", {})
    reference = results.trials(ranked=True)[4]["number"]
    assert best["confirmation"]["reference"] == reference
    assert f"trial {reference}, which ranks 5 of 8" in best["confirmation"]["reason"]
    assert "covers seeds only" in best["confirmation"]["reason"]
    extended = resume_function(None, tmp_path, trials=16).best()
    assert extended["confirmation"]["reference"] == reference


def test_reading_commands_work_and_task_commands_refuse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store, budget = tmp_path / "tidetune-runs", {"trials": 3, "epochs": 4}
    results = search_function(count_epochs, store, budget=budget, confirm=True)
    for command in ("best toy", "trials toy", "list", "compare toy 0 1", "report toy"):
        result = invoke_cli(*command.split())
        assert result.code == 0, result.err
        assert "(baseline)" not in result.out
    assert invoke_cli("download", "toy", "--json").json["files"] == ["nested/count.txt"]
    assert (tmp_path / "toy-checkpoint/nested/count.txt").read_text() == "3"
    assert "already exists" in invoke_cli("download", "toy").expect_error()
    assert "needs a Task class" in invoke_cli("export", "toy", "--out", "model").expect_error()
    assert "supports only" in invoke_cli("ablate", "toy").expect_error()
    for method in (results.load, results.score):
        with pytest.raises(InputError, match="tidetune download toy"):
            method()
    assert invoke_cli("delete", "toy", "--yes").code == 0
    assert not [path for path in store.rglob("*") if path.is_file()]


def test_pruning_unwinds_the_function_and_skips_useless_checkpoints(tmp_path):
    exits, saves = [], []

    def train(params, trial):
        def save(directory):
            saves.append(trial.number)
            (directory / "weights").write_text("")

        try:
            for epoch in range(trial.max_epochs):
                try:
                    trial.report({"error": trial.number + 1 / (epoch + 1)}, checkpoint=save)
                except Exception:
                    exits.append("swallowed")
        finally:
            exits.append(trial.number)

    options = {"budget": {"trials": 1, "epochs": 4}, "stopping": {"after": 1}, "keep": 1}
    search_function(train, tmp_path, **options)  # sets the threshold before the next trial starts
    trials = resume_function(train, tmp_path, trials=6).trials()
    assert [trial["state"] for trial in trials][-2:] == ["pruned", "pruned"]
    assert exits == list(range(6))
    assert saves == [0] * 4
    assert [trial["number"] for trial in trials if trial["checkpoint"]] == [0]


def test_trial_zero_is_prunable_without_a_baseline(tmp_path):
    content = build_function_config(compute_error)
    assert load_config(content, RecordRepository(tmp_path)).is_prunable(0)
    content |= {"space": content["space"] | {"fixed": [[1]]}, "baseline": {"x": 1}}
    config = load_config(content, RecordRepository(tmp_path))
    assert (config.baseline, config.is_prunable(0)) == ({"x": 1.0, "fixed": [1]}, False)


def test_early_return_completes_and_params_are_copies(tmp_path):
    def train(params, trial):
        params["layers"].append(0)
        for error in (2, 1, 3):
            trial.report({"error": error, "size": len(params["layers"]), "loss": math.nan})

    space = {"x": [1, 2], "layers": {"value": [8]}}
    options = {"space": space, "budget": {"trials": 2, "epochs": 9}, "stopping": False}
    results = search_function(train, tmp_path, **options)
    for trial in results.trials():
        assert (trial["state"], trial["epochs"], trial["best_epoch"]) == ("completed", 3, 2)
        assert trial["metrics"] == {"error": 1, "size": 2, "loss": None}


def save_link(directory):
    (directory / "link").symlink_to(__file__)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda params, trial: {"eror": 1}, "objective error is missing .* are: eror"),
        (lambda params, trial: None, "returned None and never called `trial.report`"),
        (lambda params, trial: {"error": np.ones(2)}, "The metric error is array"),
        (lambda params, trial: {"error": "1"}, "Give one number"),
        (lambda params, trial: {"error": math.inf}, "error was inf in epoch 1"),
        (lambda params, trial: [trial.report({"error": 1}) for _ in "ab"], "`budget.epochs` is 1"),
        (lambda params, trial: trial.report({"error": 1}, "a.pt"), "Pass a function"),
        (lambda params, trial: trial.report({"error": 1}, lambda _: 1), "wrote no file"),
        (lambda params, trial: trial.report({"error": 1}, lambda _: 1 / 0), "ZeroDivisionError"),
        (lambda params, trial: trial.report({"error": 1}, save_link), "link or a special file"),
        (lambda params, trial: trial.get_split("train").to_arrow(), "has no `data`"),
        (lambda params, trial: trial.get_split("test"), "cannot read the split 'test'"),
        (lambda params, trial: os.sys.exit(3), "SystemExit: 3"),
    ],
)
def test_invalid_result_has_a_clear_outcome(tmp_path, function, expected):
    with pytest.raises(SearchFailedError, match=expected):
        search_function(function, tmp_path, budget={"trials": 2})
    states = {trial["state"] for trial in tidetune.results("toy", store=tmp_path).trials()}
    assert states == {"diverged" if "inf" in expected else "failed"}


def parse_setting(text):
    return json.loads(text)


def test_error_has_the_users_traceback(tmp_path):
    with pytest.raises(SearchFailedError) as failure:
        search_function(lambda params, trial: parse_setting("{"), tmp_path)
    line = parse_setting.__code__.co_firstlineno + 1
    assert f'File "{__file__}", line {line}, in parse_setting\n    return json' in str(
        failure.value
    )
    assert "JSONDecodeError" in str(failure.value)
    assert "rank.py" not in str(failure.value)


@pytest.mark.parametrize("loads_checkpoint", [True, False])
def test_resume_continues_only_a_function_that_loads_its_checkpoint(tmp_path, loads_checkpoint):
    def train(params, trial):
        with open(tmp_path / "starts", "a") as file:
            file.write(str(trial.start_epoch))
        if loads_checkpoint:
            return count_epochs(params, trial)
        for count, _ in enumerate(range(trial.start_epoch, trial.max_epochs), start=1):
            trial.report({"error": abs(count - 3), "count": count}, lambda d: (d / "a").touch())
        return None

    def crash_in_epoch_five(attempt, result):
        if result.epoch.epoch == 5:
            raise SimulatedCrash
        return result

    options = {"budget": {"trials": 1, "epochs": 6}, "save_every": 0}
    with pytest.raises(SimulatedCrash):
        search_function(train, tmp_path, crash_in_epoch_five, **options)
    results = resume_function(train, tmp_path)
    assert (tmp_path / "starts").read_text() == ("04" if loads_checkpoint else "040")
    assert [row["count"] for row in results.curve(0)] == [1, 2, 3, 4, 5, 6]
    assert results.best()["best_epoch"] == 3
    if loads_checkpoint:
        directory = results.download_checkpoint(tmp_path / "out")
        assert (directory / "nested/count.txt").read_text() == "3"


def test_download_rejects_a_changed_file_or_an_unsafe_name(tmp_path):
    results = search_function(count_epochs, tmp_path, budget={"trials": 1, "epochs": 4})
    stored = tmp_path / "searches/toy/checkpoints/trial-0"
    manifest = json.loads((stored / "manifest.json").read_text())
    assert (manifest["format_version"], list(manifest["files"])) == (2, ["nested/count.txt"])
    (stored / "nested/count.txt").write_text("4")
    with pytest.raises(CorruptCheckpointError, match="does not match its SHA-256"):
        results.download_checkpoint(tmp_path / "out")
    for name in ("../escaped", str(tmp_path / "escaped"), "a\\b", "manifest.json"):
        (stored / "manifest.json").write_text(json.dumps(manifest | {"files": {name: ""}}))
        with pytest.raises(CorruptCheckpointError, match="lists invalid files"):
            results.download_checkpoint(tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["searches"]
    assert results.replay(0, restore=True)["same"]
    assert (results.download_checkpoint(tmp_path / "out") / "nested/count.txt").read_text() == "3"


def test_checkpoint_size_limit(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(checkpoint_files.MAX_BYTES + 1)
    with pytest.raises(InputError, match="2 GiB"):
        checkpoint_files.list_files(tmp_path)


def test_closure_replays_with_its_seed_and_detects_changes(tmp_path):
    def create_function(offset):
        return lambda params, trial: random.random() + np.random.random() + offset

    results = search_function(create_function(1), tmp_path, budget={"trials": 2})
    assert len({trial["score"] for trial in results.trials()}) == 2
    assert results.replay(1, model=create_function(1))["same"]
    with pytest.raises(InputError, match="pass it as `model=`"):
        results.replay(1)
    with pytest.raises(InputError, match="has changed"):
        results.replay(1, model=create_function(2))


def test_partial_is_not_confused_with_its_function(tmp_path):
    def train(params, trial, offset):
        return params["x"] + offset

    search_function(functools.partial(train, offset=1), tmp_path)
    assert len(resume_function(functools.partial(train, offset=1), tmp_path, 5).trials()) == 5
    with pytest.raises(InputError, match="has changed"):
        resume_function(functools.partial(train, offset=2), tmp_path)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"objective": {}}, "a training function needs one"),
        ({"model": lambda params: 1}, r"two arguments: \(params, trial\)"),
        ({"baseline": {"y": 1}}, "`space` has no such hyperparameter"),
        ({"space": {"x": [1, 2], "y": [1, 2]}, "baseline": {"x": 1}}, "Add y"),
        ({"resources": {"gpus": 1.5}}, "or an integer"),
        ({"resources": {"gpus": 1, "processes": 2}}, "a GPU of its own"),
        ({"generate": {"groups": 1}}, "only built-in models"),
        ({"model": "mfgcn", "objective": {}, "space": {}, "resources": {"gpus": 2}}, "one process"),
    ],
)
def test_invalid_configuration(tmp_path, overrides, expected):
    with pytest.raises(InputError, match=expected):
        load_config(build_function_config(compute_error) | overrides, RecordRepository(tmp_path))


def test_unpicklable_closure_is_refused(tmp_path):
    lock = threading.Lock()
    content = build_function_config(lambda params, trial: lock.locked())
    with pytest.raises(InputError, match="cannot be sent to a worker"):
        check_function(load_config(content, RecordRepository(tmp_path)), NO_DATASET)


def test_check_runs_one_epoch_and_grid_has_no_extra_trial(tmp_path):
    (tmp_path / "checked.py").write_text(
        "def train(p, trial):\n    print(1)\n    return 1 / p['x']"
    )
    content = build_function_config("checked:train", space={"x": [1, 2]}, sampler="grid", budget={})
    path = write_search_file(tmp_path / "s.yaml", content)
    summary = invoke_cli("check", path, "--json", "--estimate", "--store", tmp_path).json
    assert (summary["dry_run"], summary["baseline"], summary["trials"]) == (True, None, 2)
    assert summary["estimate"]["seconds"] > 0
    assert sorted(trial["score"] for trial in search_source(path, tmp_path).trials()) == [0.5, 1]
    error = invoke_cli("check", path, "--set", "baseline.x=0", "--store", tmp_path)
    assert (error.code, 'checked.py", line 3, in train' in error.err) == (2, True)


def test_time_budget_interrupts_trial_zero_even_without_a_checkpoint(tmp_path):
    def train(params, trial):
        for _ in range(trial.start_epoch, trial.max_epochs):
            trial.report({"error": 1})

    def expire_budget(attempt, result):
        time.sleep(max(0, attempt.run.deadline - time.time()))
        return result

    with pytest.raises(SearchFailedError, match="No trial finished in time"):
        search_function(train, tmp_path, expire_budget, budget={"epochs": 3, "time": 1})
    states = [trial["state"] for trial in tidetune.results("toy", store=tmp_path).trials()]
    assert states in (["interrupted"], [])  # a slow machine may start no trial


def test_closure_over_an_array_is_fingerprinted_by_content():
    def compute_fingerprints(values):
        def train(params, trial):
            return values.sum()

        return compute_code_fingerprints(get_model_name(train), train)

    values = np.arange(6.0).reshape(2, 3)
    assert compute_fingerprints(values) == compute_fingerprints(np.asfortranarray(values))
    assert compute_fingerprints(values) != compute_fingerprints(values + 1)
