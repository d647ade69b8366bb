"""In-process end-to-end searches, with real training and a real record."""

import itertools
import random
from pathlib import Path

import pytest
from optuna.trial import TrialState

from tests.runners import SimulatedCrash, build_blob_config, resume_in_process, search_in_process
from tests.toys import Blobs
from tidetune.api.config_loader import load_recorded_config
from tidetune.api.results import Results
from tidetune.core import messages
from tidetune.core.errors import SearchFailedError
from tidetune.storage.record.repository import RecordRepository
from tidetune.tuning.sampler import Sampler

CONFIRM = {"finalists": 2, "seeds": 3}


def summarize_trials(results):
    keys = ("number", "state", "params", "score", "best_epoch", "epochs")
    return [{key: trial[key] for key in keys} for trial in results.trials()]


def list_checkpoints(store):
    return {path.parent.name for path in Path(store).glob("searches/*/*/*/manifest.json")}


def test_trial_states_are_recorded_and_only_completed_trials_win(blobs, tmp_path):
    content = build_blob_config(blobs, budget={"trials": 24}, keep=2, sampler="random")
    content["space"]["fault"] = ["none", "nan", "raise"]
    results = search_in_process(content, blobs, tmp_path, slots=2)
    trials = results.trials()
    states = {(trial["params"]["fault"], trial["state"]) for trial in trials}
    assert states == {
        ("none", "completed"),
        ("none", "pruned"),
        ("nan", "diverged"),
        ("raise", "failed"),
    }
    assert all("cannot be built" in t["error"] for t in trials if t["state"] == "failed")
    assert all(t["epochs"] == t["pruning"]["epoch"] < 6 for t in trials if t["state"] == "pruned")
    assert (trials[0]["state"], trials[0]["epochs"]) == ("completed", 6)
    completed = sorted(
        (t for t in trials if t["state"] == "completed"),
        key=lambda t: (-t["score"], t["metrics"]["loss"]),
    )
    assert results.best()["number"] == completed[0]["number"]
    assert list_checkpoints(tmp_path) == {f"trial-{trial['number']}" for trial in completed[:2]}
    assert [t for t in trials if t["checkpoint"]] == sorted(
        completed[:2], key=lambda t: t["number"]
    )
    for trial in completed:
        assert trial["score"] == max(epoch["accuracy"] for epoch in results.curve(trial["number"]))


def test_optuna_states_match_recorded_states(blobs, tmp_path):
    content = build_blob_config(blobs, budget={"trials": 12})
    content["space"]["fault"] = ["none", "nan"]
    record = search_in_process(content, blobs, tmp_path).record
    study = Sampler(load_recorded_config(record.get_search()), record.get_trials()).study
    assert [trial.state for trial in study.trials] == [
        TrialState.COMPLETE if row.state == "completed" else TrialState.PRUNED
        for row in record.get_trials()
    ]


def test_improvement_is_confirmed_before_test_evaluation(blobs, tmp_path):
    run_types = []

    def record_run_type(attempt, result):
        run_types.append(type(attempt.run))
        return result

    results = search_in_process(
        build_blob_config(blobs, confirm=CONFIRM), blobs, tmp_path, intercept=record_run_type
    )
    best = results.best()
    assert [run_type for run_type, _ in itertools.groupby(run_types)] == [
        messages.TrialSpec,
        messages.ConfirmationSpec,
        messages.HoldoutSpec,
    ]
    assert (best["verdict"], len(results.trials()), run_types.count(messages.HoldoutSpec)) == (
        "better",
        8,
        1,
    )
    (winner,) = (f for f in best["confirmation"]["finalists"] if f["number"] == best["number"])
    assert 0 < winner["low"] < winner["difference"] < winner["high"]
    low, high = best["test_intervals"]["accuracy"]
    assert best["baseline"]["test"]["accuracy"] < low < best["test"]["accuracy"] < high
    assert results.score()["accuracy"] == best["score"]
    assert results.score(split="test") == best["test"]
    assert (best["importances"], best["effects"]["reason"][:14]) == ({}, "Too few trials")


def test_extension_keeps_earlier_winner_as_finalist(blobs, tmp_path):
    content = build_blob_config(blobs, confirm={"finalists": 1}, keep=1, budget={"trials": 4})
    winner = search_in_process(content | {"stopping": False}, blobs, tmp_path).best()["number"]

    def overrate_new_trials(attempt, result):
        """New trials rank first by chance, and are no better than the baseline when retrained."""
        if isinstance(result, messages.TrialResult):
            result.last_epoch.best_metrics["accuracy"] = 1.0
        elif isinstance(result, messages.ConfirmationResult) and attempt.run.number >= 4:
            result.score, result.resampled = 0.0, [0.0] * len(result.resampled)
        return result

    results = resume_in_process("toy", blobs, tmp_path, trials=6, intercept=overrate_new_trials)
    best = results.best()
    assert results.trials(ranked=True)[0]["number"] >= 4
    assert (best["number"], best["verdict"]) == (winner, "better")
    assert results.score()["accuracy"] == best["score"]
    assert "extended" in best["confirmation"]["reason"]


