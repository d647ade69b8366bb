"""The per-shard statistics that a built-in task supplies to the dataset check."""

import hashlib
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class SensorContents:
    present: dict[str, np.ndarray]
    """By sensor, a mask of the rows in which it is present."""
    digests: dict[str, list[bytes | None]]
    """By sensor, a hash of each row's content. None where a duplicate would not be leakage."""


@dataclass(frozen=True)
class Examples:
    """Every array has one entry per example."""

    features: dict[str, np.ndarray]
    targets: dict[str, np.ndarray]
    groups: np.ndarray

    def take(self, rows: np.ndarray) -> Examples:
        features, targets = (
            {name: values[rows] for name, values in columns.items()}
            for columns in (self.features, self.targets)
        )
        return Examples(features, targets, self.groups[rows])

    @classmethod
    def concatenate(cls, chunks: list[Examples]) -> Examples:
        features, targets = (
            {name: np.concatenate([chunk[name] for chunk in columns]) for name in columns[0]}
            for columns in ([p.features for p in chunks], [p.targets for p in chunks])
        )
        return cls(features, targets, np.concatenate([chunk.groups for chunk in chunks]))


def compute_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]
