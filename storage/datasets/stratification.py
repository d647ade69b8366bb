"""Stratified assignment of groups to the parts of a dataset."""

from collections.abc import Collection, Mapping

import numpy as np

from tidetune.core.splits import describe_part

MAX_CLASS_COUNT = 1000
_MAX_LISTED_CLASSES = 5


def stratify_groups(
    group_count: int, class_members: list[np.ndarray], fractions: np.ndarray
) -> np.ndarray:
    """Return each group's index into `fractions`, which lists the parts in priority order.

    `class_members` holds each class's sorted group indices. The indices must be in random order
    with respect to the data. A class gets one group per part before any part gets a second.
    """
    parts = np.full(group_count, -1, np.int8)
    for members in [*sorted(class_members, key=len), np.arange(group_count)]:
        unassigned = members[parts[members] < 0]
        counts = np.bincount(parts[members] + 1, minlength=len(fractions) + 1)[1:]
        quotas = np.zeros(len(fractions), int)
        quotas[np.flatnonzero(counts == 0)[: len(unassigned)]] = 1
        if remainder := len(unassigned) - quotas.sum():
            deficits = np.maximum(fractions * len(members) - counts - quotas, 0).cumsum()
            quotas += np.diff(np.rint(remainder * deficits / deficits[-1]).astype(int), prepend=0)
        parts[unassigned] = np.repeat(np.arange(len(fractions)), quotas)
    return parts


def describe_missing_classes(classes_by_part: Mapping[str, Collection[str]]) -> dict[str, str]:
    """Return a message for each part that lacks a class of another part."""
    classes = {name for names in classes_by_part.values() for name in names}
    messages = {}
    for part, names in classes_by_part.items():
        if missing := sorted(classes.difference(names)):
            listed = ", ".join(missing[:_MAX_LISTED_CLASSES])
            if missing[_MAX_LISTED_CLASSES:]:
                listed += f" and {len(missing) - _MAX_LISTED_CLASSES} more"
            messages[part] = f"{describe_part(part).capitalize()} has no row of the class {listed}."
    return messages
