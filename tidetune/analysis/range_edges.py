"""Detects an optimum at a bound of its range, and suggests a wider range."""

import math
from typing import Any

import numpy as np

from tidetune.search_spaces.distributions import Range
from tidetune.search_spaces.hyperparameters import HyperparameterSpec
from tidetune.tuning.surrogate.encoding import Dimension

_EDGE_WIDTH = 0.1


def find_edge(
    dimension: Dimension, spec: HyperparameterSpec, scores: np.ndarray, best_coordinate: float
) -> dict[str, Any] | None:
    """Flag a bound that the best trial is near, and towards which the score is still rising.

    `scores` is each ensemble member's marginal effect, signed so that higher is better.
    """
    bounds = dimension.distribution
    if not isinstance(bounds, Range):
        return None
    for side, index, inward in ("low", 0, 1), ("high", -1, -2):
        bound = getattr(bounds, side)
        is_near = abs(best_coordinate - dimension.to_coordinates(bound)) <= _EDGE_WIDTH
        is_rising = np.mean(scores[:, index] > scores[:, inward]) >= 0.9
        if is_near and is_rising and scores[0, index] == scores[0].max():
            widened = _widen_bound(bounds, spec, side)
            if widened != bound:
                suggested = {"low": bounds.low, "high": bounds.high, side: widened}
                return {"side": side, "suggested": list(suggested.values())}
    return None


def _widen_bound(bounds: Range, spec: HyperparameterSpec, side: str) -> float:
    """Move a bound by half of the range, within the hyperparameter's limits."""
    bound, direction = (bounds.low, -1) if side == "low" else (bounds.high, 1)
    if bounds.log:
        value = bound * (bounds.high / bounds.low) ** (direction / 2)
    else:
        value = bound + direction * (bounds.high - bounds.low) / 2
    inclusive, exclusive = (spec.min, spec.above) if side == "low" else (spec.max, spec.below)
    limits = [inclusive, None if exclusive is None else (exclusive + bound) / 2]
    if side == "low" and bound >= 0:
        limits.append(min(bound, 1) if bounds.is_integer else 0)
    step = bounds.step
    value = bound + direction * math.ceil(abs(value - bound) / step) * step if step else value
    value = min(
        (item for item in (value, *limits) if item is not None), key=lambda x: direction * x
    )
    if step:
        value = bound + direction * math.floor(abs(value - bound) / step + 1e-9) * step
    return round(value) if bounds.is_integer else bound if value == bound else float(f"{value:.3g}")
