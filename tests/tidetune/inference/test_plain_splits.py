import hashlib
from dataclasses import replace
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.toys import generate_blob_tables
from tidetune import InputError, write_dataset
from tidetune.api.datasets import open_recorded_dataset, prepare_dataset
from tidetune.core.observer import Observer
from tidetune.storage.datasets.plain_parquet import has_provenance, open_or_import_dataset
from tidetune.storage.stores import open_store


@pytest.fixture
def rows(tmp_path):
    table = pa.concat_tables(table for _, table in generate_blob_tables(100))
    pq.write_table(table, tmp_path / "rows.parquet")
    return table


def load_model_trained_on(export, dataset_model):
    model = export.load_model()
    model.export = replace(model.export, data=model.export.data | {"model": dataset_model})
    return model


def get_legacy_split(group):
    bucket = int.from_bytes(hashlib.sha256(str(group).encode()).digest()) % 20
    return "train" if bucket < 14 else "validation" if bucket < 17 else "test"


def test_predict_uses_the_training_split_or_rejects_other_data(custom_export, rows, tmp_path):
    dataset = open_or_import_dataset(str(tmp_path / "rows.parquet"), open_store(tmp_path / "store"))
    model = load_model_trained_on(custom_export, dataset.model)
    expected = pa.concat_tables(dataset.iter_tables("test"))["id"].to_pylist()
    for data in (tmp_path / "rows.parquet", rows[::-1].to_pandas()):
        assert sorted(model.predict(data, "test")["id"].to_pylist()) == sorted(expected)
    with pytest.raises(InputError, match="differ from the training data's"):
        model.predict(rows[20:], "test")


def test_released_export_keeps_its_split(custom_export, rows, tmp_path):
    table = load_model_trained_on(custom_export, "parquet").predict(
        tmp_path / "rows.parquet", "test"
    )
    expected = [row["id"] for row in rows.to_pylist() if get_legacy_split(row["group"]) == "test"]
    assert table["id"].to_pylist() == expected


def test_released_search_keeps_its_copy_and_new_search_does_not(rows, tmp_path):
    path, store = tmp_path / "rows.parquet", open_store(tmp_path / "store")
    digest = hashlib.sha256(b"rows.parquet" + hashlib.sha256(path.read_bytes()).digest())
    tables = [(get_legacy_split(group), rows[i : i + 1]) for i, group in enumerate(rows["group"])]
    key = f"datasets/parquet-{digest.hexdigest()[:16]}"
    copy = write_dataset(f"{store.uri}/{key}", "parquet", tables)
    spec = SimpleNamespace(data=str(path))
    row = SimpleNamespace(name="old", data=f"/moved/{key}", fingerprint=copy.fingerprint)
    assert open_recorded_dataset(row, spec, store, Observer()).shards == copy.shards
    assert prepare_dataset(spec, store, Observer()).fingerprint != copy.fingerprint


def test_missing_class_is_reported_before_training(rows, tmp_path):
    labels = pa.array([9, *rows["label"].to_pylist()[1:]])
    pq.write_table(
        rows.drop_columns("label").append_column("label", labels), tmp_path / "a.parquet"
    )
    messages, spec = [], SimpleNamespace(data=str(tmp_path / "a.parquet"))
    prepare_dataset(spec, open_store(tmp_path / "store"), SimpleNamespace(say=messages.append))
    assert "The test split has no row of the class 9." in messages[-1]


def test_shard_outside_its_dataset_is_checked(custom_export, rows, tmp_path):
    info = custom_export.dataset.info | {"features": 9}
    dataset = write_dataset(tmp_path / "data", "blobs", generate_blob_tables(20), info)
    path = (tmp_path / "data" / dataset.shards[0].key).copy(tmp_path / "shard.parquet")
    assert has_provenance(str(path))
    assert not has_provenance(str(tmp_path / "rows.parquet"))
    model = custom_export.load_model()
    for data in (path, pq.read_table(path)):
        with pytest.raises(InputError, match="features as 9"):
            model.predict(data)
    assert len(model.predict(path, force=True)) == dataset.shards[0].rows
