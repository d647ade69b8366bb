"""Files written by release 0.2.0 must open, resume and predict the same values.

The fixtures were written in float32 by commit 7c6defd. Never regenerate them.
"""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch

import tidetune
from tests.runners import resume_in_process
from tidetune.core.messages import TrialSpec
from tidetune.search_spaces.task_spec import get_task_source
from tidetune.storage.datasets.reader import open_dataset
from tidetune.training.local_runner import LocalRunner

RELEASE = Path(__file__).parents[1] / "fixtures" / "release-0.2.0"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
TOLERANCE = 1e-3  # processors differ in their order of summation

pytestmark = pytest.mark.parametrize("model", EXPECTED)


@pytest.fixture
def release(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return shutil.copytree(RELEASE, tmp_path / "release")


@pytest.fixture
def dataset(release, model):
    return open_dataset(release / "datasets" / model)


def test_dataset_keeps_its_fingerprint(dataset, model):
    assert dataset.fingerprint == EXPECTED[model]["fingerprint"]


def test_finished_search_reports_its_recorded_result(release, model):
    best = tidetune.results(f"{model}-finished", store=release / "store").best()
    assert {key: best[key] for key in EXPECTED[model]["best"]} == EXPECTED[model]["best"]


def test_interrupted_search_resumes_from_saved_state(release, dataset, model):
    trained = []

    def record_trial(attempt, result):
        if isinstance(attempt.run, TrialSpec):
            trained.append(attempt.run.number)
        return result

    results = resume_in_process(
        f"{model}-interrupted", dataset, release / "store", intercept=record_trial
    )
    assert trained == [2]  # only the last epoch of the last trial
    scores = [trial["score"] for trial in results.trials()]
    assert scores == pytest.approx(EXPECTED[model]["scores"], rel=TOLERANCE)
    finished = tidetune.results(f"{model}-finished", store=release / "store")
    runs = {(run.trial, run.repeat): run.score for run in results.record.get_confirmations()}
    for run in finished.record.get_confirmations():
        assert runs[run.trial, run.repeat] == pytest.approx(run.score, rel=TOLERANCE)


def test_export_predicts_recorded_probabilities(release, dataset, model):
    predictions = tidetune.load(release / "exports" / model).predict(dataset.uri, split="test")
    expected_rows = EXPECTED[model]["predictions"]
    rows = json.loads(json.dumps(predictions[: len(expected_rows)].to_pylist(), default=str))
    assert rows == [pytest.approx(row, abs=1e-5) for row in expected_rows]


def test_seeded_losses_and_state_dict_keys_are_unchanged(dataset, model):
    expected = EXPECTED[model]
    trainer = LocalRunner(get_task_source(model).load_class(), dataset).create_trainer(
        expected["seeded_params"], 2, seed=3
    )
    for losses in expected["seeded_losses"]:
        metrics = trainer.run_epoch()
        assert [metrics["train_loss"], metrics["loss"]] == pytest.approx(losses, rel=TOLERANCE)
    keys = " ".join(trainer.evaluator.copy_weights())
    assert hashlib.sha256(keys.encode()).hexdigest() == expected["state_dict_sha256"]
