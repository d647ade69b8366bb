"""Classification metrics from logits, in NumPy because they run on hundreds of resamples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tidetune.core.metrics import CALIBRATION_BINS, bin_by_confidence, compute_ece, compute_softmax

CURVE_POINTS = 101


def compute_scores(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    if not len(labels) or not np.isfinite(logits).all():
        return dict.fromkeys(("macro_f1", "accuracy", "ece"), float("nan"))
    counts = _compute_confusion_matrix(logits, labels)
    is_observed = counts.sum(axis=0) + counts.sum(axis=1) > 0
    return {
        "macro_f1": float(_compute_class_metrics(counts)["f1"][is_observed].mean()),
        "accuracy": float((logits.argmax(axis=1) == labels).mean()),
        "ece": compute_ece(logits, labels),
    }


def compute_details(
    logits: np.ndarray, labels: np.ndarray, classes: Sequence[str]
) -> dict[str, Any]:
    counts = _compute_confusion_matrix(logits, labels)
    per_class = _compute_class_metrics(counts)
    probabilities = compute_softmax(logits)
    return {
        "per_class": {
            name: {metric: values[index].item() for metric, values in per_class.items()}
            for index, name in enumerate(classes)
        },
        "confusion": {"classes": list(classes), "counts": counts.tolist()},
        "precision_recall": {
            name: _compute_pr_curve(probabilities[:, index], labels == index)
            for index, name in enumerate(classes)
            if counts[index].any()
        },
    }


def compute_reliability(logits: np.ndarray, labels: np.ndarray) -> dict[str, Sequence[float]]:
    """Return the row count, confidence sum and correct count of each ECE bin."""
    bins, confidence, correct = bin_by_confidence(logits, labels)
    bin_weights = {"rows": None, "confidence": confidence, "correct": correct}
    return {
        name: np.bincount(bins - 1, weights, CALIBRATION_BINS).tolist()
        for name, weights in bin_weights.items()
    }


def compute_confusion_matrices(
    logits: np.ndarray, labels: np.ndarray, classes: Sequence[str]
) -> list[dict[str, Any]]:
    """Return the class confusion matrix, after a per-anomaly one if `classes` are anomaly/type."""
    counts = _compute_confusion_matrix(logits, labels)
    matrices = [{"classes": list(classes), "counts": counts.tolist()}]
    class_anomalies = [name.partition("/")[0] for name in classes]
    anomalies = list(dict.fromkeys(class_anomalies))
    if 1 < len(anomalies) < len(classes):
        membership = np.equal.outer(anomalies, class_anomalies).astype(int)
        matrices.insert(
            0, {"classes": anomalies, "counts": (membership @ counts @ membership.T).tolist()}
        )
    return matrices


def _compute_confusion_matrix(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    class_count = logits.shape[1]
    cells = labels * class_count + logits.argmax(axis=1)
    return np.bincount(cells, minlength=class_count * class_count).reshape(class_count, class_count)


def _compute_class_metrics(counts: np.ndarray) -> dict[str, np.ndarray]:
    true_positives, predicted, actual = counts.diagonal(), counts.sum(axis=0), counts.sum(axis=1)
    return {
        "precision": true_positives / np.maximum(predicted, 1),
        "recall": true_positives / np.maximum(actual, 1),
        "f1": 2 * true_positives / np.maximum(predicted + actual, 1),
        "support": actual,
    }


def _compute_pr_curve(scores: np.ndarray, is_positive: np.ndarray) -> dict[str, list[float]]:
    """Sample the curve at the first threshold that reaches each of `CURVE_POINTS` recall values."""
    order = np.argsort(-scores)
    # No threshold separates tied scores, so only the last of each tie is a point on the curve.
    ends = np.flatnonzero(np.diff(scores[order], append=-1))
    true_positives = is_positive[order].cumsum()[ends]
    recall = true_positives / true_positives[-1]
    points = np.unique(np.searchsorted(recall, np.linspace(0, 1, CURVE_POINTS)))
    return {
        "precision": (true_positives / (ends + 1))[points].tolist(),
        "recall": recall[points].tolist(),
    }
