import csv
import json
import os
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import average_precision_score, f1_score

import tidetune
from tests.runners import invoke_cli
from tests.tidetune.inference import tasks
from tests.tidetune.inference.helpers import export_one_trial
from tidetune.storage.datasets.plain_parquet import open_or_import_dataset
from tidetune.storage.datasets.reader import MANIFEST, Dataset
from tidetune.storage.stores import open_store


def run_predict(export, data, out, *options):
    task = "--task", export.summary["model"]
    return invoke_cli("predict", export.directory, data, "--out", out, *task, *options)


def copy_with_info(dataset, directory, **changes):
    shutil.copytree(dataset.uri, directory)
    manifest = json.loads((directory / MANIFEST).read_text())
    manifest["info"] |= changes
    (directory / MANIFEST).write_text(json.dumps(manifest))
    return directory


def replace_column(rows, name, values):
    return rows.drop_columns(name).append_column(name, pa.array(values))


@pytest.mark.parametrize("name", ["frozen_export", "finetuned_export", "custom_export"])
def test_csv_reproduces_test_accuracy(name, request, tmp_path):
    export, out = request.getfixturevalue(name), tmp_path / "new/predictions.csv"
    summary = run_predict(export, export.dataset.uri, out, "--split", "test", "--json").json
    rows = list(csv.DictReader(out.read_text().splitlines()))
    assert summary["rows"] == len(rows) == export.dataset.count_rows("test")
    assert summary["predictions"] == Counter(row["prediction"] for row in rows)
    accuracy = np.mean([row["prediction"] == row["label"] for row in rows])
    assert accuracy == pytest.approx(export.results.best()["test"]["accuracy"])
    source = pa.concat_tables(export.dataset.iter_tables("test")).to_pylist()
    for row in rows:
        probabilities = [float(row[f"probability_{name}"]) for name in export.summary["classes"]]
        assert sum(probabilities) == pytest.approx(1)
        assert row["confidence"] == row[f"probability_{row['prediction']}"]
        assert float(row["confidence"]) == max(probabilities)
        assert row["group"] == source[int(row["row"])]["group"]


def test_mfgcn_per_instant_rows_reproduce_test_scores(mfgcn_export, tmp_path):
    assert (
        run_predict(
            mfgcn_export, mfgcn_export.dataset.uri, tmp_path / "a.parquet", "--split", "test"
        ).code
        == 0
    )
    table, expected = pq.read_table(tmp_path / "a.parquet"), mfgcn_export.results.best()["test"]
    classes, segments = mfgcn_export.summary["classes"], mfgcn_export.test_rows.to_pylist()
    for task in classes:
        targets, scores, alarm = (
            table[f"{n}_{task}"].to_numpy() for n in ("label", "probability", "alarm")
        )
        assert average_precision_score(targets, scores) == pytest.approx(expected[f"ap_{task}"])
        assert f1_score(targets, alarm) == pytest.approx(expected[f"f1_{task}"])
    for row in table.to_pylist():
        segment = segments[row["row"]]
        instant = segment["instants"].index(row["time"].timestamp() - segment["start"])
        margins = np.reshape(segment["margins"], (-1, len(classes)))[instant]
        assert row["vessel"] == segment["vessel"]
        assert row["label"] == ("+".join(np.compress(margins < 0, classes)) or "normal")
        assert row["prediction"] == ("+".join(t for t in classes if row[f"alarm_{t}"]) or "normal")


def test_predictions_do_not_depend_on_labels(any_export, tmp_path):
    rows = any_export.test_rows
    labels = {"label", "margins", "waits", "group"} & set(rows.column_names)
    pq.write_table(rows.drop_columns(labels).replace_schema_metadata(), tmp_path / "new.parquet")
    result = run_predict(any_export, tmp_path / "new.parquet", tmp_path / "out.parquet")
    assert "has no preprocessing metadata" in result.err
    table, model = pq.read_table(tmp_path / "out.parquet"), any_export.load_model()
    assert not [name for name in table.column_names if name.startswith("label")]
    assert table["confidence"] == model.predict(rows)["confidence"]
    with pytest.raises(tidetune.InputError, match="has a label that the model knows"):
        model.score(tmp_path / "new.parquet")


