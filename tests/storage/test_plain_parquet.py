from itertools import combinations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidetune.core.errors import InputError
from tidetune.core.splits import SPLIT_BY_PART, SPLIT_PARTS
from tidetune.storage.datasets.plain_parquet import import_table, open_or_import_dataset
from tidetune.storage.datasets.reader import open_dataset, read_provenance
from tidetune.storage.datasets.row_hashes import hash_rows
from tidetune.storage.datasets.split_names import find_path_splits
from tidetune.storage.datasets.stratification import stratify_groups
from tidetune.storage.datasets.writer import write_dataset
from tidetune.storage.stores import open_store


def build_rows(row_count, seed=0, **columns):
    return pa.table({"x": np.random.default_rng(seed).normal(size=row_count), **columns})


def write_files(directory, tables):
    for key, table in tables.items():
        (directory / key).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, directory / key)


@pytest.fixture
def import_files(tmp_path):
    def write_and_import(tables):
        write_files(tmp_path / "data", tables)
        return open_or_import_dataset(str(tmp_path / "data"), open_store(tmp_path / "store"))

    return write_and_import


def read_parts(dataset, column):
    return {
        part: [
            value
            for shard in dataset.get_shards([part])
            for value in dataset.read_shard(shard)[column].to_pylist()
        ]
        for part in SPLIT_BY_PART
    }


def assert_disjoint_parts(dataset, column):
    values = [set(values) - {None} for values in read_parts(dataset, column).values()]
    assert all(values)
    assert all(first.isdisjoint(second) for first, second in combinations(values, 2))


@pytest.mark.parametrize(
    "layout",
    ["{}_data", "data-{}", "{}/0", "split={}/0", "Set={}/0", "{}Set", "{}set", "ais.{}.v2", "{}01"],
)
def test_paths_name_splits(import_files, layout):
    names = {"Train": 20, "val": 10, "TEST" if "/" in layout else "test": 5}
    dataset = import_files(
        {f"train_test/{layout.format(name)}.parquet": build_rows(n, n) for name, n in names.items()}
    )
    assert [dataset.count_rows(split) for split in SPLIT_PARTS] == [20, 10, 5]


@pytest.mark.parametrize(
    "name", ["latest", "contest", "constraint", "interval", "values", "device", "ship=Val Marie/0"]
)
def test_other_words_name_no_split(name):
    assert not find_path_splits(f"{name}.parquet")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train", "val", "test", "extra"], "extra.parquet names no split"),
        (["trainval", "test"], "more than one split: train and validation"),
        (["train/test", "val/0"], "more than one split: test and train"),
        (["train_data", "test_data"], "validation split would be empty"),
    ],
)
def test_incomplete_or_ambiguous_names_are_rejected(import_files, names, message):
    with pytest.raises(InputError, match=message):
        import_files({f"{name}.parquet": build_rows(9, seed) for seed, name in enumerate(names)})


@pytest.mark.parametrize("key", ["group_id={}/0", "Group ID={}/0", "MMSI={}/0", "group={}"])
def test_partition_key_defines_groups(import_files, key):
    dataset = import_files(
        {f"{key.format(i)}.parquet": build_rows(5, i, source=[i] * 5) for i in range(20)}
    )
    assert_disjoint_parts(dataset, "source")


def test_vessels_and_duplicates_stay_in_one_part(import_files):
    vessels = [None if index % 40 == 0 else 2e8 + index % 40 for index in range(200)]
    dataset = import_files({f"{i}.parquet": build_rows(200, Vessel_ID=vessels) for i in "ab"})
    assert_disjoint_parts(dataset, "Vessel_ID")
    assert_disjoint_parts(dataset, "x")
    assert sum(dataset.groups.values()) == 39 + 5


def test_duplicates_without_any_key_stay_in_one_part(import_files):
    dataset = import_files({"a.parquet": build_rows(100), "b.parquet": build_rows(100)[::-1]})
    assert_disjoint_parts(dataset, "x")
    assert [dataset.count_rows(split) for split in SPLIT_PARTS] == [140, 30, 30]


@pytest.mark.parametrize(
    ("columns", "message"), [({}, "has duplicates"), ({"mmsi": [7] * 9}, "The mmsi 7")]
)
def test_given_splits_that_leak_are_rejected(import_files, columns, message):
    with pytest.raises(InputError, match=f"{message}.* would leak"):
        import_files({f"{name}.parquet": build_rows(9, **columns) for name in SPLIT_PARTS})


