import csv
import io
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.maritime.commands import run_data_command
from tidetune.core.errors import InputError
from tidetune.core.splits import SPLIT_PARTS
from tidetune.maritime.maft.importer import import_manifest
from tidetune.maritime.maft.importer.splits import assign_splits, find_components
from tidetune.maritime.maft.task import MaftTask
from tidetune.storage.datasets.reader import open_dataset

PAPER_AIS_COLUMNS = [
    *("sog", "cog", "signal_present", "rate_of_turn", "trajectory_consistency", "speed_variance"),
    *("time_since_update", "vessel_type_encoded", "vessel_length_proxy", "nav_status"),
    "proximity_to_shore",
]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def image_writer(tmp_path, rng):
    def write_image(name, pixels=None):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        noise = rng.integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(noise if pixels is None else pixels).save(tmp_path / name)
        return name

    return write_image


@pytest.fixture
def rows(image_writer, rng):
    return [
        {
            "label": "ab"[n % 2],
            "group": f"g{n // 2}",
            "photo": image_writer(f"{n}.png"),
            "sog": rng.uniform(0, 9),
        }
        for n in range(24)
    ]


@pytest.fixture
def manifest_writer(tmp_path):
    def write_manifest(rows):
        with (tmp_path / "manifest.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list({name: 0 for row in rows for name in row}))
            writer.writeheader()
            writer.writerows(rows)
        return tmp_path / "manifest.csv"

    return write_manifest


@pytest.fixture
def importer(tmp_path, manifest_writer):
    def import_rows(rows, **options):
        return import_manifest(tmp_path / "out", manifest_writer(rows), image_size=32, **options)

    return import_rows


def read_stored_rows(dataset):
    """Return the rows in manifest order, and their decoded arrays."""
    tables = [
        table.append_column("split", [[split] * len(table)])
        for split in SPLIT_PARTS
        for table in dataset.iter_tables(split)
    ]
    table = pa.concat_tables(tables).sort_by("line")
    return table.to_pylist(), MaftTask(dataset.info).decode(table)


def get_feature(dataset, arrays, name):
    return arrays["ais"][:, dataset.info["ais_features"].index(name)]


def test_import_reads_paper_metadata_format(tmp_path, manifest_writer, image_writer, rng):
    rows = []
    for index in range(32):
        anomaly, ship_type = ("Correlated", "Dark Vessel")[index % 2], ("Cargo", "Tug")[index // 16]
        row = {"sample_id": index, "group_id": index // 2, "label": f"{anomaly}-{ship_type}"}
        row |= {"anomaly_type": anomaly, "ship_type": ship_type}
        for sensor in ("aerial", "sar", "acoustic"):
            row[f"{sensor}_path"] = "D:\\run\\" + image_writer(f"{sensor}/{index}.png").replace(
                "/", "\\"
            )
        rows.append(row | dict(zip(PAPER_AIS_COLUMNS, rng.random(11), strict=True)))
    output = run_data_command(
        "import", "maft", tmp_path / "out", manifest_writer(rows), "--image-size", 32, "--json"
    )
    dataset = open_dataset(tmp_path / "out")
    assert output["rows"] == 32 and output["check"]["warnings"] == []
    assert dataset.info["classes"] == sorted({row["label"] for row in rows})
    expected_features = set(PAPER_AIS_COLUMNS) - {"cog", "vessel_type_encoded"} | {
        "course_sin",
        "course_cos",
    }
    assert set(dataset.info["ais_features"]) == expected_features
    _, arrays = read_stored_rows(dataset)
    courses = np.array([row["cog"] for row in rows]) * 2 * np.pi
    np.testing.assert_allclose(
        get_feature(dataset, arrays, "course_sin"), np.sin(courses), atol=1e-6
    )
    assert dataset.info["complete"] and arrays["present"].all()


def test_import_accepts_missing_values(importer, rows):
    for row, course in zip(rows, [90, 360, *range(22)], strict=True):
        row["cog"] = course
    rows[2] |= {"photo": "", "group": ""}
    rows[3] |= {"sog": "", "cog": "n/a"}
    rows[4] |= {"label": " B "}
    rows[5] |= {"label": ""}
    rows[6] |= {"photo": "", "sog": "", "cog": ""}
    dataset = importer(rows)
    _, arrays = read_stored_rows(dataset)
    assert dataset.info["dropped"] == {"rows without a label": 1, "rows without any sensor": 1}
    assert dataset.info["classes"] == ["a", "b"] and not dataset.info["complete"]
    assert arrays["present"][1:4, [0, 3]].tolist() == [[True, True], [False, True], [True, False]]
    assert get_feature(dataset, arrays, "course_known")[:2].tolist() == [1, 0]
    assert get_feature(dataset, arrays, "course_sin")[0] == 1


@pytest.mark.parametrize(("suffix", "dtype"), [("png", np.uint16), ("tif", np.float32)])
def test_high_bit_depth_sar_preserves_dynamic_range(
    importer, rows, image_writer, rng, suffix, dtype
):
    for index, row in enumerate(rows):
        sea = rng.gamma(4, 75, (32, 32))
        sea[10:14, 8:24] = 60_000 if index % 2 else sea[10:14, 8:24]
        row["sar"] = image_writer(f"sar{index}.{suffix}", sea.astype(dtype))
    table, arrays = read_stored_rows(importer(rows))
    assert np.asarray(Image.open(io.BytesIO(table[1]["sar"]))).max() == 60_000
    empty, ship = arrays["sar"][:2]
    assert (ship.max(), empty.max() < 128, len(np.unique(empty)) > 30) == (255, True, True)
    assert np.median(ship) == pytest.approx(np.median(empty), abs=3)


def test_non_square_image_preserves_aspect_ratio(importer, rows, image_writer):
    pixels = np.zeros((32, 64, 3), np.uint8)
    pixels[8:24, 24:40] = 255
    rows[0]["photo"] = image_writer("wide.png", pixels)
    bright = read_stored_rows(importer(rows))[1]["aerial"][0, ..., 0] > 128
    assert bright.any(axis=0).sum() == bright.any(axis=1).sum() == 8


def test_audio_and_npy_files_convert_to_spectrograms(tmp_path, importer, rows):
    for index, (rate, frequency) in enumerate([(8000, 1000), (48_000, 1000), (48_000, 3000)]):
        tone = np.sin(2 * np.pi * frequency * np.arange(2 * rate) / rate)
        soundfile.write(tmp_path / f"{index}.wav", tone, rate)
        rows[index]["audio"] = f"{index}.wav"
    np.save(tmp_path / "mel.npy", np.outer(np.arange(128) < 4, np.ones(50)) * 80.0 - 80)
    rows[3]["spectrogram"] = "mel.npy"
    peaks = read_stored_rows(importer(rows))[1]["acoustic"][:4, ..., 0].mean(axis=2).argmax(axis=1)
    assert peaks[2] < peaks[0] == peaks[1] < peaks[3] == 31


def test_import_reads_all_real_media_files(importer, shared_data):
    patterns = {"aerial": "aerial/images/*", "sar": "sar/**/*.jpg", "acoustic": "acoustic/**/*.wav"}
    files = [(name, path) for name, glob in patterns.items() for path in shared_data.glob(glob)]
    dataset = importer([{"label": n % 2, name: path} for n, (name, path) in enumerate(files)])
    _, arrays = read_stored_rows(dataset)
    assert arrays["present"].sum(axis=0).tolist() == [26, 39, 16, 0]
    assert all(arrays[name][row].std() > 1 for row, (name, _) in enumerate(files))


def test_duplicate_images_share_split(tmp_path, importer, rows):
    for index, row in enumerate(rows):
        row["split"] = ("train", "train", "val", "test")[index // 6]
    Image.open(tmp_path / rows[0]["photo"]).save(tmp_path / "copy.bmp")
    rows[-1]["photo"] = "copy.bmp"
    table, _ = read_stored_rows(importer(rows))
    assert [row["split"] for row in table[-4:]] == ["test", "test", "train", "train"]
    assert table[0]["group"] == table[-1]["group"] != table[-1]["given_group"]


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.integers(1, 60), st.integers(0, 400), st.sampled_from("abc")),
        min_size=1,
        max_size=120,
    ),
    st.integers(0, 9),
)
def test_splits_are_disjoint_and_train_has_every_class(rows, seed):
    groups, contents, labels = zip(*rows, strict=True)
    splits = assign_splits(
        find_components([groups, contents], len(rows)), labels, [None] * len(rows), seed
    )
    splits_by_key = defaultdict(set)
    for group, content, split in zip(groups, contents, splits, strict=True):
        splits_by_key["group", group].add(split)
        splits_by_key["content", content or object()].add(split)
    assert all(len(key_splits) == 1 for key_splits in splits_by_key.values())
    assert set(np.array(labels)[splits == "train"]) == set(labels)


@pytest.mark.parametrize(("groups", "classes"), [(3, 1), (4, 2), (8, 4), (12, 4), (100, 4)])
def test_splits_are_nonempty_with_few_groups(groups, classes):
    labels = [str(group % classes) for group in range(groups)]
    splits = assign_splits(np.arange(groups), labels, [None] * groups, 0).tolist()
    assert set(splits) == set(SPLIT_PARTS)
    assert groups < 100 or [splits.count(split) for split in SPLIT_PARTS] == [68, 12, 20]


def test_leaking_column_is_excluded_unless_requested(tmp_path, manifest_writer, rows):
    for index, row in enumerate(rows):
        row |= {"code": index % 2, "sample_id": index}
    command = [
        "import",
        "maft",
        tmp_path / "out",
        manifest_writer(rows),
        "--image-size",
        32,
        "--json",
    ]
    output = run_data_command(*command)
    assert output["info"]["ais_features"] == ["sog"]
    assert any("code is left out" in note for note in output["notes"])
    output = run_data_command(*command, "--feature", "code", "--overwrite")
    assert [leak["feature"] for leak in output["check"]["giveaways"]] == ["code"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"photo": "absent.png"}, r"line 2 .*absent\.png does not exist, nor do 23 others"),
        ({"photo": "manifest.csv"}, "not in a known image format"),
        ({"photo": "0.png"}, "joins the 12 groups into 1.*--without aerial"),
        ({"sog": "fast"}, "line 2 .*sog is fast"),
        ({"cog": 3.1}, "degrees or radians"),
        ({"label": "a"}, "1 classes"),
        ({"label": ""}, "column label of .* is blank"),
        ({"split": "holdout"}, "the split is holdout"),
        ({"Bild": "0.png"}, "--column aerial=Bild"),
    ],
)
def test_import_rejects_invalid_manifest(tmp_path, importer, rows, overrides, message):
    with pytest.raises(InputError, match=message):
        importer([row | overrides for row in rows])
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file()]


