import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.maritime.commands import run_data_command
from tidetune.maritime.data_check.label_leakage import detect_label_leakage
from tidetune.maritime.data_check.statistics import Examples
from tidetune.maritime.maft.data.images import encode_png
from tidetune.storage.datasets.writer import write_dataset


def write_flawed_dataset(path, model):
    """Duplicate one photo and a blank SAR image across splits; class `c` is in train only."""
    rng = np.random.default_rng(0)

    def build_split(split, labels):
        photos = [encode_png(rng.integers(256, size=(4, 4), dtype=np.uint8)) for _ in labels]
        return split, pa.table(
            {
                "group": [f"{split}{row}" for row in range(len(labels))],
                "label": labels,
                "aerial": [encode_png(np.eye(4, dtype=np.uint8)), *photos[1:]],
                "sar": [encode_png(np.zeros((4, 4), np.uint8))] * len(labels),
                "acoustic": pa.nulls(len(labels), pa.binary()),
                "ais": [[rng.random(), ord(label) + rng.random() / 2] for label in labels],
            }
        )

    labels = {"train": [*"ab" * 10, "c"], "validation": [*"ab" * 3], "test": [*"ab" * 3]}
    info = {"classes": list("abc"), "ais_features": ["noise", "code"], "image_size": 32}
    write_dataset(path, model, [build_split(*entry) for entry in labels.items()], info)
    return path


def test_show_reports_each_defect(tmp_path):
    path = write_flawed_dataset(tmp_path / "data", "maft")
    check = run_data_command("show", path, "--json")["check"]
    assert check["repeats"] == {"aerial": 1}
    assert check["missing_sensors"] == {"aerial": 0, "sar": 0, "acoustic": 1, "ais": 0}
    assert [leak["feature"] for leak in check["giveaways"]] == ["code"]
    output = run_data_command("show", path)
    for warning in ("test split has no row of c", "imbalanced", "repeated across", "code alone"):
        assert warning in output
    assert run_data_command("show", path, "--no-check", "--json")["check"] is None


def test_custom_task_checks_only_class_balance(tmp_path):
    output = run_data_command("show", write_flawed_dataset(tmp_path / "data", "mine:Task"))
    assert "imbalanced" in output and "repeated" not in output


@settings(max_examples=30)
@given(st.integers(0, 10_000), st.integers(2, 6), st.integers(20, 100))
def test_leakage_detection_ignores_noise(seed, class_count, class_size):
    rng = np.random.default_rng(seed)
    label = np.repeat(np.arange(class_count), class_size)
    groups = np.arange(len(label)) // 4
    features = {
        "shuffled code": rng.permutation(class_count)[label] + rng.normal(0, 0.02, len(label)),
        "blank in one class": np.where(label == 0, np.nan, label),
        "noise": rng.normal(size=len(label)),
        "constant": np.ones(len(label)),
        "useful": label + rng.normal(size=len(label)),
        "same within a group": rng.normal(size=len(label))[groups],
    }
    leaks = detect_label_leakage(Examples(features, {"label": label}, groups))
    assert [class_size.feature for class_size in leaks] == ["blank in one class", "shuffled code"]
    assert leaks[0].accuracy == pytest.approx(1)
