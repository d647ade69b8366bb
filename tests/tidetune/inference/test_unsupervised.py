"""A task with `targets = ()` exports, predicts and scores."""

from typing import ClassVar

import pytest

from tests.tidetune.inference.helpers import export_one_trial
from tests.toys import Blobs


class UnsupervisedTask(Blobs):
    metrics: ClassVar = {"energy": "min"}
    targets = ()

    def loss(self, outputs, batch, settings):
        return outputs.square().mean()

    def score(self, outputs, rows, fitted):
        return {"energy": (outputs**2).mean()}


@pytest.fixture(scope="module")
def exported(blobs, tmp_path_factory):
    directory = tmp_path_factory.mktemp("unsupervised")
    return export_one_trial(directory, f"{__name__}:UnsupervisedTask", blobs, 1, width=4)


def test_export_has_model_card_and_onnx(exported, tmp_path):
    summary = exported.results.export(tmp_path / "model", onnx=True)
    assert summary["origin"]["onnx"]["output"] == "outputs"
    assert "| energy |" in (tmp_path / "model" / "README.md").read_text()


def test_export_predicts_and_scores(exported):
    model, rows = exported.load_model(), exported.test_rows
    assert model.predict(rows)["prediction_0"].drop_null().length() == len(rows)
    expected = exported.summary["scores"]["test"]["energy"]
    assert model.score(exported.dataset.uri, "test")["energy"] == pytest.approx(expected)
