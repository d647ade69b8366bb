"""MAFT's end-to-end training samples per second on one device, at the paper's hyperparameters.

Each implementation runs its own training loop, without Ray, in several packings, and the fastest is
reported. On a CPU the device is all the cores. A matrix multiplication measures the peak FLOP/s.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness.packing import (
    Packing,
    StepFactory,
    create_process_pool,
    get_cpu_count,
    list_packings,
    measure_throughput,
)
from benchmarks.harness.result import Result, log_progress
from benchmarks.harness.workloads import generate_maft_data
from benchmarks.stock.training import create_training_step
from tidetune.core.task_loader import apply_task_defaults, get_default_params
from tidetune.maritime.maft.task import MaftTask
from tidetune.storage.datasets.reader import open_dataset
from tidetune.training.devices import has_bf16, prepare_device, reuse_freed_memory
from tidetune.training.local_runner import LocalRunner
from tidetune.training.trainer import Trainer


@dataclass(frozen=True)
class Size:
    groups: int
    """A tidetune round runs complete epochs. With 16 groups an epoch is one batch."""
    image_size: int
    pretrained: bool
    repeats: int
    round_seconds: float
    packings: int


SIZES = {
    "tiny": Size(16, 32, pretrained=False, repeats=2, round_seconds=0, packings=1),
    "reduced": Size(16, 224, pretrained=True, repeats=3, round_seconds=1.5, packings=4),
    "full": Size(4000, 224, pretrained=True, repeats=5, round_seconds=10, packings=4),
}


def run_benchmark(size: Size, directory: Path) -> Result:
    data = generate_maft_data(directory, size.groups, size.image_size, size.pretrained)
    params = get_default_params(apply_task_defaults(MaftTask)) | {"pretrained": size.pretrained}
    candidates = list_packings(oversubscribed=False)[: size.packings]
    no_loader = list(dict.fromkeys(replace(packing, loaders=0) for packing in candidates))

    def measure_best(
        name: str, factory: StepFactory, choices: Sequence[Packing], seconds: float
    ) -> list[float]:
        rates = {}
        for packing in choices:
            log_progress(f"{name}: {packing}")
            rates[str(packing)] = measure_throughput(factory, packing, size.repeats, seconds)
        medians[name] = {packing: statistics.median(rounds) for packing, rounds in rates.items()}
        return max(rates.values(), key=statistics.median)

    medians: dict[str, dict[str, float]] = {}
    ours = measure_best(
        "ours", partial(_create_epoch_step, data, params), no_loader, size.round_seconds
    )
    stock = measure_best(
        "stock", partial(create_training_step, data, params), candidates, size.round_seconds
    )
    peak = max(
        measure_best("matrix_gflops", _create_matmul_step, no_loader[:1], size.round_seconds / 3)
    )
    with create_process_pool(1) as pool:
        sample_gflop = pool.submit(_count_gflop_per_sample, data, params).result()
    achieved = sample_gflop * statistics.median(ours)
    details = {
        "by_packing": medians,
        "our_gflop_per_sample": sample_gflop,
        "our_gflops": achieved,
        "peak_gflops": peak,
        "share_of_peak": achieved / peak,
    }
    return Result("samples per second", True, ours, stock, details=details)


def _create_trainer(data: str, params: dict[str, Any], threads: int) -> Trainer:
    reuse_freed_memory()  # as a search's worker does
    return LocalRunner(MaftTask, open_dataset(data), threads).create_trainer(params, epochs=10**6)


def _create_epoch_step(data: str, params: dict[str, Any], packing: Packing) -> Callable[[], float]:
    trainer = _create_trainer(data, params, packing.threads)

    def run_step() -> float:
        trainer.train_epoch().item()  # item() synchronizes with the device
        return trainer.train_loader.sample_count

    return run_step


def _create_matmul_step(packing: Packing) -> Callable[[], float]:
    """Return a step that multiplies square matrices in the training dtype and returns GFLOP."""
    device = prepare_device(packing.threads)
    dimension, matmul_count = (8192, 16) if packing.on_gpu else (2048, 1)
    dtype = torch.bfloat16 if has_bf16(device) else torch.float32
    left, right, out = torch.randn(3, dimension, dimension, device=device, dtype=dtype)

    def run_step() -> float:
        for _ in range(matmul_count):
            torch.mm(left, right, out=out)
        out[0, 0].item()
        return matmul_count * 2 * dimension**3 / 1e9

    return run_step


def _count_gflop_per_sample(data: str, params: dict[str, Any]) -> float:
    """Count the forward and backward GFLOP actually executed, excluding skipped images."""
    trainer = _create_trainer(data, params, get_cpu_count())
    batch = next(trainer.train_loader.iter_batches(params["batch_size"]))
    # The counter omits in-place operators, and Winograd's weight gradient uses one.
    formulas = {torch.ops.aten.baddbmm_: _count_baddbmm_flop}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        trainer.evaluator.forward(batch).sum().backward()
    return counter.get_total_flops() / 1e9 / len(batch["group"])


def _count_baddbmm_flop(_: torch.Size, left: torch.Size, right: torch.Size, **options: Any) -> int:
    return 2 * math.prod(left) * right[-1]
