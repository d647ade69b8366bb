from itertools import combinations

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.maritime.mfgcn.helpers import (
    MIDNIGHT,
    build_encounters,
    build_fixes,
    build_log,
    load_samples,
)
from tidetune.core.errors import InputError
from tidetune.core.splits import SPLIT_PARTS
from tidetune.maritime.mfgcn.data.encounters import MAX_NEIGHBORS
from tidetune.maritime.mfgcn.importer.ais_import import import_ais, write_segments
from tidetune.maritime.mfgcn.importer.splits import assign_blocks


def read_starts(dataset, part):
    tables = [dataset.read_shard(shard, ["start"]) for shard in dataset.get_shards([part])]
    return np.unique(pa.concat_tables(tables)["start"])


def assert_parts_separated(dataset):
    for first, second in combinations(dataset.groups, 2):
        assert (
            np.abs(read_starts(dataset, first)[:, None] - read_starts(dataset, second)).min() >= 600
        )


def test_ais_only_import_has_one_sensor_and_task(tmp_path):
    dataset = write_segments(tmp_path / "data", build_log(*build_encounters(20)))
    assert (dataset.info["tasks"], list(dataset.info["sensors"])) == (["close_quarters"], ["ais"])
    assert any("rule-derived" in note for note in dataset.info["notes"])
    for part in ("train", "rank", "confirm", "test"):
        assert any("close_quarters" in shard.labels for shard in dataset.get_shards([part]))
    assert_parts_separated(dataset)
    assert (
        write_segments(tmp_path / "again", build_log(*build_encounters(20))).fingerprint
        == dataset.fingerprint
    )


@given(st.sets(st.integers(0, 200)), st.sets(st.integers(0, 200)), st.integers(0, 9), st.booleans())
def test_blocks_of_different_parts_are_not_adjacent(slots, event_slots, seed, with_test):
    slots, event_slots = (np.array(sorted(values), int) for values in (slots, event_slots))
    blocks = assign_blocks(slots, [event_slots, event_slots[::3]], seed, with_test)
    assert sum(len(block.slots) for block in blocks) >= len(slots) // 2
    for first, second in combinations(blocks, 2):
        min_gap = first.split != second.split or first.split == "validation"
        assert np.abs(first.slots[:, None] - second.slots).min() > min_gap


def test_training_excludes_overlap_with_test_logs(tmp_path):
    test = build_log(*build_encounters(6, first=14))
    dataset = write_segments(tmp_path / "data", build_log(*build_encounters(20)), test)
    assert set(range(14 * 600, 20 * 600, 300)) <= set(read_starts(dataset, "test") - MIDNIGHT)
    assert_parts_separated(dataset)
    assert any("overlap or adjoin --test-ais" in note for note in dataset.info["notes"])


@pytest.mark.parametrize("seconds", [310, 460, 700])
def test_future_fixes_do_not_affect_model_inputs(tmp_path, seconds):
    """Dense traffic makes a segment's stored neighbors depend on future fixes."""
    rng, now = np.random.default_rng(seconds), MIDNIGHT + 30_000 + seconds
    velocities, offsets = rng.normal(size=(2, 25, 2)) @ [1, 1j] * [[2], [100]]
    crowd = [
        build_fixes(
            f"crowd-{index}", 30_000 + np.arange(0, 900, 11), offset - 450 * velocity, velocity
        )
        for index, (velocity, offset) in enumerate(zip(velocities, offsets, strict=True))
    ]
    full_log = build_log(*crowd)
    truncated_log = build_log(
        *({key: values[fixes["time"] <= now] for key, values in fixes.items()} for fixes in crowd)
    )
    model_inputs = []
    for name, test in (("full", full_log), ("truncated", truncated_log)):
        dataset = write_segments(tmp_path / name, build_log(*build_encounters(10)), test)
        rows = load_samples(dataset, "test", interval=5, neighbours=MAX_NEIGHBORS)
        order = np.lexsort((rows["time"], rows["ship"]))
        model_inputs.append(rows["nodes"][order][rows["time"][order] <= now])
    assert len(model_inputs[0]) > 100
    np.testing.assert_array_equal(*model_inputs)


@pytest.mark.parametrize(
    ("main", "test", "message"),
    [
        (build_encounters(20), build_encounters(20), "covers all the time"),
        (build_encounters(20, abeam=100), None, "train split would have no positive"),
        (
            build_encounters(20),
            build_encounters(3, first=50, abeam=100),
            "test split would have no positive",
        ),
        (build_encounters(1), None, "split would have no positive"),
        (build_encounters(20)[:1], None, "--ais has no usable track"),
        (
            build_encounters(20),
            [build_fixes("lone", [0], 0j, 3j)],
            "--test-ais has no usable track",
        ),
    ],
)
def test_import_rejects_unscorable_logs(tmp_path, main, test, message):
    with pytest.raises(InputError, match=message):
        write_segments(tmp_path / "data", build_log(*main), test and build_log(*test))
    assert not (tmp_path / "data" / "manifest.json").exists()


def test_seine_import_matches_expected_statistics(tmp_path, seine_logs):
    with pytest.raises(InputError, match="--timezone"):
        import_ais(tmp_path / "data", seine_logs[:1])
    dataset = import_ais(tmp_path / "data", seine_logs[:2], seine_logs[2:], timezone="Europe/Paris")
    margins = np.concatenate([load_samples(dataset, split)["margins"] for split in SPLIT_PARTS])
    assert len(margins) == pytest.approx(36_700, rel=0.04)
    assert (margins < 0).mean() == pytest.approx(0.033, abs=0.002)
    assert dataset.info["dropped"]["bad checksums"] > 500
    assert_parts_separated(dataset)
