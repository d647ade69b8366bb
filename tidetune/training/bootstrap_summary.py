"""What the record stores of a checkpoint's bootstrap scores on the test split."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def summarize_bootstrap(
    resampled: Mapping[str, Sequence[float]], groups: np.ndarray
) -> dict[str, Any]:
    """Return the `intervals`, `resampled` and `groups` entries of `TrialRow.test`.

    `resampled` has each metric's value on every resample that `iter_bootstrap_indices` draws from
    `groups`. Two results with the same `groups` entry share those resamples, so they can be paired.
    """
    unique_groups = np.unique(groups).tolist()
    finite = {
        name: [*filter(np.isfinite, scores)] if len(unique_groups) > 1 else []
        for name, scores in resampled.items()
    }
    return {
        "intervals": {
            name: np.percentile(scores, [2.5, 97.5]).tolist()
            for name, scores in finite.items()
            if scores
        },
        "resampled": dict(resampled),
        "groups": {
            "count": len(unique_groups),
            "digest": hashlib.sha256(repr(unique_groups).encode()).hexdigest()[:16],
        },
    }