def test_instants_default_to_ten_second_interval(mfgcn_export):
    rows = mfgcn_export.test_rows.slice(0, 2).drop_columns(["instants", "margins", "waits"])
    times = mfgcn_export.load_model().predict(rows)["time"].cast(pa.int64()).to_numpy()
    assert np.array_equal(
        times.reshape(2, -1) - rows["start"].to_numpy()[:, None], [range(0, 300, 10)] * 2
    )


def test_null_and_unknown_labels_are_preserved(frozen_export, custom_export):
    labels = [None, "kayak", "spoofing/tug"]
    rows = replace_column(frozen_export.test_rows.slice(0, 3), "label", labels)
    assert frozen_export.load_model().predict(rows)["label"].to_pylist() == labels
    rows = replace_column(custom_export.test_rows.slice(0, 3), "label", [None, -1, 1])
    assert custom_export.load_model().predict(rows)["label"].to_pylist() == [None, None, "1"]


def test_nan_input_yields_null_prediction(custom_export, tmp_path):
    rows = replace_column(
        custom_export.test_rows.slice(0, 2), "x", list(np.float32([[np.nan] * 8, [1] * 8]))
    )
    pq.write_table(rows, tmp_path / "new.parquet")
    assert (
        "1 rows have no prediction"
        in run_predict(custom_export, tmp_path / "new.parquet", tmp_path / "a.csv").err
    )
    assert pyarrow.csv.read_csv(tmp_path / "a.csv")["prediction"].is_valid().to_pylist() == [0, 1]


def test_plain_parquet_preserves_row_order_and_search_splits(custom_export, tmp_path):
    rows = pa.concat_tables(custom_export.dataset.iter_tables("train"))
    pq.write_table(rows, tmp_path / "new.parquet")
    dataset = open_or_import_dataset(str(tmp_path / "new.parquet"), open_store(tmp_path / "store"))
    table = custom_export.load_model().predict(tmp_path / "new.parquet", "test")
    assert table["id"] == pa.concat_tables(dataset.iter_tables("test"))["id"]
    assert table["id"] == rows["id"].take(table["row"])


def test_formulas_are_escaped_in_csv_only(custom_export, tmp_path):
    rows = custom_export.test_rows.slice(0, 2).append_column(
        "=name", pa.array(["=1+1", None]).dictionary_encode()
    )
    pq.write_table(rows, tmp_path / "new.parquet")
    for name in ("a.csv", "a.parquet"):
        run_predict(custom_export, tmp_path / "new.parquet", tmp_path / name)
    assert pyarrow.csv.read_csv(tmp_path / "a.csv")["'=name"].to_pylist() == ["'=1+1", ""]
    assert pq.read_table(tmp_path / "a.parquet")["=name"].to_pylist() == ["=1+1", None]


def test_shards_are_read_lazily(custom_export, monkeypatch):
    reads, original = [], Dataset.read_shard
    monkeypatch.setattr(Dataset, "read_shard", lambda *args: reads.append(1) or original(*args))
    for count, _ in enumerate(custom_export.load_model().answers(custom_export.dataset.uri), 1):
        assert len(reads) == count
    assert len(reads) == len(custom_export.dataset.shards) > 4


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("frozen_export", "ais_features", lambda names: names[::-1], "AIS features"),
        ("frozen_export", "image_size", lambda size: 2 * size, "--image-size 32"),
        ("frozen_export", "levels", lambda _: {"sar": [0, 4000, 1]}, "more than 8 bits"),
        ("mfgcn_export", "tasks", lambda tasks: tasks[::-1], "tasks"),
        ("mfgcn_export", "horizon", lambda _: [0, 10], "horizon"),
        ("mfgcn_export", "lanes", lambda _: "AAAA", "other lanes"),
        (
            "mfgcn_export",
            "sensors",
            lambda specs: specs | {"lidar": specs["water"]},
            "lidar readings",
        ),
        ("custom_export", "features", lambda _: 9, "features as 9"),
    ],
)
def test_predict_rejects_incompatible_dataset(name, key, change, message, request, tmp_path):
    export = request.getfixturevalue(name)
    changes = {key: change(export.dataset.info.get(key))}
    data, out = copy_with_info(export.dataset, tmp_path / "data", **changes), tmp_path / "a.csv"
    assert message in run_predict(export, data, out).expect_error()
    assert os.listdir(tmp_path) == ["data"]
    if name != "frozen_export":
        assert run_predict(export, data, out, "--force", "--json").json["unchecked"]


