"""`data import --for MODEL` must preprocess new files exactly as the training import did."""

import csv

import numpy as np
import pyarrow.csv
import pytest
import soundfile
from PIL import Image

from tests.maritime.mfgcn.helpers import MIDNIGHT
from tests.maritime.nmea_fixtures import encode_tag_blocks, generate_river_feed, train_and_export
from tests.runners import invoke_cli
from tests.tidetune.inference.helpers import export_one_trial
from tidetune.core.splits import SPLIT_PARTS
from tidetune.maritime.maft.importer import import_manifest
from tidetune.maritime.mfgcn.importer.ais_import import import_ais
from tidetune.storage.datasets.reader import open_dataset


def write_manifest(path, rows, preamble="", delimiter=","):
    with path.open("w", newline="") as file:
        file.write(preamble)
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return path


def run_predict(model, data, *options):
    out = data.with_suffix(".predictions.csv")
    result = invoke_cli("predict", model, data, "--out", out, "--overwrite", *options)
    assert result.code == 0, result.err
    return pyarrow.csv.read_csv(out)


@pytest.fixture(scope="module")
def maft_import(tmp_path_factory):
    """The source directory, the manifest's rows, and an export trained on them."""
    directory, rng, rows = tmp_path_factory.mktemp("maft_import"), np.random.default_rng(0), []
    for n in range(24):
        Image.fromarray(rng.integers(4000, size=(9, 12), dtype=np.uint16)).save(
            directory / f"{n}.png"
        )
        soundfile.write(directory / f"{n}.wav", rng.uniform(-1, 1, 8000), 16_000 if n else 8_000)
        values = {"sog": rng.uniform(0, 9) if n % 5 else "", "cog": 0.5 if n == 5 else 14 * n}
        files = {"sar": f"{n}.png", "audio": f"{n}.wav"}
        rows.append({"label": ["Tug", "Ferry"][n % 2], **files, **values, "draught": n % 7})
    data = import_manifest(
        directory / "data", write_manifest(directory / "m.csv", rows), image_size=32
    )
    params = {"layers": 1, "width": 16, "heads": 2, "pretrained": False, "encoders": "frozen"}
    return directory, rows, export_one_trial(directory, "maft", data, 1, **params)


def import_scenes(maft_import, tmp_path, rows, *options, **layout):
    manifest = write_manifest(tmp_path / "new.csv", rows, **layout)
    model_options = ("--for", maft_import[2].directory, "--root", maft_import[0])
    return invoke_cli(
        "data", "import", "maft", tmp_path / "new", manifest, *model_options, *options
    )


@pytest.mark.parametrize("layout", [{}, {"preamble": "New scenes, May\n\n", "delimiter": ";"}])
def test_unlabeled_scene_is_encoded_as_in_training(maft_import, tmp_path, layout):
    # rows[5] has a blank sog, a cog of 0.5 that looks normalized, and a higher sample rate.
    _, rows, export = maft_import
    row = {name.upper(): rows[5][name] for name in reversed(rows[5]) if name != "label"}
    result = import_scenes(maft_import, tmp_path, [row], **layout)
    assert result.code == 0, result.err
    (new,) = next(open_dataset(tmp_path / "new").iter_tables("test")).to_pylist()
    tables = (table for split in SPLIT_PARTS for table in export.dataset.iter_tables(split))
    (old,) = (row for table in tables for row in table.to_pylist() if row["line"] == 7)
    assert all(new[sensor] == old[sensor] for sensor in ("sar", "acoustic", "ais"))
    (prediction,) = export.load_model().predict(tmp_path / "new").to_pylist()
    assert "label" not in prediction and prediction["sensors"] == "sar+acoustic+ais"


def test_import_preserves_labels_and_row_order(maft_import, tmp_path):
    _, rows, export = maft_import
    labels = ["tug ", "", "Yacht"]
    new = [{"sar": row["sar"], "label": label} for row, label in zip(rows, labels, strict=False)]
    assert "no row has AIS" in import_scenes(maft_import, tmp_path, new).out
    predictions = export.load_model().predict(tmp_path / "new")
    assert predictions["label"].to_pylist() == ["Tug", None, "Yacht"]
    assert predictions["line"].to_pylist() == [2, 3, 4]
    assert invoke_cli("data", "show", tmp_path / "new").code == 0
    search = ("search", "maft", "--data", tmp_path / "new", "--store", tmp_path / "store")
    assert "--for" in invoke_cli(*search).expect_error()


def test_import_rejects_blank_unseen_in_training(maft_import, tmp_path):
    rows = [maft_import[1][1], maft_import[1][2] | {"draught": ""}]
    message = import_scenes(maft_import, tmp_path, rows).expect_error()
    assert "line 3" in message and "draught" in message
    assert (
        "image size"
        in import_scenes(maft_import, tmp_path, rows, "--image-size", 64).expect_error()
    )


def test_new_log_is_scored_with_training_lanes(tmp_path, mfgcn_export, maft_import):
    train_log, test_log = tmp_path / "past.log", tmp_path / "now.log"
    train_log.write_bytes(encode_tag_blocks(generate_river_feed(7200)))
    test_log.write_bytes(
        encode_tag_blocks(generate_river_feed(900, seed=1, start=MIDNIGHT + 86_400, interval=150))
    )
    model = train_and_export(
        import_ais(tmp_path / "both", [train_log], [test_log]), tmp_path, width=8, graphs=2
    )
    args = ("data", "import", "mfgcn", tmp_path / "new", "--ais", test_log, "--for")
    assert "simulated" in invoke_cli(*args, mfgcn_export.directory).expect_error()
    assert "is maft" in invoke_cli(*args, maft_import[2].directory).expect_error()
    assert "--horizon" in invoke_cli(*args, model, "--horizon", 10, 60).expect_error()
    assert invoke_cli(*args, model).code == 0
    new = run_predict(model, tmp_path / "new")
    assert len(new) > 100
    assert new == run_predict(model, tmp_path / "both", "--split", "test")