def test_types_are_inferred_and_promoted(import_files):
    dataset = import_files(
        {
            "label=0/0.parquet": build_rows(30, note=pa.nulls(30), size=np.int8(range(30))),
            "label=1/0.parquet": build_rows(30, 1, size=[0.5] * 30, note=["a"] * 30),
        }
    )
    assert [dataset.columns[n] for n in ("label", "note", "size")] == ["int32", "string", "double"]
    with pytest.raises(InputError, match="type that conflicts"):
        import_files({"label=2/0.parquet": build_rows(1, size=["big"], note=["a"])})


def test_symlinks_are_followed_once(import_files, tmp_path):
    write_files(tmp_path, {"archive/0.parquet": build_rows(30), "data/a.parquet": build_rows(9, 1)})
    links = {"data/b": "archive", "data/c": "archive", "data/d.parquet": "data/a.parquet"}
    for link, target in (links | {"archive/loop": "data", "data/parent": "."}).items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert sum(map(import_files({}).count_rows, SPLIT_PARTS)) == 39
    (tmp_path / "data/february").symlink_to(tmp_path / "missing")
    with pytest.raises(InputError, match="february is broken"):
        import_files({})


def test_s3_files_match_local_files(import_files, tmp_path, bucket):
    local = import_files({f"group_id={i}/0.parquet": build_rows(3, i) for i in range(8)})
    source = open_store(tmp_path / "data")
    for key in source.list_sizes():
        open_store(bucket).put(f"data.parquet/{key}", source.get(key))
    remote = open_or_import_dataset(f"{bucket}/data.parquet", open_store(tmp_path / "other"))
    assert remote.fingerprint == local.fingerprint


@pytest.mark.parametrize("dtype", [int, float, str])
def test_rare_class_reaches_every_part(import_files, dtype):
    labels = np.repeat([0, 1], [496, 4]).astype(dtype)
    dataset = import_files({"a.parquet": build_rows(500, label=labels)})
    assert [values.count(dtype(1)) for values in read_parts(dataset, "label").values()] == [1] * 4


def test_single_class_part_is_named(import_files):
    with pytest.raises(InputError, match=r"validation split's confirm half has no row of .* rare"):
        import_files({"a.parquet": build_rows(100, label=["common"] * 97 + ["rare"] * 3)})


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6))
def test_each_class_reaches_as_many_parts_as_it_has_groups(sizes):
    members = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    parts = stratify_groups(sum(sizes), members, np.array([0.7, 0.075, 0.15, 0.075]))
    assert [set(parts[indices]) for indices in members] == [set(range(min(4, n))) for n in sizes]


@pytest.mark.parametrize(
    "values",
    [
        [0, None, -1],
        [0.0, None, 0.5],
        ["", None, "None"],
        [[1, 2], [2, 1], [], None],
        [{"a": 1}, {}],
    ],
)
def test_row_hashes_identify_values(values):
    hashes = hash_rows(pa.table({"x": values * 2}).slice(1)).tolist()
    assert len(set(hashes)) == len(values)
    assert hashes[len(values) - 1 :] == hash_rows(pa.table({"x": values})).tolist()


def test_table_is_split_like_a_file_and_stored_once(import_files, tmp_path):
    rows, store = build_rows(100, label=[0, 1] * 50), open_store(tmp_path / "tables")
    uri = import_table(pa.concat_tables([rows[:7], rows[7:]]), store)
    assert import_table(rows.to_pandas().set_axis(np.arange(100) ** 2), store) == uri
    assert import_table(rows[1:], store) != uri
    assert read_parts(open_dataset(uri), "x") == read_parts(import_files({"a.parquet": rows}), "x")


@pytest.mark.parametrize(
    "table", [[1], pd.Series([1]), pd.DataFrame({"x": [1, "a"]}), pd.DataFrame({"x": []})]
)
def test_invalid_table_is_rejected(table, tmp_path):
    with pytest.raises(InputError):
        import_table(table, open_store(tmp_path))


def test_shards_carry_the_final_info(tmp_path):
    info = {}

    def iter_tables():
        for part in SPLIT_BY_PART:
            yield part, build_rows(1, group=[part])
        info["unit"] = "knots"

    dataset = write_dataset(tmp_path, "any", iter_tables(), info, shard_bytes=1)
    assert read_parts(dataset, "group") == {part: [part] for part in SPLIT_BY_PART}
    for shard in open_dataset(tmp_path).shards:
        assert read_provenance(dataset.read_shard(shard).schema) == ("any", {"unit": "knots"})