def test_oversized_image_is_rejected_from_header(tmp_path, importer, rows):
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    (tmp_path / "0.png").write_bytes((tmp_path / "huge.png").read_bytes()[:200])
    with pytest.raises(InputError, match=r"0\.png has more than the limit of 50,000,000 pixels"):
        importer(rows)


@pytest.mark.parametrize("stage", ["Reading files", "Writing"])
def test_interrupted_import_preserves_existing_dataset(tmp_path, importer, rows, stage):
    def raise_interrupt(current_stage, completed, total):
        if current_stage == stage and completed > total / 2:
            raise KeyboardInterrupt

    original, files = importer(rows), set((tmp_path / "out").rglob("*"))
    with pytest.raises(KeyboardInterrupt):
        importer(rows[4:], overwrite=True, on_progress=raise_interrupt)
    assert set((tmp_path / "out").rglob("*")) == files
    assert open_dataset(tmp_path / "out").fingerprint == original.fingerprint


@pytest.mark.parametrize("title", ["MMSI", "vessel_id"])
def test_vessel_and_scene_each_stay_in_one_part(importer, title):
    rows = [
        {
            "label": "ab"[n // 6 % 2],
            "scene": n // 2,
            title: 0 if n % 6 == 5 else 1 + n // 3,
            "sog": n,
        }
        for n in range(120)
    ]
    dataset, parts = importer(rows), defaultdict(set)
    for part in dataset.groups:
        for shard in dataset.get_shards([part]):
            for line in dataset.read_shard(shard, ["line"])["line"].to_pylist():
                for column in ("scene", title):
                    parts[column, rows[line - 2][column]].add(part)
    assert len(parts.pop((title, 0))) == 4
    assert {len(names) for names in parts.values()} == {1}


def test_single_vessel_in_every_scene_is_rejected(importer):
    rows = [{"label": "ab"[n % 2], "scene": n, "mmsi": 7, "sog": n} for n in range(24)]
    with pytest.raises(InputError, match="Shared vessels join the 24 groups into 1,"):
        importer(rows)
