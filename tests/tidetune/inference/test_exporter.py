import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import tidetune
from tests.runners import invoke_cli
from tests.tidetune.inference import tasks
from tests.tidetune.inference.helpers import export_one_trial
from tests.toys import Blobs, generate_blob_tables
from tidetune.inference.model_card import describe_test_scores
from tidetune.maritime.mfgcn.task import compute_probabilities
from tidetune.storage.exports import MODEL_CARD, read_export, write_export


def test_relocated_export_reproduces_test_scores(any_export, tmp_path):
    directory = shutil.copytree(any_export.directory, tmp_path / "moved")
    model = tidetune.load(directory, task=any_export.summary["model"])
    expected = any_export.results.best()["test"]
    assert model.score(any_export.dataset.uri, "test") == pytest.approx(expected, rel=1e-5)
    card = (directory / MODEL_CARD).read_text()
    assert "gives the test scores that the search reported" in card
    assert any_export.dataset.fingerprint in card and "ECE after" in card
    assert str(any_export.store) not in card + (directory / "export.json").read_text()


def test_frozen_export_loads_without_ray_record_or_hub(frozen_export, tmp_path):
    script = (
        "import sys, tidetune\n"
        "print(tidetune.load(sys.argv[1]).score(sys.argv[2], 'test')['loss'])\n"
        "assert not {'ray', 'sqlalchemy', 'optuna', 'boto3', 'huggingface_hub'} & set(sys.modules)"
    )
    stdout = subprocess.check_output(
        [sys.executable, "-c", script, frozen_export.directory, frozen_export.dataset.uri],
        cwd=tmp_path,
        env=os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"},
    )
    assert float(stdout) == pytest.approx(frozen_export.results.best()["test"]["loss"], rel=1e-3)


def test_score_mismatch_is_reported(custom_export):
    export = custom_export.load_model().export
    changed = replace(export, scores=export.scores | {"test": {"accuracy": 0.125, "loss": 1.0}})
    assert "test accuracy is 0.125, and the search reported" in describe_test_scores(changed)


def test_temperature_depends_only_on_validation_split(tmp_path):
    def fit_temperature(flipped_split):
        tables = (
            (split, rows.set_column(2, "label", pa.array(1 - rows["label"].to_numpy())))
            if split == flipped_split
            else (split, rows)
            for split, rows in generate_blob_tables(100)
        )
        dataset = tidetune.write_dataset(tmp_path / flipped_split, "blobs", tables, {"features": 8})
        export = export_one_trial(
            tmp_path / flipped_split, "tests.toys:Blobs", dataset, 1, lr=0.1, width=32
        )
        return export.summary["temperature"]

    assert fit_temperature("test") == fit_temperature("none") != fit_temperature("validation")


def test_calibration_preserves_alarms(mfgcn_export):
    model = mfgcn_export.load_model()
    samples = model.samples(mfgcn_export.test_rows)
    before = compute_probabilities(model.outputs(samples)) > [
        *model.export.fitted["alarm_thresholds"].values()
    ]
    after = model.probabilities(samples) > [model.thresholds[task] for task in model.classes]
    assert abs(model.temperature - 1) > 0.01 and 0 < before.mean() < 1
    assert np.array_equal(before, after)


def test_refit_trains_on_train_and_validation_until_best_epoch(blobs, tmp_path):
    original = export_one_trial(
        tmp_path, f"{tasks.__name__}:RowLoggingTask", blobs, 12, width=32, lr=0.3
    )
    epochs = original.results.best()["best_epoch"]
    assert epochs < 12
    tasks.RowLoggingTask.trained_ids.clear()
    out = tmp_path / "refit"
    refit = invoke_cli(
        "export", "one", "--out", out, "--refit", "--json", "--store", original.store
    ).json
    ids = pa.concat_tables([*blobs.iter_tables("train"), *blobs.iter_tables("validation")])["id"]
    assert Counter(tasks.RowLoggingTask.trained_ids) == dict.fromkeys(ids.to_pylist(), epochs)
    assert refit["temperature"] == original.summary["temperature"]
    scores = tidetune.load(out, task=tasks.RowLoggingTask).score(blobs.uri, "test")
    assert scores == refit["scores"]["test"] != original.summary["scores"]["test"]
    card = (out / MODEL_CARD).read_text()
    assert "were refitted" in card and "carried over" in card and "gives the test" not in card


def test_refit_recomputes_scaling_and_preserves_thresholds(mfgcn_export, tmp_path):
    mfgcn_export.results.export(tmp_path / "refit", refit=True)
    before, after = mfgcn_export.load_model(), tidetune.load(tmp_path / "refit")
    assert after.thresholds == before.thresholds
    assert not after.module.mean.equal(before.module.mean)


def test_load_never_imports_module_named_in_manifest(custom_export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "untrusted_module.py").write_text("open('imported', 'w').close()")
    export, files = read_export(custom_export.directory)
    write_export("model", replace(export, model="untrusted_module:Task"), files)
    message = invoke_cli(
        "predict", "model", custom_export.dataset.uri, "--out", "out.csv"
    ).expect_error()
    assert "--task untrusted_module:Task" in message
    assert tidetune.load("model", task=Blobs).kind == "untrusted_module:Task"
    assert not (tmp_path / "imported").exists()


def test_load_rejects_wrong_task_or_device(custom_export):
    with pytest.raises(
        tidetune.InputError, match="do not fit the model that RegressionTask builds"
    ):
        tidetune.load(custom_export.directory, task=tasks.RegressionTask)
    with pytest.raises(tidetune.InputError, match="no device 'abacus'"):
        custom_export.load_model(device="abacus")


def test_missing_hyperparameter_uses_default(mfgcn_export, tmp_path):
    export, files = read_export(mfgcn_export.directory)
    params = {name: value for name, value in export.settings.items() if name != "pooling"}
    write_export(tmp_path / "older", replace(export, settings=params), files)
    assert tidetune.load(tmp_path / "older").settings == export.settings


def test_export_rejects_undeclared_output_kind(blobs, tmp_path):
    with pytest.raises(tidetune.InputError, match="do not fit its output_kind"):
        export_one_trial(tmp_path, f"{tasks.__name__}:UndeclaredOutputTask", blobs, 1, lr=0.01)
    assert os.listdir(tmp_path) == ["store"]


def test_export_command_lists_files_and_rejects_invalid_input(custom_export, tmp_path):
    def run_export(*options, name="one"):
        return invoke_cli(
            "export", name, "--out", tmp_path / "out", "--store", custom_export.store, *options
        )

    assert "other" in run_export(name="other").expect_error()
    assert "no trial 5" in run_export("--trial", 5).expect_error()
    assert "--task tests.toys:Blobs" in run_export().out
    assert "--overwrite" in run_export().expect_error()
    summary = run_export("--overwrite", "--json").json
    assert summary["files"] == sorted(os.listdir(tmp_path / "out"))
    assert json.loads((tmp_path / "out/export.json").read_text())["scores"] == summary["scores"]
