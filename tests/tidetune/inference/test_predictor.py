import io
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import compress, product

import numpy as np
import pyarrow as pa
import pytest
import soundfile
import torch
from PIL import Image

import tidetune
from tests.tidetune.inference.helpers import build_variant
from tidetune.inference.predictor import SingleSamplePredictor
from tidetune.maritime.maft.generator.tracks import AIS_FEATURES
from tidetune.maritime.maft.sensors import SENSORS


def get_probabilities(result):
    return list(result["probabilities"].values())


def assert_matches_batch(model, row, tolerance):
    decoded = model.decode_rows(pa.Table.from_pylist([row]))
    for mask in list(product((True, False), repeat=len(model.adapter.sensors)))[:-1]:
        sensors = list(compress(model.adapter.sensors, mask))
        table = pa.Table.from_pylist([{name: row[name] for name in sensors}])
        result = model.predict_one(**{name: decoded[name][0] for name in sensors})
        expected = model.probabilities(model.samples(table))[0]
        assert get_probabilities(result) == pytest.approx(expected, abs=tolerance)
        assert result["probabilities"][result["prediction"]] == max(get_probabilities(result))


@pytest.mark.parametrize("name", ["frozen_export", "finetuned_export"])
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 5e-4), (True, 0.05)])
def test_predict_one_matches_batch_for_all_sensor_subsets(name, bf16, tolerance, request):
    export = request.getfixturevalue(name)
    assert_matches_batch(export.load_model(bf16=bf16), export.test_rows.to_pylist()[0], tolerance)


@pytest.mark.parametrize("fusion", ["early", "mid", "decision"])
def test_predict_one_matches_batch_for_fusion_variants(finetuned_export, fusion):
    sensors = "aerial+sar+ais" if fusion == "early" else "sar+ais"
    model = build_variant(finetuned_export.load_model(), fusion=fusion, sensors=sensors)
    assert_matches_batch(model, finetuned_export.test_rows.to_pylist()[0], 1e-5)


def test_concurrent_calls_return_their_own_prediction(frozen_export, monkeypatch):
    model, barrier = frozen_export.load_model(), threading.Barrier(2, timeout=30)
    images = np.random.default_rng(0).integers(256, size=(2, 32, 32), dtype=np.uint8)
    images[0] //= 8
    expected = [model.predict_one(sar=image) for image in images]

    def set_attribute_and_wait(predictor, name, value):
        """Force the race: each thread writes shared state before either reads it."""
        object.__setattr__(predictor, name, value)
        barrier.wait()

    monkeypatch.setattr(SingleSamplePredictor, "__setattr__", set_attribute_and_wait)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda image: model.predict_one(sar=image), images)) == expected
    assert expected[0] != expected[1]


def test_absent_sensor_skips_resnet(frozen_export):
    model, calls = frozen_export.load_model(), []
    sar = model.decode_rows(frozen_export.test_rows)["sar"][0]
    model.predict_one(sar=sar)
    register_hook = torch.nn.modules.module.register_module_forward_hook
    with register_hook(lambda module, *_: calls.append(type(module).__name__)):
        model.predict_one(sar=sar)
    assert calls.count("ResNet") == 1 and "BatchNorm2d" not in calls


def test_prediction_is_independent_of_input_format(frozen_export, tmp_path):
    model, row = frozen_export.load_model(), frozen_export.test_rows.to_pylist()[0]
    (tmp_path / "ship.png").write_bytes(row["aerial"])
    image = Image.open(io.BytesIO(row["aerial"]))
    expected = model.predict_one(aerial=np.asarray(image), ais=row["ais"])
    for source in (row["aerial"], image, image.convert("RGBA"), tmp_path / "ship.png"):
        assert model.predict_one(aerial=source, ais=row["ais"], sar=None) == expected
    features = {
        n: value * scale for (n, scale), value in zip(AIS_FEATURES.items(), row["ais"], strict=True)
    }
    result = model.predict_one(aerial=image, ais=dict(reversed(features.items())))
    assert get_probabilities(result) == pytest.approx(get_probabilities(expected), abs=1e-4)


def test_images_are_padded_and_recordings_become_spectrograms(frozen_export, tmp_path):
    wide = np.full((40, 120, 3), 60, np.uint8)
    wide[10:30, 50:70] = 255
    soundfile.write(tmp_path / "tone.wav", np.sin(np.arange(44_100) / 10), 44_100)
    arrays = frozen_export.load_model().adapter.preprocess_sample(
        {"aerial": wide, "acoustic": tmp_path / "tone.wav"}
    )
    bright = arrays["aerial"][0, :, :, 0] > 150
    assert abs(bright.any(0).sum() - bright.any(1).sum()) <= 1 and bright.any()
    assert arrays["acoustic"].std() > 0 and arrays["present"].tolist() == [[1, 0, 1, 0]]


@pytest.mark.parametrize(
    ("readings", "message"),
    [
        ({}, "at least one"),
        ({"aerial": np.zeros((32, 32, 3), np.uint8)}, "reads sar, ais"),
        ({"radar": b""}, "no sensor named radar"),
        ({"sar": b"text"}, "not in a known image format"),
        ({"sar": "absent.png"}, "is missing"),
        ({"sar": np.zeros((2, 3, 4, 5))}, "not an image"),
        ({"ais": {"speed": 3}}, "each of signal_present"),
        ({"ais": [np.nan] * 12}, "finite number"),
        ({"ais": [12.0] * 12}, "pass a dict"),
    ],
)
def test_predict_one_rejects_invalid_reading(finetuned_export, readings, message):
    with pytest.raises(tidetune.InputError, match=message):
        finetuned_export.load_model().predict_one(**readings)


@pytest.mark.gpu
def test_cuda_graph_matches_batch_with_latency_below_3_ms(finetuned_export):
    model = finetuned_export.load_model()
    model.export = replace(model.export, info=model.info | {"image_size": 224})
    model = build_variant(model, "cuda", bf16=True, sensors="all", layers=6, heads=8, width=320)
    row = finetuned_export.test_rows.to_pylist()[0]
    assert_matches_batch(model, row, 0.02)
    assert model._predictor._graph._graph is not None
    decoded, latencies = model.decode_rows(pa.Table.from_pylist([row])), []
    for _ in range(51):
        start_time = time.perf_counter()
        model.predict_one(**{name: decoded[name][0] for name in SENSORS})
        latencies.append(time.perf_counter() - start_time)
    assert statistics.median(latencies) < 0.003