def test_maft_classes_are_matched_by_name(frozen_export, tmp_path):
    data = copy_with_info(
        frozen_export.dataset, tmp_path / "data", classes=frozen_export.summary["classes"][::-1]
    )
    model = frozen_export.load_model()
    assert model.predict(data, "test") == model.predict(frozen_export.dataset.uri, "test")


def test_invalid_input_is_rejected_without_modifying_files(custom_export, mfgcn_export, tmp_path):
    data, out = custom_export.dataset.uri, tmp_path / "a.csv"
    assert (
        "a dataset for mfgcn"
        in run_predict(custom_export, mfgcn_export.dataset.uri, out, "--force").expect_error()
    )
    assert (
        "no split named 'dev'"
        in run_predict(custom_export, data, out, "--split", "dev").expect_error()
    )
    assert (
        ".csv or .parquet" in run_predict(custom_export, data, tmp_path / "a.xlsx").expect_error()
    )
    assert "no exported model" in invoke_cli("predict", data, data, "--out", out).expect_error()
    out.write_text("mine")
    assert "--overwrite" in run_predict(custom_export, data, out).expect_error()
    parts = tmp_path / "parts"
    parts.mkdir()
    pq.write_table(custom_export.test_rows, parts / "1.parquet")
    pq.write_table(custom_export.test_rows.drop_columns("x"), parts / "2.parquet")
    assert "trained with: x" in run_predict(custom_export, parts, out, "--overwrite").expect_error()
    assert (
        "part of"
        in run_predict(custom_export, parts, parts / "1.parquet", "--overwrite").expect_error()
    )
    pq.write_table(custom_export.test_rows.slice(0, 0), parts / "2.parquet")
    assert (
        "nothing to score"
        in run_predict(custom_export, parts / "2.parquet", out, "--overwrite").expect_error()
    )
    assert (out.read_text(), sorted(os.listdir(tmp_path))) == ("mine", ["a.csv", "parts"])


def export_task(name, blobs, directory):
    return export_one_trial(directory, f"{tasks.__name__}:{name}", blobs, 1, lr=0.01)


def test_regression_outputs_are_not_calibrated(blobs, tmp_path):
    export = export_task("RegressionTask", blobs, tmp_path)
    table = export.load_model().predict(blobs.uri, "test")
    error = np.abs(table["prediction"].to_numpy() - table["label"].to_numpy()).mean()
    assert error == pytest.approx(export.results.best()["test"]["error"])
    assert "confidence" not in table.column_names


def test_single_logit_yields_alarm_column(blobs, tmp_path):
    export = export_task("BinaryTask", blobs, tmp_path)
    model, rows = export.load_model(), export.test_rows
    table = model.predict(rows)
    assert np.array_equal(table["alarm_0"], model.outputs(model.samples(rows)) > 0)
    assert np.array_equal(table["label_0"], rows["label"])


def test_label_dependent_model_gets_no_placeholder(blobs, tmp_path):
    export = export_task("LabelLeakingTask", blobs, tmp_path)
    with pytest.raises(tidetune.InputError, match="trained with: label"):
        export.load_model().predict(export.test_rows.drop_columns("label"))


def test_aggregated_samples_are_identified_by_group(blobs, tmp_path):
    export = export_task("LastRowPerGroupTask", blobs, tmp_path)
    rows = export.test_rows.slice(0, 10)
    table = export.load_model().predict(rows)
    assert table["group"].to_pylist() == rows["group"].to_pylist()[1::2]
    assert "row" not in table.column_names