def test_loss_objective_is_minimized(blobs, tmp_path):
    content = build_blob_config(blobs, confirm=CONFIRM, objective={"loss": "min"})
    best = search_in_process(content, blobs, tmp_path).best()
    assert best["verdict"] == "better"
    assert best["score"] < best["baseline"]["score"]
    assert min(finalist["high"] for finalist in best["confirmation"]["finalists"]) < 0
    assert (
        best["test_intervals"]["loss"][0] < best["test"]["loss"] < best["test_intervals"]["loss"][1]
    )


def test_replay_reproduces_concurrent_trials(blobs, tmp_path):
    results = search_in_process(build_blob_config(blobs), blobs, tmp_path, slots=3)
    assert {trial["state"] for trial in results.trials()} == {"completed", "pruned"}
    assert all(results.replay(number)["same"] for number in range(8))


@pytest.mark.parametrize("seed", range(3))
def test_resumed_search_matches_uninterrupted_search(blobs, tmp_path, seed):
    content = build_blob_config(
        blobs, budget={"trials": 10}, confirm=CONFIRM, save_every=seed % 2 * 99
    )
    expected = search_in_process(content, blobs, tmp_path / "expected")
    rng, store = random.Random(seed), tmp_path / "resumed"

    def crash_randomly(_, result):
        if rng.random() < 0.08:
            raise SimulatedCrash
        return result

    with pytest.raises(SimulatedCrash):
        search_in_process(content, blobs, store, intercept=crash_randomly)
    for _ in range(100):
        try:
            resumed = resume_in_process("toy", blobs, store, intercept=crash_randomly)
            break
        except SimulatedCrash:
            continue
    assert summarize_trials(resumed) == summarize_trials(expected)
    for key in ("number", "confirmation", "test"):
        assert resumed.best()[key] == expected.best()[key]
    assert list_checkpoints(store) == list_checkpoints(tmp_path / "expected")
    assert not (store / "searches/toy/resume").exists()


def test_interrupted_trial_resumes_from_last_saved_epoch(blobs, tmp_path):
    epochs = []

    def crash_at_epoch_4(_, result):
        if isinstance(result, messages.EpochResult):
            epochs.append(result.epoch.epoch)
            if epochs == [1, 2, 3, 4]:
                raise SimulatedCrash
        return result

    with pytest.raises(SimulatedCrash):
        search_in_process(
            build_blob_config(blobs, budget={"trials": 1}, save_every=0),
            blobs,
            tmp_path,
            intercept=crash_at_epoch_4,
        )
    assert RecordRepository(tmp_path).open("toy").get_trials()[0].state == "interrupted"
    resume_in_process("toy", blobs, tmp_path, intercept=crash_at_epoch_4)
    assert epochs == [1, 2, 3, 4, 4, 5]


def test_extending_budget_preserves_finished_trials(blobs, tmp_path):
    before = summarize_trials(search_in_process(build_blob_config(blobs, keep=1), blobs, tmp_path))
    extended = resume_in_process("toy", blobs, tmp_path, trials=14)
    assert (summarize_trials(extended)[:8], len(extended.trials())) == (before, 14)
    assert list_checkpoints(tmp_path) == {f"trial-{extended.best()['number']}"}
    assert extended.best()["baseline"]["test"]


def test_time_budget_interrupts_trials_except_baseline(blobs, tmp_path):
    content = build_blob_config(blobs, budget={"trials": 2, "time": "0.3s"}, stopping=False)
    content["space"]["pause"] = 0.1
    results = search_in_process(content, blobs, tmp_path, slots=2)
    assert [trial["state"] for trial in results.trials()] == ["completed", "interrupted"]
    for _ in range(6):
        results = resume_in_process("toy", blobs, tmp_path)
    assert results.trials()[1]["state"] == "completed"


def test_worker_failure_consumes_no_budget(blobs, tmp_path):
    lost = set()

    def fail_worker_once(attempt, result):
        if isinstance(attempt.run, messages.TrialSpec) and attempt.run.number not in lost:
            lost.add(attempt.run.number)
            return messages.Failure("lost", "the node went away")
        return result

    retried = search_in_process(
        build_blob_config(blobs), blobs, tmp_path / "a", intercept=fail_worker_once
    )
    assert summarize_trials(retried) == summarize_trials(
        search_in_process(build_blob_config(blobs), blobs, tmp_path / "b")
    )


