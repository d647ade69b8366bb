"""Stratified split assignment. Rows that share a group or any content get the same split."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import product

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tidetune.maritime.maft.data.splits import SPLITS, TEST_FRACTION, VALIDATION_FRACTION

_TRAIN, _VALIDATION, _TEST = range(3)
_FRACTIONS = np.array([1 - VALIDATION_FRACTION - TEST_FRACTION, VALIDATION_FRACTION, TEST_FRACTION])
_UNASSIGNED = len(SPLITS)


def find_components(key_columns: Iterable[Sequence[Hashable | None]], row_count: int) -> np.ndarray:
    """Return each row's connected component. Equal keys in any of `key_columns` link two rows."""
    pairs = []
    for keys in key_columns:
        first_rows: dict[Hashable, int] = {}
        pairs += [(row, first_rows.setdefault(key, row)) for row, key in enumerate(keys) if key]
    graph = coo_array((np.ones(len(pairs)), np.array(pairs).T), shape=(row_count, row_count))
    return connected_components(graph, directed=False)[1]


def assign_splits(
    components: np.ndarray, labels: Sequence[str], preset: Sequence[str | None], seed: int
) -> np.ndarray:
    """Return each row's split: its `preset` entry, or else one stratified by `labels`.

    A component with two given splits takes the first in `SPLITS`, so no training row is evaluated.
    """
    counts = np.zeros((components.max() + 1, len(set(labels))))
    np.add.at(counts, (components, np.unique(labels, return_inverse=True)[1]), 1)
    split = np.full(len(counts), _UNASSIGNED)
    np.minimum.at(
        split, components, [SPLITS.index(name) if name else _UNASSIGNED for name in preset]
    )
    # Splits that are missing from `preset` are filled from train.
    missing = [index for index in (_VALIDATION, _TEST) if SPLITS[index] not in preset]
    targets = [_TRAIN, *missing]
    if missing:
        split[split == _TRAIN] = _UNASSIGNED if None not in preset else _TRAIN
    pool = np.random.default_rng(seed).permutation(np.flatnonzero(split == _UNASSIGNED))
    pool = pool[np.argsort(-counts[pool].sum(axis=1), kind="stable")]

    quota = _FRACTIONS[targets, None] / _FRACTIONS[targets].sum() * counts[pool].sum(axis=0) + 1e-9
    totals = np.zeros_like(quota)
    for component in pool:
        index = int(((1 - (totals + counts[component] / 2) / quota) @ counts[component]).argmax())
        totals[index] += counts[component]
        split[component] = targets[index]
    # Ensure one component per split, then one per class, then two for validation, which is halved.
    presence, any_class = counts > 0, np.ones((len(counts), 1), bool)
    for strata, minimum, indices in (
        (any_class, 1, missing),
        (presence, 1, missing[::-1]),
        (presence, 2, missing),
    ):
        for index, stratum in product(indices, strata.T):
            if stratum[split == index].sum() < minimum and (minimum == 1 or index == _VALIDATION):
                split[_find_donor(pool[stratum[pool]], split, presence, minimum)] = index
    return np.array(SPLITS)[split[components]]


def _find_donor(
    pool: np.ndarray, split: np.ndarray, presence: np.ndarray, minimum: int
) -> np.ndarray:
    """Return the last candidate, if any, whose removal leaves `minimum` per class in train."""
    is_scarce = presence[split == _TRAIN].sum(axis=0) <= minimum
    return pool[(split[pool] == _TRAIN) & ~(presence[pool] & is_scarce).any(axis=1)][-1:]
