"""Statistics shared by the evaluator, the built-in tasks and the verdict."""

from collections.abc import Iterator

import numpy as np

RESAMPLES = 200
CALIBRATION_BINS = 15


def iter_bootstrap_indices(groups: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each cluster bootstrap resample of `groups` as row indices and draw indices.

    The draws depend only on the set of groups, so every run is scored on the same resamples.
    """
    order = np.argsort(groups, kind="stable")
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    rng = np.random.default_rng(0)
    for _ in range(RESAMPLES):
        sampled = rng.integers(len(sizes), size=len(sizes))
        draws = np.repeat(np.arange(len(sampled)), sizes[sampled])
        first_rows = np.cumsum(sizes[sampled]) - sizes[sampled]
        yield order[(starts[sampled] - first_rows)[draws] + np.arange(len(draws))], draws


def compute_ece(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the expected calibration error, or NaN if `logits` is empty or not finite."""
    if not len(labels) or not np.isfinite(logits).all():
        return float("nan")
    bins, confidence, correct = bin_by_confidence(logits, labels)
    return float(np.abs(np.bincount(bins, weights=correct - confidence)).sum() / len(labels))


def bin_by_confidence(
    logits: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's 1-based confidence bin, its confidence and whether it is correct."""
    confidence = compute_softmax(logits).max(axis=1)
    bins = np.ceil(confidence * CALIBRATION_BINS).astype(int)
    return bins, confidence, logits.argmax(axis=1) == labels


def compute_softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=np.float64)
    return weights / weights.sum(axis=1, keepdims=True)
