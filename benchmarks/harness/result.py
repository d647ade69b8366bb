"""Benchmark results and their JSON and text formats."""

import math
import platform
import re
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness.packing import get_cpu_count


@dataclass(frozen=True)
class Result:
    unit: str
    higher_is_better: bool
    ours: Sequence[float]
    """One value per repeat. Infinity means that the target was never reached."""
    stock: Sequence[float]
    """Paired with `ours`, or empty if the stock tools have no equivalent."""
    scores: Mapping[str, Any] = field(default_factory=dict)
    """Quality metrics of the timed models."""
    details: Mapping[str, Any] = field(default_factory=dict)
    extra_keys: Mapping[str, Any] = field(default_factory=dict)
    """Further top-level keys of the JSON document."""

    def compute_ratios(self) -> list[float]:
        """A ratio above 1 means that `ours` is better than `stock`."""
        pairs = zip(self.ours, self.stock, strict=True) if self.stock else ()
        fractions = (pair if self.higher_is_better else pair[::-1] for pair in pairs)
        return [numerator / denominator for numerator, denominator in fractions if denominator > 0]

    def to_dict(self) -> dict[str, Any]:
        """Values are medians over the repeats. Unmeasured values are None."""
        ratios = self.compute_ratios()
        return _round_floats(
            {
                "ours": statistics.median(self.ours),
                "stock": statistics.median(self.stock) if self.stock else None,
                "unit": self.unit,
                "ratio": statistics.median(ratios) if ratios else None,
                "spread": [min(ratios), max(ratios)] if len(ratios) > 1 else None,
                "repeats": {"ours": self.ours, "stock": self.stock},
                **self.extra_keys,
                "scores": self.scores,
                "details": self.details,
            }
        )


def _round_floats(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _round_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_round_floats(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.4g}") if math.isfinite(value) else None
    return value


def format_lines(document: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    for key, value in document.items():
        if isinstance(value, list) and value and isinstance(value[0], Mapping):
            yield f"{indent}{key}:"
            for row in value:
                yield f"{indent}  - " + ", ".join(f"{name} {cell}" for name, cell in row.items())
        elif not isinstance(value, Mapping):
            yield f"{indent}{key}: {'-' if value is None else value}"
        elif value:
            yield f"{indent}{key}:"
            yield from format_lines(value, indent + "  ")


def log_progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def describe_hardware() -> str:
    import torch

    from tidetune.training.devices import has_bf16

    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    gpu_count = torch.cuda.device_count()
    supports_bf16 = has_bf16(torch.device("cuda" if gpu_count else "cpu"))
    parts = [
        f"{gpu_count} x {torch.cuda.get_device_name()}" if gpu_count else "no GPU",
        f"{get_cpu_count()} cores of {match[1] if match else platform.machine()}",
        "bf16" if supports_bf16 else "no bf16",
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        *(f"{package} {metadata.version(package)}" for package in ("torch", "ray")),
    ]
    return ", ".join(parts)