def test_out_of_memory_retries_exclusively_then_fails(blobs, tmp_path):
    def fail_if_colocated(attempt, result):
        is_colocated = getattr(attempt.run, "number", None) == 1 and not attempt.exclusive
        return messages.Failure("memory", "MemoryError") if is_colocated else result

    space = {"fault": ["none", "memory"], "width": 8}
    content = build_blob_config(blobs, space=space, sampler="grid", budget={})
    trials = search_in_process(
        content, blobs, tmp_path, slots=2, intercept=fail_if_colocated
    ).trials()
    assert [trial["state"] for trial in trials] == ["completed", "completed", "failed"]
    assert trials[2]["error"].startswith("Too large")


def test_search_aborts_when_all_trials_fail(blobs, tmp_path):
    content = build_blob_config(blobs, budget={"trials": 50}, baseline={"fault": "raise"})
    content["space"]["fault"] = "raise"
    with pytest.raises(SearchFailedError, match="first error, in trial 0: ValueError"):
        search_in_process(content, blobs, tmp_path)
    record = RecordRepository(tmp_path).open("toy")
    assert (len(record.get_trials()), record.get_search().state) == (4, "failed")


def test_infeasible_baseline_is_compared_but_cannot_win(blobs, tmp_path):
    content = build_blob_config(
        blobs, constraints=["width < 4"], baseline={"width": 64, "lr": 0.03}
    )
    best = search_in_process(content | {"stopping": False}, blobs, tmp_path).best()
    assert best["params"]["width"] < 4
    assert best["baseline"]["score"] > best["score"]


def test_start_from_enqueues_previous_best_params(blobs, tmp_path):
    best = search_in_process(build_blob_config(blobs), blobs, tmp_path).best()
    content = build_blob_config(blobs, name="next", start_from="toy", budget={"trials": 2})
    assert search_in_process(content, blobs, tmp_path).trials()[1]["params"] == best["params"]


def compute_pareto_front(trials, cost):
    points = [
        (t["number"], t["score"], -t["metrics"][cost]) for t in trials if t["state"] == "completed"
    ]
    return [
        number
        for number, *values in points
        if not any(
            other != values and other[0] >= values[0] and other[1] >= values[1]
            for _, *other in points
        )
    ]


@pytest.mark.parametrize("cost", ["parameters", "latency_ms"])
def test_multi_objective_search_prunes_and_returns_pareto_front(blobs, tmp_path, cost):
    content = build_blob_config(
        blobs, objective={cost: "min", "accuracy": "max"}, budget={"trials": 20}
    )
    results = search_in_process(content | {"model": Blobs}, blobs, tmp_path, slots=2)
    front = results.best()["pareto"]
    assert [trial["number"] for trial in front] == compute_pareto_front(results.trials(), cost)
    assert all(trial["checkpoint"] for trial in front)
    assert any(trial["state"] == "pruned" for trial in results.trials())


def test_maft_pareto_front_matches_brute_force(tmp_path):
    from tidetune.maritime.maft.generate import generate_dataset

    dataset = generate_dataset(tmp_path / "data", groups=40, image_size=32, workers=1)
    space = {"layers": [1, 2], "width": [16, 32, 64], "heads": [2, 4], "lr": {"log": [1e-3, 1e-2]}}
    content = {
        "model": "maft",
        "objective": {"macro_f1": "max", "parameters": "min"},
        "space": space | {"encoders": "frozen", "pretrained": False},
        "baseline": {"layers": 1},
        "budget": {"trials": 10, "epochs": 4},
        "confirm": False,
    }
    results = search_in_process(content, dataset, tmp_path)
    front = [trial["number"] for trial in results.best()["pareto"]]
    assert front == compute_pareto_front(results.trials(), "parameters")
    assert len(front) > 1


def test_corrupt_checkpoint_is_reported_and_restorable(blobs, tmp_path):
    results = search_in_process(build_blob_config(blobs), blobs, tmp_path)
    best = results.best()
    Path(best["checkpoint"], "weights.safetensors").write_bytes(b"rot")
    with pytest.raises(Exception, match=f"trial-{best['number']} is corrupted"):
        results.load()
    assert results.best() == best
    results.replay(best["number"], restore=True)
    assert results.score()["accuracy"] == best["score"]


def test_checkpoints_load_from_moved_store(blobs, tmp_path):
    search_in_process(build_blob_config(blobs, budget={"trials": 2}), blobs, tmp_path / "old")
    (tmp_path / "old").rename(tmp_path / "new")
    moved = Results(RecordRepository(tmp_path / "new"), "toy")
    assert Path(moved.best()["checkpoint"], "weights.safetensors").is_file()
    assert moved.score()["accuracy"] == moved.best()["score"]
