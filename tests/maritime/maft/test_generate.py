import shutil
import subprocess
import sys
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import ExtraTreesClassifier

from tests.maritime.maft import assets
from tidetune.core.errors import InputError
from tidetune.maritime.maft.data.classes import CLASSES, SHIP_TYPES
from tidetune.maritime.maft.data.splits import compute_split_sizes
from tidetune.maritime.maft.generate import generate_dataset

SOURCE_COLUMNS = ("ship_source", "audio_source", "ais_source")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Every asset is duplicated under a second name, and only two ship types have recordings."""
    directory = tmp_path_factory.mktemp("inputs")
    for index in range(12):
        assets.write_photograph(directory / "ships", f"boat{index}", shade=index % 6)
        ship_type = "Tanker" if index % 2 else "Passengership"
        assets.write_recording(directory / "audio" / ship_type / f"{index}.wav", seed=index % 6)
    log = assets.write_log(directory / "log.csv", vessel_count=9)
    logs = [log, shutil.copy(log, directory / "copy.csv")]
    return {"ships": directory / "ships", "audio": directory / "audio", "ais": logs}


@pytest.fixture(scope="module")
def mock_dataset(inputs, tmp_path_factory):
    return generate_dataset(tmp_path_factory.mktemp("composed"), groups=40, image_size=32, **inputs)


@pytest.fixture(scope="module")
def synthetic_dataset(tmp_path_factory):
    return generate_dataset(
        tmp_path_factory.mktemp("synthetic"), groups=300, image_size=32, workers=1
    )


@pytest.fixture(scope="module")
def real_dataset(shared_data, tmp_path_factory):
    return generate_dataset(
        tmp_path_factory.mktemp("real"),
        groups=300,
        image_size=32,
        ships=shared_data / "aerial",
        audio=shared_data / "acoustic/deepship",
        ais=[
            *sorted((shared_data / "ais_noaa").iterdir()),
            shared_data / "ais_nmea/ais_vernon_20160331.log.gz",
        ],
        workers=1,
    )


def get_course_degrees(dataset, row):
    ais = dict(zip(dataset.info["ais_features"], row["ais"], strict=True))
    return np.degrees(np.arctan2(ais["course_sin"], ais["course_cos"]))


def test_split_sizes_match_paper():
    assert compute_split_sizes(4000, min_size=4) == {"train": 2720, "validation": 480, "test": 800}


@given(st.integers(0, 500), st.integers(1, 4))
def test_split_sizes_sum_to_count_and_respect_minimum(count, at_least):
    sizes = compute_split_sizes(count, at_least)
    assert sum(sizes.values()) == count
    assert sizes["train"] >= min(count, at_least)
    assert min(sizes.values()) >= (at_least if count >= 3 * at_least else 0)


def test_minimal_dataset_has_every_class_in_every_split(tmp_path):
    progress = []
    dataset = generate_dataset(
        tmp_path, groups=12, image_size=32, on_progress=lambda *count: progress.append(count)
    )
    for split in ("train", "validation", "test"):
        assert dataset.count_classes(split) == dict.fromkeys(CLASSES, 1)
    assert progress == [(count, 12) for count in range(1, 13)]


@pytest.mark.parametrize("name", ["mock_dataset", "real_dataset"])
@pytest.mark.parametrize("column", ["group", *SOURCE_COLUMNS])
def test_groups_and_assets_are_disjoint_across_parts(name, column, request):
    dataset = request.getfixturevalue(name)
    split_values = [
        {
            value
            for shard in dataset.get_shards([part])
            for value in dataset.read_shard(shard)[column].to_pylist()
        }
        for part in ("train", "rank", "confirm", "test")
    ]
    assert all(values and None not in values for values in split_values)
    assert all(first.isdisjoint(second) for first, second in combinations(split_values, 2))


def test_assets_are_deduplicated_by_content(mock_dataset):
    rows = assets.read_all_rows(mock_dataset)
    assert len({row["ship_source"] for row in rows}) == 6
    assert len({row["audio_source"] for row in rows}) == 6


@pytest.mark.parametrize("name", ["synthetic_dataset", "real_dataset"])
@pytest.mark.parametrize(("target", "chance_level"), [("anomaly", 1 / 3), ("ship_type", 1 / 4)])
def test_ais_features_do_not_leak_labels(name, target, chance_level, request):
    splits = assets.read_rows_by_split(request.getfixturevalue(name))

    def build_examples(rows):
        rows = [row for row in rows if target == "ship_type" or row["anomaly"] != "dark_vessel"]
        return [row["ais"] for row in rows], [row[target] for row in rows]

    held_out = splits["validation"] + splits["test"]
    forest = ExtraTreesClassifier(50, random_state=0).fit(*build_examples(splits["train"]))
    groups = len({row["group"] for row in held_out})
    standard_error = np.sqrt(chance_level * (1 - chance_level) / groups)
    assert forest.score(*build_examples(held_out)) < chance_level + 2.5 * standard_error


@pytest.mark.parametrize(
    ("name", "max_offset"), [("synthetic_dataset", 180), ("mock_dataset", 135)]
)
def test_rows_match_anomaly_labels(name, max_offset, request):
    dataset = request.getfixturevalue(name)
    for row in assets.read_all_rows(dataset):
        signal, speed = row["ais"][:2]
        assert (signal == 0) == (speed < 1 / 30) == (row["anomaly"] == "dark_vessel")
        assert (row["bow_degrees"] is None) == (row["anomaly"] == "spoofing")
        if row["anomaly"] in ("correlated", "kinematic"):
            offset = abs((row["bow_degrees"] - get_course_degrees(dataset, row) + 180) % 360 - 180)
            assert offset < 20 if row["anomaly"] == "correlated" else 90 < offset <= max_offset + 10


def test_courses_are_randomized_for_constant_course_log(mock_dataset):
    transmitting_rows = [
        row for row in assets.read_all_rows(mock_dataset) if row["anomaly"] != "dark_vessel"
    ]
    quadrants = Counter(get_course_degrees(mock_dataset, row) // 90 for row in transmitting_rows)
    assert len(quadrants) == 4
    assert min(quadrants.values()) > len(transmitting_rows) / 8


def test_types_without_recordings_use_other_recordings(mock_dataset):
    rows = assets.read_all_rows(mock_dataset)
    assert {row["ship_type"] for row in rows if row["audio_source"]} == set(SHIP_TYPES)
    assert all(row["audio_source"] for row in rows)
    assert any("too few recordings of cargo, " in note for note in mock_dataset.info["notes"])


def test_recordings_match_ship_type_when_sufficient(tmp_path):
    for index in range(16):
        assets.write_recording(tmp_path / "in" / SHIP_TYPES[index % 4] / f"{index}.wav", index)
    dataset = generate_dataset(tmp_path / "out", groups=64, image_size=32, audio=tmp_path / "in")
    source_types = {
        (row["audio_source"], row["ship_type"]) for row in assets.read_all_rows(dataset)
    }
    assert len(source_types) == len(dict(source_types)) == 16
    assert any(note.startswith("Ship sound is real") for note in dataset.info["notes"])


def test_insufficient_assets_go_to_train_with_note(tmp_path):
    assets.write_photograph(tmp_path / "ships", "only")
    log = assets.write_log(tmp_path / "log.csv", vessel_count=3, reports=1)
    dataset = generate_dataset(
        tmp_path / "out", groups=12, image_size=32, ships=tmp_path / "ships", ais=[log]
    )
    for split, rows in assets.read_rows_by_split(dataset).items():
        assert {row["ship_source"] is not None for row in rows} == {split == "train"}
    notes = " ".join(dataset.info["notes"])
    assert "Ships are drawn in validation and test" in notes
    assert "In 10 groups the vessel had too few recent reports" in notes
    assert "AIS tracks are simulated in the confirm half of validation" in notes
    assert "sound is synthesised" in notes


def test_output_depends_on_seed_but_not_worker_count(inputs, mock_dataset, tmp_path):
    same_seed = generate_dataset(tmp_path / "a", groups=40, image_size=32, workers=2, **inputs)
    other_seed = generate_dataset(tmp_path / "b", groups=40, image_size=32, seed=1, **inputs)
    assert same_seed.fingerprint == mock_dataset.fingerprint
    assert {shard.sha256 for shard in other_seed.shards}.isdisjoint(
        s.sha256 for s in same_seed.shards
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 11}, "at least 12"),
        ({"image_size": 16}, "32 to 1024"),
        ({"seed": -1}, "seed"),
        ({"ships": "missing"}, "not a directory"),
        ({"ships": "empty"}, "no Pascal VOC"),
        ({"audio": "empty"}, "no recordings"),
        ({"ais": ["moored.csv"]}, "at least 2 knots"),
        ({"ais": ["missing.csv"]}, "missing.csv"),
    ],
)
def test_invalid_input_is_rejected_before_writing(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    assets.write_log(tmp_path / "moored.csv", vessel_count=3, knots=0)
    with pytest.raises(InputError, match=message):
        generate_dataset("out", **options)
    assert not (tmp_path / "out").exists()


def test_generate_and_decode_do_not_import_torch(tmp_path):
    script = f"""
import sys
from tidetune.maritime.maft.generate import generate_dataset
from tidetune.maritime.maft.task import MaftTask
dataset = generate_dataset({str(tmp_path)!r}, groups=12, image_size=32)
MaftTask(dataset.info).decode(dataset.read_shard(dataset.shards[0]))
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
