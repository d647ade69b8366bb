"""Structured values, through a whole search and its record."""

import json
from typing import ClassVar

import pytest

from tests.runners import build_blob_config, invoke_cli, resume_in_process, search_in_process
from tests.toys import Blobs
from tidetune.integrations.optuna_study import create_study_from_record

VALUES = [None, 1, 1.0, True, [64, 1.0], {"size": 1e-5, "a": [None]}]


class AnyValueTask(Blobs):
    settings: ClassVar = Blobs.settings | {"x": None}
    view_settings = ("x",)

    def build(self, settings):
        if isinstance(settings["x"], list):
            settings["x"].append(0)
        return super().build(settings)


@pytest.mark.parametrize("is_postgres", [False, True])
def test_values_keep_their_type_in_the_record(blobs, tmp_path, request, is_postgres):
    db = request.getfixturevalue("database") if is_postgres else None
    content = build_blob_config(
        blobs,
        model=f"{__name__}:AnyValueTask",
        space={"x": VALUES},
        budget={"trials": 4, "epochs": 1},
    )
    search_in_process(content, blobs, tmp_path, db)
    results = resume_in_process("toy", blobs, tmp_path, db, trials=9)
    expected = sorted(json.dumps(value, sort_keys=True) for value in VALUES)
    options = ("--store", tmp_path, *(("--db", db) if db else ()))
    trials = invoke_cli("trials", "toy", "--json", *options).json
    assert sorted(json.dumps(row["params"]["x"], sort_keys=True) for row in trials) == expected
    study = create_study_from_record(results.record)
    assert sorted(trial.params["x"] for trial in study.trials) == expected
    assert invoke_cli("best", "toy", *options).code == 0
    results.export(tmp_path / "model", number=results.best()["number"])
    exported = json.loads((tmp_path / "model/export.json").read_text())["settings"]["x"]
    assert json.dumps(exported, sort_keys=True) == json.dumps(
        results.best()["params"]["x"], sort_keys=True
    )
