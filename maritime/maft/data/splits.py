"""Assign groups and source assets to splits before composition, to prevent leakage."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from tidetune.core.splits import SPLIT_PARTS

SPLITS = ("train", "validation", "test")
VALIDATION_FRACTION = 0.12
TEST_FRACTION = 0.2


class Asset(Protocol):
    @property
    def digest(self) -> str:
        """A content hash, independent of the file name."""


def compute_split_sizes(count: int, min_size: int) -> dict[str, int]:
    """Apply the paper's split proportions. If `count` is too small, train has priority."""
    available = max(0, count - min_size)
    test = min(available, max(min_size, round(TEST_FRACTION * count)))
    validation = min(available - test, max(min_size, round(VALIDATION_FRACTION * count)))
    return {"train": count - validation - test, "validation": validation, "test": test}


def assign_asset_parts[A: Asset](
    assets: Iterable[A], rng: np.random.Generator, first_half: int = 0
) -> dict[str, list[A]]:
    """Assign each distinct digest to one part, independent of file names and `assets` order.

    The validation half with the index `first_half` gets the extra asset of an odd count.
    """
    by_digest = {asset.digest: asset for asset in assets}
    sizes = compute_split_sizes(len(by_digest), min_size=1)
    if sizes["validation"] == 1 and sizes["train"] > 1:  # one asset for each half
        sizes |= {"train": sizes["train"] - 1, "validation": 2}
    digests = iter(rng.permutation(sorted(by_digest)))
    by_part: dict[str, list[A]] = {part: [] for parts in SPLIT_PARTS.values() for part in parts}
    for split, parts in SPLIT_PARTS.items():
        for index in range(sizes[split]):
            by_part[parts[(first_half + index) % len(parts)]].append(by_digest[next(digests)])
    return by_part
