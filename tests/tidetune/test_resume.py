"""Resuming after edits to the code or the search file, retries, and checkpoint identity."""

import importlib
import shutil
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from tests.runners import (
    build_blob_config,
    commit_state,
    create_worker,
    run_controller,
    search_in_process,
    write_search_file,
)
from tests.tidetune.functions.helpers import build_function_config, search_source
from tidetune import compare_trials
from tidetune.api import search as search_api
from tidetune.cluster.scheduling.search_controller import SearchController
from tidetune.core import messages
from tidetune.core.errors import InputError, SearchFailedError
from tidetune.core.observer import Observer
from tidetune.core.utils.code_fingerprint import compute_code_fingerprints
from tidetune.storage.checkpoints import CheckpointStore, CorruptCheckpointError
from tidetune.storage.record.repository import RecordRepository
from tidetune.training.run_context import RunContext

BUDGET = {"trials": 2, "epochs": 1}
TASK = """
from tests.runners import commit_state
from tests.toys import Blobs
class Task(Blobs):
    def build(self, settings):
        from .layers import EXTRA_WIDTH
        return super().build(settings | {"width": settings["width"] + EXTRA_WIDTH})
"""
SCRIPT = """
WIDTH = 4
CALLS = []
def get_width():
    CALLS.append(1)
    return WIDTH
class Task:
    rate: float = 0.5
    def build(self):
        trials = get_width()
        return trials
trials = 8
"""


@pytest.fixture
def resume(tmp_path, monkeypatch):
    """`tidetune.resume` without Ray. Returns the results and the observer's messages."""

    def prepare_cluster(config, dataset, observer):
        def run_search(lease, store):
            context = RunContext(config, dataset, store)
            controller = SearchController(context, lease.record, observer)
            run_controller(controller, create_worker(context))
            controller.close()

        return nullcontext(SimpleNamespace(run_search=run_search, check_store=lambda store: None))

    def resume_search(**options):
        observer, lines = Observer(), []
        observer.say = lines.append
        return search_api.resume("toy", store=tmp_path, observer=observer, **options), str(lines)

    monkeypatch.setattr(search_api, "prepare_cluster", prepare_cluster)
    monkeypatch.setattr(search_api, "store_report", lambda *_: None)
    return resume_search


@pytest.fixture
def write_layers(tmp_path, monkeypatch):
    def write_module(source):
        (tmp_path / "user_code/layers.py").write_text(source)
        for name in ("user_code", "user_code.task", "user_code.layers"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    (tmp_path / "user_code").mkdir()
    (tmp_path / "user_code/task.py").write_text(TASK)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return write_module


def test_edited_code_is_refused_until_accepted(blobs, tmp_path, resume, write_layers):
    write_layers("EXTRA_WIDTH = 0")
    content = build_blob_config(blobs, model="user_code.task:Task", budget=BUDGET)
    results = search_in_process(content, blobs, tmp_path)
    write_layers('"""Docstring."""\nEXTRA_WIDTH = (0)  # comment\n')
    resume()
    write_layers("EXTRA_WIDTH = 1")
    with pytest.raises(InputError, match="is a different model"):
        resume(accept_code_change=True)
    write_layers("EXTRA_WIDTH = 0\nUNUSED = 1")
    for use_code in (
        lambda: resume(retry_failed=True),
        lambda: results.replay(0),
        lambda: results.export(tmp_path / "model"),
        results.load,
    ):
        with pytest.raises(InputError, match=r"code of toy has changed: user_code\.layers is"):
            use_code()
    resume(accept_code_change=True)
    assert results.best()["search"]["code_changes"][0]["modules"] == ["user_code.layers"]
    assert results.replay(0)["same"]


def test_repair_restarts_a_search_without_scores(blobs, tmp_path, resume, write_layers):
    write_layers("EXTRA_WIDTH = None")
    content = build_blob_config(blobs, model="user_code.task:Task", budget=BUDGET)
    with pytest.raises(SearchFailedError):
        search_in_process(content, blobs, tmp_path)
    write_layers("EXTRA_WIDTH = 0")
    assert resume()[0].summary()["trials"] == {"completed": 2}


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("trials = 8", "trials = 9", True),
        ("class Task:", '# comment\nclass Task:\n    """Docstring."""', True),
        ("WIDTH = 4", "WIDTH = 5", False),
        ("return WIDTH", "return -WIDTH", False),
        ("0.5", "0.25", False),
    ],
)
def test_script_fingerprint_covers_only_the_task(tmp_path, old, new, is_same):
    fingerprints = []
    for name, source in (("a.py", SCRIPT), ("b.py", SCRIPT.replace(old, new))):
        (tmp_path / name).write_text(source)
        namespace = {"__name__": "__main__"}
        exec(compile(source, tmp_path / name, "exec"), namespace)
        fingerprints.append(compute_code_fingerprints("__main__:Task", namespace["Task"]))
        namespace["Task"]().build()
        assert compute_code_fingerprints("__main__:Task", namespace["Task"]) == fingerprints[-1]
    assert (fingerprints[0] == fingerprints[1]) == is_same


