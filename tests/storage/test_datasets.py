import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.toys import generate_blob_tables, write_blobs
from tidetune.core.errors import InputError
from tidetune.core.splits import SPLIT_PARTS
from tidetune.storage.datasets.plain_parquet import open_or_import_dataset
from tidetune.storage.datasets.reader import open_dataset
from tidetune.storage.datasets.writer import write_dataset
from tidetune.storage.stores import open_store


def read_column(dataset, parts, name):
    return [
        value
        for shard in dataset.get_shards(parts)
        for value in dataset.read_shard(shard)[name].to_pylist()
    ]


def test_parts_cover_all_rows_with_disjoint_groups(blobs):
    parts = ("train", "rank", "confirm", "test")
    assert sorted(read_column(blobs, parts, "id")) == list(range(800))
    groups = [set(read_column(blobs, [part], "group")) for part in parts]
    assert [len(part_groups) for part_groups in groups] == [240, 40, 40, 80]
    assert len(set.union(*groups)) == 400
    assert sum(blobs.count_classes("test").values()) == blobs.count_rows("test") == 160


def test_validation_parts_are_stratified(tmp_path):
    def generate_tables():
        for group in range(60):
            label = "rare" if group in (1, 7) else "usual"
            yield list(SPLIT_PARTS)[group % 3], pa.table({"group": [str(group)], "label": [label]})

    dataset = write_dataset(tmp_path, "any", generate_tables())
    assert [
        read_column(dataset, [part], "label").count("rare") for part in ("rank", "confirm")
    ] == [1, 1]


def test_fingerprint_depends_only_on_content(tmp_path, bucket):
    local, remote = write_blobs(tmp_path / "a", 20), write_blobs(f"{bucket}/b", 20)
    assert local.fingerprint == open_dataset(remote.uri).fingerprint
    assert local.fingerprint != write_blobs(tmp_path / "c", 20, seed=1).fingerprint


def test_shards_are_written_incrementally(tmp_path):
    file_counts = []

    def generate_tables():
        yield from generate_blob_tables(200)
        file_counts.append(len(list(tmp_path.rglob("*.parquet"))))
        assert not (tmp_path / "manifest.json").exists()

    dataset = write_dataset(tmp_path, "blobs", generate_tables(), shard_bytes=1000)
    assert len(dataset.shards) - file_counts[0] <= 4 < file_counts[0]


@pytest.mark.parametrize("error", [KeyboardInterrupt, InputError])
def test_interrupted_write_preserves_existing_dataset(tmp_path, error):
    old = write_blobs(tmp_path, 20)
    files = old.store.list_sizes()

    def generate_tables():
        yield from generate_blob_tables(100)
        raise error

    with pytest.raises(error):
        write_dataset(tmp_path, "blobs", generate_tables(), overwrite=True, shard_bytes=1000)
    assert old.store.list_sizes() == files
    assert open_dataset(tmp_path).fingerprint == old.fingerprint


def test_overwrite_is_required_and_preserves_other_files(tmp_path):
    write_blobs(tmp_path, 20)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="--overwrite"):
        write_blobs(tmp_path, 30)
    new = write_blobs(tmp_path, 30, overwrite=True)
    assert set(new.store.list_sizes()) == {
        "manifest.json",
        "notes.txt",
        *(s.key for s in new.shards),
    }


@pytest.mark.parametrize(
    ("splits", "groups", "cause"),
    [
        (["train", "validation"], "ab", "test split would be empty"),
        (["train", "test"], "aa", "would leak"),
        (["train", "valid"], "ab", "no split named 'valid'"),
    ],
)
def test_invalid_splits_are_rejected(tmp_path, splits, groups, cause):
    tables = [(split, pa.table({"group": [g]})) for split, g in zip(splits, groups, strict=True)]
    with pytest.raises(InputError, match=cause):
        write_dataset(tmp_path, "any", tables)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("corrupt_file", "cause"),
    [
        (Path.unlink, "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "is truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[::-1]), "modified or corrupt"),
    ],
)
def test_corruption_error_names_shard(tmp_path, corrupt_file, cause):
    shard = write_blobs(tmp_path, 20).shards[0]
    corrupt_file(tmp_path / shard.key)
    with pytest.raises(InputError, match=f"{shard.key} .*{cause}"):
        open_dataset(tmp_path).read_shard(shard)


def test_newer_format_requires_upgrade(tmp_path):
    manifest = json.loads(write_blobs(tmp_path, 20).serialize_manifest()) | {"format_version": 2}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="Upgrade"):
        open_dataset(tmp_path)


def test_plain_parquet_split_ignores_row_order(tmp_path):
    table = pa.table({"Group_ID": [row // 3 for row in range(600)], "x": range(600)})
    pq.write_table(table, tmp_path / "a.parquet")
    pq.write_table(table[::-1], tmp_path / "b.parquet", row_group_size=50)
    cache = open_store(tmp_path / "cache")
    first, second = (
        open_or_import_dataset(str(tmp_path / f"{name}.parquet"), cache) for name in "ab"
    )
    assert sorted(read_column(first, ["test"], "x")) == sorted(read_column(second, ["test"], "x"))
    assert sum(first.groups.values()) == 200
    assert 0.6 < first.count_rows("train") / 600 < 0.8
    assert open_or_import_dataset(str(tmp_path / "a.parquet"), cache).shards == first.shards


@pytest.mark.parametrize("layout", ["{}.parquet", "{}/part-0.parquet", "split={}/0.parquet", None])
def test_plain_parquet_preserves_explicit_splits(tmp_path, layout):
    for rows, split in enumerate(["Train", "val", "test"], start=2):
        path = tmp_path / "data" / (layout or f"{rows}.parquet").format(split)
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(
            pa.table({"x": range(rows)} | ({} if layout else {"split": [split] * rows})), path
        )
    dataset = open_or_import_dataset(str(tmp_path / "data"), open_store(tmp_path / "cache"))
    assert [dataset.count_rows(split) for split in SPLIT_PARTS] == [2, 3, 4]


def test_truncated_parquet_error_names_file(tmp_path):
    (tmp_path / "cut.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(InputError, match=r"cut\.parquet is truncated"):
        open_or_import_dataset(str(tmp_path), open_store(tmp_path / "cache"))
