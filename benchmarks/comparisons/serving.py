"""Latency of an exported MAFT, at the paper's hyperparameters, on one sample with every sensor.

Each implementation takes decoded pixels and returns probabilities. `stock` is the same architecture
from torchvision and `nn.TransformerEncoder`, in float32 or under autocast, whichever is faster. The
measurements are interleaved, so that background load affects all equally. The weights are trained
for one epoch only, which does not affect latency.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tidetune
from benchmarks.harness.packing import get_cpu_count
from benchmarks.harness.result import Result, log_progress
from benchmarks.harness.workloads import generate_maft_data
from benchmarks.stock.maft import StockMaft
from tidetune.inference.onnx_export import import_onnx_runtime
from tidetune.inference.prediction_writer import write_predictions
from tidetune.maritime.maft.generate import generate_dataset
from tidetune.maritime.maft.sensors import SENSORS
from tidetune.storage.datasets.reader import open_dataset
from tidetune.storage.exports import ONNX

_TRAINING_GROUPS, _WARMUP_CALLS = 12, 5


@dataclass(frozen=True)
class Size:
    image_size: int
    groups: int
    """Groups in the dataset that `predict` scores. A group has four rows."""
    samples: int
    """Predictions per implementation per repeat."""
    repeats: int


SIZES = {
    "tiny": Size(32, groups=12, samples=2, repeats=2),
    "reduced": Size(224, groups=50, samples=30, repeats=3),
    "full": Size(224, groups=1000, samples=200, repeats=5),
}


def run_benchmark(size: Size, directory: Path) -> Result:
    export_path, device = (
        _train_and_export(size, directory),
        "cuda" if torch.cuda.is_available() else "cpu",
    )
    data = generate_maft_data(directory, size.groups, size.image_size, pretrained=False)
    torch.set_num_threads(get_cpu_count())
    model, float32_model = (
        tidetune.load(export_path, device=device, bf16=bf16) for bf16 in (True, False)
    )
    samples = model.samples(next(open_dataset(data).iter_tables("test")).slice(0, 1))
    inputs = {sensor: samples[sensor][0] for sensor in SENSORS}
    predictors = {
        "ours": partial(model.predict_one, **inputs),
        "stock_float32": _build_stock_predictor(model, samples, device, bf16=False),
        "stock_autocast": _build_stock_predictor(model, samples, device, model.precision == "bf16"),
        "ours_float32": partial(float32_model.predict_one, **inputs),
        "ours_aerial_and_ais": partial(
            model.predict_one, aerial=inputs["aerial"], ais=inputs["ais"]
        ),
        "onnx_runtime_cpu": _build_onnx_predictor(export_path, samples),
    }
    times: dict[str, list[list[float]]] = {name: [] for name in predictors}
    for repeat in range(size.repeats):
        log_progress(f"Repeat {repeat + 1} of {size.repeats}")
        for name, predict_sample in predictors.items():
            times[name].append(_measure_latencies_ms(predict_sample, size.samples))
    log_progress("Predicting")
    start_time = time.perf_counter()
    rows = write_predictions(model, data, directory / "predictions.csv")["rows"]
    details = {
        "predict_rows_per_second": rows / (time.perf_counter() - start_time),
        "precision": model.precision,
        "median_ms": {name: float(np.median(values)) for name, values in times.items()},
        "95th_percentile_ms": {name: float(np.percentile(t, 95)) for name, t in times.items()},
    }
    fastest = min(("stock_float32", "stock_autocast"), key=lambda key: np.median(times[key]))
    ours, stock = (list(map(statistics.median, times[key])) for key in ("ours", fastest))
    return Result("ms per sample", False, ours, stock, details=details)


def _train_and_export(size: Size, directory: Path) -> Path:
    log_progress("Training for one epoch, and exporting")
    dataset = generate_dataset(
        directory / "trained", groups=_TRAINING_GROUPS, image_size=size.image_size
    )
    content = {"name": "served", "model": "maft", "data": dataset.uri, "confirm": False}
    content |= {"space": {"pretrained": False}, "budget": {"trials": 1, "epochs": 1}}
    tidetune.search(content, store=directory / "store").export(directory / "export", onnx=True)
    return directory / "export"


def _build_stock_predictor(
    model: tidetune.Model, samples: dict[str, np.ndarray], device: str, bf16: bool
) -> Callable[[], Any]:
    training_ais = torch.randn(2, samples["ais"].shape[1])
    stock = StockMaft(model.settings, len(model.classes), training_ais).to(device).eval()

    @torch.inference_mode()
    def predict_sample() -> np.ndarray:
        batch = {sensor: torch.tensor(samples[sensor], device=device) for sensor in SENSORS}
        with torch.autocast(device, torch.bfloat16, bf16):
            return stock(batch).float().softmax(1).cpu().numpy()

    return predict_sample


def _build_onnx_predictor(export_path: Path, samples: dict[str, np.ndarray]) -> Callable[[], Any]:
    runtime = import_onnx_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = get_cpu_count()
    session = runtime.InferenceSession(export_path / ONNX, options, ["CPUExecutionProvider"])
    return partial(session.run, None, {n.name: samples[n.name] for n in session.get_inputs()})


def _measure_latencies_ms(predict_sample: Callable[[], Any], count: int) -> list[float]:
    times = []
    for _ in range(_WARMUP_CALLS + count):
        start_time = time.perf_counter()
        predict_sample()
        times.append(1000 * (time.perf_counter() - start_time))
    return times[_WARMUP_CALLS:]