def test_retry_failed_reruns_trials_and_confirmations(blobs, tmp_path, resume):
    def inject_failure(attempt, result):
        run = attempt.run
        if (isinstance(result, messages.TrialResult) and run.number == 2) or (
            isinstance(result, messages.ConfirmationResult) and (run.number, run.repeat) == (1, 0)
        ):
            return messages.Failure("raised", "missing file")
        return result

    confirm = {"seeds": 2, "max_seeds": 2}
    content = build_blob_config(
        blobs, budget={"trials": 3, "epochs": 2}, confirm=confirm, stopping=False
    )
    results = search_in_process(content, blobs, tmp_path, intercept=inject_failure)
    assert any(run.score is None for run in results.record.get_confirmations())
    assert resume()[0].summary()["trials"] == {"completed": 2, "failed": 1}
    resume(retry_failed=True)
    assert results.summary()["trials"] == {"completed": 3}
    assert all(run.score is not None for run in results.record.get_confirmations())
    assert results.replay(2)["same"]


@pytest.mark.parametrize("is_legacy", [False, True])
def test_file_edits_are_applied_or_refused(blobs, tmp_path, resume, is_legacy):
    content = build_blob_config(blobs, budget=BUDGET, confirm={"finalists": 1})
    path = write_search_file(tmp_path / "s.yaml", content)
    row = search_in_process(path, blobs, tmp_path).record.get_search()
    if is_legacy:
        keys = ("model", "space", "constraints", "objective", "baseline")
        origin = {key: row.origin[key] for key in ("file", "overrides", "folders", "defaults")}
        RecordRepository(tmp_path).acquire_writer(
            "toy",
            origin=origin | {"written": {key: content.get(key) for key in keys}},
            spec=row.spec | {"confirm": {"finalists": 1, "seeds": 5}},
        )
    for key, edit in {
        "seed": {"seed": 1},
        "confirm": {"confirm": False},
        "confirm.seeds": {"confirm": {"finalists": 1, "seeds": 4}},
        "sampler": {"sampler": "grid"},
        "start_from": {"start_from": [{"width": 3}]},
    }.items():
        write_search_file(path, content | edit)
        with pytest.raises(InputError, match=rf"has changed:.* {key} in "):
            resume()
    assert "Applying" not in resume(as_recorded=True)[1]
    write_search_file(
        path, content | {"keep": 1, "stopping": False, "budget": BUDGET | {"trials": 3}}
    )
    results, output = resume()
    spec = results.record.get_search().spec
    assert (spec["keep"], spec["stopping"], len(results.trials())) == (1, None, 3 - is_legacy)
    assert all(key in output for key in ("keep: 1", "stopping", "budget.trials"))
    assert "Applying" not in resume()[1]


@pytest.mark.parametrize("source", ["trial", "search"])
def test_foreign_checkpoint_is_refused_and_restorable(blobs, tmp_path, source):
    content = build_blob_config(blobs, budget=BUDGET)
    results = search_in_process(content, blobs, tmp_path / "own")
    search_in_process(content | {"seed": 1}, blobs, tmp_path / "other")
    directory = "searches/toy/checkpoints"
    store, number = ("own", 0) if source == "trial" else ("other", 1)
    target = tmp_path / "own" / directory / "trial-1"
    shutil.copytree(tmp_path / store / directory / f"trial-{number}", target, dirs_exist_ok=True)
    for read in (results.load, results.score, lambda n: results.export(tmp_path / "m", number=n)):
        with pytest.raises(CorruptCheckpointError, match="another trial or search"):
            read(1)
    results.replay(1, restore=True)
    assert results.score(1)["accuracy"] == results.trials()[1]["score"]


def test_foreign_resume_state_is_discarded(tmp_path):
    store = RecordRepository(tmp_path).store
    checkpoints = CheckpointStore(store, "s", "first")
    commit_state(checkpoints, 1, b"state")
    store.put("searches/s/resume/trial-2.state", store.get("searches/s/resume/trial-1.state"))
    assert (checkpoints.load_state(1), checkpoints.load_state(2)) == (b"state", None)
    assert CheckpointStore(store, "s", "second").load_state(1) is None


