"""Datasets and search spaces shared by several benchmarks."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness.packing import Packing, find_fastest_packing, list_packings
from benchmarks.harness.result import log_progress
from tidetune.api.config_loader import load_config
from tidetune.maritime.maft.generate import generate_dataset
from tidetune.maritime.maft.nn.weights import resolve_resnet_weights
from tidetune.search_spaces.config import SearchConfig
from tidetune.search_spaces.document import Document
from tidetune.storage.record.repository import RecordRepository

Content = Mapping[str, Any]


@dataclass(frozen=True)
class MaftSize:
    groups: int
    image_size: int
    widths: tuple[int, ...]
    """Fusion block widths. They scale with `image_size`, which sets the cost of the encoders."""
    pretrained: bool


def generate_maft_data(directory: Path, groups: int, image_size: int, pretrained: bool) -> str:
    """With `pretrained`, also download the weights, so that the download is never timed."""
    if pretrained:
        resolve_resnet_weights()
    log_progress(f"Generating {4 * groups:,} samples at {image_size} px")
    return generate_dataset(directory / "maft", groups=groups, image_size=image_size).uri


def load_preset_space(preset: str) -> dict[str, Any]:
    return dict(Document.open(preset).content["space"])


def build_maft_search(size: MaftSize, epochs: int, directory: Path) -> dict[str, Any]:
    """Use the `maft` preset's space at the paper's batch size, with warm-up scaled to `epochs`.

    The baseline has the median width. The objective is the loss, since F1 is coarse on few rows.
    """
    overrides = {
        "width": list(size.widths),
        "warmup_epochs": {"int": [0, max(1, round(epochs / 12))]},
        "batch_size": 32,
        "pretrained": size.pretrained,
    }
    return {
        "model": "maft",
        "data": generate_maft_data(directory, size.groups, size.image_size, size.pretrained),
        "objective": {"loss": "min"},
        "space": load_preset_space("maft") | overrides,
        "baseline": {"width": size.widths[len(size.widths) // 2]},
    }


def resolve_search(content: Content, directory: Path) -> SearchConfig:
    return load_config(content, RecordRepository(directory))


def sample_configurations(config: SearchConfig, count: int) -> list[dict[str, Any]]:
    """The seed is fixed, so every run gets the same `count` configurations."""
    rng = random.Random(0)
    return [config.space.sample_feasible(rng) or {} for _ in range(count)]


def select_stock_packing(
    data: str, params: Content, seconds: float
) -> tuple[Packing, dict[str, Any]]:
    """Probe each packing for `seconds` before timing starts. With 0, return the first packing."""
    from benchmarks.stock.training import create_training_step

    best, rates = list_packings()[0], dict[str, float]()
    if seconds:
        log_progress("Finding the stock loop's best concurrency")
        best, rates = find_fastest_packing(
            partial(create_training_step, data, params), list_packings(), seconds
        )
    return best, {"stock_packing": str(best), "stock_samples_per_second": rates}
