"""Detect label leakage: single features that predict a target almost perfectly."""

from dataclasses import dataclass

import numpy as np

from tidetune.maritime.data_check.statistics import Examples

LEAKAGE_THRESHOLD = 0.98
_MAX_PER_CLASS = 500
_MIN_EXAMPLES = 16
"""With fewer examples, an uninformative feature too often separates two classes by chance."""
_MIN_PER_CLASS = 4


@dataclass(frozen=True)
class LabelLeak:
    feature: str
    target: str
    accuracy: float
    """Balanced accuracy (mean class recall) on held-out groups."""


def subsample_examples(examples: Examples) -> Examples:
    """Sample up to `_MAX_PER_CLASS` examples from each class of each target."""
    rng = np.random.default_rng(0)
    rows = [
        rng.permutation(np.flatnonzero(target == name))[:_MAX_PER_CLASS]
        for target in examples.targets.values()
        for name in np.unique(target)
    ]
    return examples.take(np.unique(np.concatenate([np.empty(0, int), *rows])))


def detect_label_leakage(examples: Examples) -> list[LabelLeak]:
    """Return each feature that reaches `LEAKAGE_THRESHOLD`, with the first such target."""
    examples = subsample_examples(examples)
    leaks: dict[str, LabelLeak] = {}
    for name, target in examples.targets.items():
        rows, classes, fold = _assign_folds(target, examples.groups)
        if len(rows) < _MIN_EXAMPLES or classes.max() == 0:
            continue
        for feature in examples.features.keys() - leaks.keys():
            accuracy = _compute_accuracy(examples.features[feature][rows], classes, fold)
            if accuracy >= LEAKAGE_THRESHOLD:
                leaks[feature] = LabelLeak(feature, name, accuracy)
    return sorted(leaks.values(), key=lambda leak: leak.feature)


def _assign_folds(
    target: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row indices, class indices and folds of the classes present in both folds."""
    names, classes, counts = np.unique(target, return_inverse=True, return_counts=True)
    _, group = np.unique(groups, return_inverse=True)
    group_folds = np.full(group.max(initial=0) + 1, -1)
    for class_index in np.argsort(counts, kind="stable"):
        unassigned = np.unique(group[(classes == class_index) & (group_folds[group] < 0)])
        group_folds[unassigned] = np.arange(len(unassigned)) % 2
    fold = group_folds[group]
    fold1_counts = np.bincount(classes, fold, len(names))
    usable = (counts >= _MIN_PER_CLASS) & (fold1_counts > 0) & (fold1_counts < counts)
    rows = np.flatnonzero(usable[classes])
    return rows, np.unique(classes[rows], return_inverse=True)[1], fold[rows]


def _compute_accuracy(values: np.ndarray, classes: np.ndarray, fold: np.ndarray) -> float:
    """Return the two-fold balanced accuracy of 1-nearest-neighbor. NaN is a distinct value."""
    finite = values[np.isfinite(values)].astype(float)
    if not len(finite):
        return 0.0
    values = np.where(np.isfinite(values), values, finite.min() - 2 * np.ptp(finite) - 1)
    predictions, weights = np.empty_like(classes), 1 / np.bincount(classes)
    for train_mask in (fold == 0, fold == 1):
        levels, level = np.unique(values[train_mask], return_inverse=True)
        votes = np.zeros((len(levels), len(weights)))
        np.add.at(votes, (level, classes[train_mask]), weights[classes[train_mask]])
        nearest = np.searchsorted((levels[1:] + levels[:-1]) / 2, values[~train_mask])
        predictions[~train_mask] = votes.argmax(axis=1)[nearest]
    return float((np.bincount(classes, predictions == classes) * weights).mean())