@pytest.mark.parametrize("sampler", ["tpe", "grid"])
def test_widened_space_keeps_trials_and_baseline(blobs, tmp_path, resume, sampler):
    content = build_blob_config(
        blobs, space={"width": [4, 8], "pause": 0.001}, budget={"epochs": 1}, sampler=sampler
    )
    path = write_search_file(tmp_path / "s.yaml", content)
    results = search_in_process(path, blobs, tmp_path)
    before = [(row["params"], row["score"]) for row in results.trials()]
    write_search_file(path, content | {"space": {"width": [4, 16], "pause": 0.001}})
    with pytest.raises(InputError, match=r"space\.width in .* can only be widened"):
        resume()
    write_search_file(path, content | {"space": {"width": [4, 8, 0], "pause": 0.001}})
    with pytest.raises(InputError, match=r"s\.yaml:1: space\.width\[2\]"):
        resume()
    space = {"width": [4, 8, 16], "pause": [0.001, 0]}
    write_search_file(path, content | {"space": space})
    assert "Applying space.width: [4, 8, 16]" in resume()[1]
    after = [(row["params"], row["score"]) for row in results.trials()]
    assert after[:2] == before
    assert len({(params["width"], params["pause"]) for params, _ in after}) == len(after) == 6
    row = results.record.get_search()
    assert (row.searched, row.spec["baseline"]) == (["width", "pause"], {"pause": 0.001})
    assert "Applying" not in resume()[1]


def test_added_epochs_retrain_baseline_and_repeat_top_trials(blobs, tmp_path, resume):
    confirm = {"finalists": 1, "seeds": 2, "max_seeds": 2}
    content = build_blob_config(blobs, budget={"trials": 4, "epochs": 2}, confirm=confirm, keep=1)
    path = write_search_file(tmp_path / "s.yaml", content)
    results = search_in_process(path, blobs, tmp_path)
    before = results.record.get_trials()
    (top,) = (row for row in before[1:] if row.checkpoint)
    write_search_file(path, content | {"budget": {"trials": 4, "epochs": 1}})
    with pytest.raises(InputError, match="epochs can only be added"):
        resume()
    write_search_file(path, content | {"budget": {"trials": 4, "epochs": 4}})
    assert f"new trials repeat [{top.number}]" in resume()[1]
    baseline, *shorter, repeat, old_baseline = results.record.get_trials()
    assert (old_baseline.score, len(results.curve(5))) == (before[0].score, 2)
    for old, new in ((before[0], old_baseline), (top, shorter[top.number - 1])):
        assert results.score(new.number)["loss"] == pytest.approx(old.metrics["loss"])
    assert [(row.score, row.epochs, row.merit) for row in shorter] == [
        (row.score, 2, None) for row in before[1:]
    ]
    assert (baseline.epochs, repeat.epochs, repeat.params) == (4, 4, top.params)
    assert {run.trial for run in results.record.get_confirmations()} == {0, 4}
    assert results.best()["number"] in (0, 4)
    assert "stricter test" in results.best()["confirmation"]["reason"]
    assert all(results.replay(number)["same"] for number in (0, top.number, 4, 5))
    assert "Adding epochs" not in resume()[1]
    assert len(results.trials()) == 6
    assert all(results.trials()[number]["checkpoint"] for number in (top.number, 5))


def test_searches_on_the_same_data_get_a_paired_test_interval(blobs, tmp_path):
    first, second = (
        search_in_process(
            build_blob_config(blobs, name=name, budget=BUDGET, seed=seed), blobs, tmp_path
        )
        for seed, name in enumerate("ab")
    )
    (pair,) = compare_trials(first, second)["paired"]
    assert pair["low"] < pair["difference"] < pair["high"]
    assert pair["groups"] == blobs.groups["test"]


def test_function_without_a_baseline_gains_epochs_and_a_wider_range(tmp_path, resume):
    model = "tests.tidetune.functions.test_trials:count_epochs"
    content = build_function_config(model, budget={"trials": 4, "epochs": 2}, confirm=True)
    results = search_source(write_search_file(tmp_path / "s.yaml", content), tmp_path)
    kept = [row["number"] for row in results.trials() if row["checkpoint"]]
    content |= {"budget": {"trials": 9, "epochs": 3}, "space": {"x": {"float": [-9, 4]}}}
    write_search_file(tmp_path / "s.yaml", content)
    best = resume()[0].best()
    assert (best["epochs"], best["baseline"], len(results.trials())) == (3, None, 9)
    assert best["confirmation"]["reference"] >= 4
    for number in kept:
        directory = results.download_checkpoint(tmp_path / str(number), number)
        assert (directory / "nested/count.txt").read_text() == "2"
