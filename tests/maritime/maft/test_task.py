import numpy as np
import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file, save_file
from torchvision.models import resnet18
from torchvision.transforms.functional import normalize

from tidetune.core.errors import InputError
from tidetune.maritime.maft.generate import generate_dataset
from tidetune.maritime.maft.nn import weights
from tidetune.maritime.maft.task import MaftTask
from tidetune.training.local_runner import train_locally

SMALL_PARAMS = {"layers": 1, "width": 32, "heads": 2, "dropout": 0.0, "modality_dropout": 0.1}
SMALL_PARAMS |= {"fusion": "attention"}
SMALL_PARAMS |= {"norm": "post", "encoders": "frozen", "sensors": "all", "pretrained": True}


@pytest.fixture
def task(small_dataset):
    return MaftTask(small_dataset.info)


@pytest.fixture
def rows(small_dataset):
    return next(small_dataset.iter_tables("train")).slice(0, 4)


def replace_cells(table, row, **cells):
    records = table.to_pylist()
    records[row].update(cells)
    return pa.Table.from_pylist(records, table.schema)


def test_decode_returns_compact_arrays_and_masks_nulls(task, rows):
    arrays = task.decode(replace_cells(rows, 1, sar=None, ais=None))
    assert {name: (values.shape, values.dtype.name) for name, values in arrays.items()} == {
        "aerial": ((4, 32, 32, 3), "uint8"),
        "sar": ((4, 32, 32, 1), "uint8"),
        "acoustic": ((4, 32, 32, 1), "uint8"),
        "ais": ((4, 12), "float32"),
        "present": ((4, 4), "bool"),
        "label": ((4,), "int64"),
    }
    assert np.argwhere(~arrays["present"]).tolist() == [[1, 1], [1, 3]]
    assert [task.info["classes"][label] for label in arrays["label"]] == rows["label"].to_pylist()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"sar": b"not an image"}, "image in the column sar"),
        ({"ais": [1.0]}, "12 finite numbers"),
        ({"ais": [np.nan] * 12}, "12 finite numbers"),
        ({"label": "submarine"}, "'submarine' is not among"),
        (dict.fromkeys(["aerial", "sar", "acoustic", "ais"]), "are empty"),
    ],
)
def test_decode_error_identifies_invalid_row(task, rows, cells, message):
    with pytest.raises(InputError, match=rf"row 2 \(group scene-000000\).*{message}"):
        task.decode(replace_cells(rows, 2, **cells))


def test_decode_rejects_missing_info_keys(rows):
    with pytest.raises(InputError, match="no classes, image_size, ais_features"):
        MaftTask({}).decode(rows)


@pytest.mark.parametrize("sensor", ["aerial", "sar"])
def test_initial_encoders_match_torchvision(task, rows, sensor):
    reference = resnet18().eval()
    reference.load_state_dict(load_file(weights.resolve_resnet_weights()))
    reference.fc = torch.nn.Identity()
    arrays = task.decode(rows)
    images = torch.from_numpy(arrays[sensor])
    pixels = images.permute(0, 3, 1, 2).expand(-1, 3, -1, -1) / 255
    expected = reference(normalize(pixels, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))

    params = SMALL_PARAMS | {"sensors": sensor}
    frozen = task.view(arrays, params, training=True)
    assert set(frozen) == {sensor, "present", "label"}
    torch.testing.assert_close(torch.tensor(frozen[sensor]).float(), expected, atol=1e-3, rtol=2e-3)

    params |= {"encoders": "finetune"}
    model = task.build(params).eval()
    task.initialise(model, params, {})
    backbone = model.encoders[sensor].layers[0]
    torch.testing.assert_close(backbone(images), expected, atol=1e-4, rtol=1e-4)


def test_standardization_excludes_absent_rows(task, rows):
    params = SMALL_PARAMS | {"sensors": "ais"}
    samples = task.view(task.decode(replace_cells(rows, 0, ais=None)), params, training=True)
    model = task.build(params)
    task.initialise(model, params, task.summarise(samples))
    reloaded = task.build(params)
    reloaded.load_state_dict(model.state_dict())
    scaled = reloaded.encoders["ais"].layers[0](torch.from_numpy(samples["ais"][1:]))
    assert scaled.mean(dim=0).abs().max() < 1e-5
    assert scaled.square().mean() == pytest.approx(1, abs=1e-4)


def test_frozen_encoder_accuracy_exceeds_random_baseline(tmp_path):
    dataset = generate_dataset(tmp_path, groups=120, image_size=48, workers=1)
    result = train_locally(MaftTask, dataset, SMALL_PARAMS | {"lr": 3e-3}, epochs=12)
    assert result["test"]["accuracy"] > 0.45


def test_fine_tuning_reduces_loss(small_dataset):
    params = SMALL_PARAMS | {"encoders": "finetune", "sensors": "acoustic+ais", "lr": 1e-3}
    curve = train_locally(MaftTask, small_dataset, params, epochs=6)["curve"]
    assert curve[-1]["train_loss"] < 0.8 * curve[0]["train_loss"]


def test_check_rejects_unknown_sensors(task):
    with pytest.raises(InputError, match="aerial, sar, acoustic, ais joined by"):
        task.check({"sensors": ["all", "aerial+lidar"], "pretrained": [False]})


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def test_cached_weights_load_offline(request):
    cached_path = weights.resolve_resnet_weights()
    request.getfixturevalue("offline")
    assert weights.resolve_resnet_weights() == cached_path


def test_download_failure_raises_only_if_weights_are_required(task, offline, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    task.check({"sensors": ["all"], "pretrained": [False]})
    task.check({"sensors": ["ais"], "pretrained": [True]})
    with pytest.raises(InputError, match=f"could not be downloaded.*{weights.WEIGHTS_ENV_VAR}"):
        task.check({"sensors": ["all"], "pretrained": [False, True]})


def test_local_weights_file_must_be_resnet18(monkeypatch, tmp_path):
    path = tmp_path / "weights.safetensors"
    monkeypatch.setenv(weights.WEIGHTS_ENV_VAR, str(path))
    with pytest.raises(InputError, match="cannot be read"):
        weights.resolve_resnet_weights()
    save_file({"conv1.weight": torch.zeros(64, 3, 7, 7)}, path)
    with pytest.raises(InputError, match="does not contain a ResNet-18"):
        weights.resolve_resnet_weights()
    save_file(resnet18().state_dict(), path)
    assert weights.resolve_resnet_weights() == path
