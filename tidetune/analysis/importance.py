"""Hyperparameter importances and marginal effects, from a surrogate of a search's scores."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tidetune.analysis.range_edges import find_edge
from tidetune.core.rows import EpochRow, TrialRow
from tidetune.search_spaces.config import SearchConfig
from tidetune.search_spaces.distributions import Choice, Range
from tidetune.tuning.surrogate.encoding import Encoding
from tidetune.tuning.surrogate.ensemble import Ensemble
from tidetune.tuning.surrogate.gaussian_process import limit_blas_threads
from tidetune.tuning.surrogate.history import Curve, History

_MIN_TRIALS, _TRIALS_PER_DIMENSION = 10, 1.5
_SAMPLE_COUNT, _MARGINAL_SAMPLE_COUNT, _GRID_SIZE, _MAX_CHOICES = 256, 32, 9, 30
_INTERVAL = 0.05, 0.95
_MIN_EDGE_IMPORTANCE = 0.02


def analyze_effects(
    config: SearchConfig,
    trials: Sequence[TrialRow],
    first_epochs: Iterable[EpochRow],
) -> dict[str, Any]:
    """Return the columns `importances` and `effects` of a `SearchRow`."""
    encoding = Encoding(config.space)
    dimension_count = len(encoding.dimensions)
    curves = list(_iter_curves(config, encoding, trials, first_epochs))
    scored_count = sum(all(map(np.isfinite, curve.scores.values())) for curve in curves)
    required_count = max(_MIN_TRIALS, math.ceil(_TRIALS_PER_DIMENSION * dimension_count))
    if not dimension_count:
        return _build_columns([], "No hyperparameter is searched.")
    if scored_count < required_count:
        reason = f"Too few trials: {scored_count} have a score, and {required_count} are needed."
        return _build_columns([], reason)
    rng = np.random.default_rng(config.spec.seed)
    samples = _sample_feasible_points(encoding, rng)
    with limit_blas_threads():
        history = History(config.epochs, curves)
        ensemble = Ensemble(encoding, history, encoding.normalize_points(samples[0]), rng)
        if not ensemble.is_predictive:
            return _build_columns(
                [], "Too few trials: no hyperparameter's effect stands out from the noise."
            )
        shares = _compute_sobol_shares(encoding, ensemble, *samples)
        best = encoding.encode_params(
            max(
                (row for row in trials if row.score is not None),
                key=lambda row: config.objectives.get_rank_key(row.metrics),
            ).params
        )
        effects = []
        for index, dimension in enumerate(encoding.dimensions):
            grid, scores = _compute_marginal(encoding, ensemble, samples[0], index)
            estimate, low, high = _summarize_members(shares[:, index])
            marginal = _summarize_members(config.objectives.sign * scores)
            is_important = estimate >= _MIN_EDGE_IMPORTANCE
            edge = find_edge(dimension, config.hyperparameters[dimension.name], scores, best[index])
            effects.append(
                {
                    "name": dimension.name,
                    "importance": estimate,
                    "low": low,
                    "high": high,
                    "log": isinstance(dimension.distribution, Range) and dimension.distribution.log,
                    "condition": dimension.condition and dimension.condition.text,
                    "edge": edge if is_important else None,
                    "marginal": {"value": [dimension.to_value(item) for item in grid]}
                    | dict(zip(("score", "low", "high"), marginal, strict=True)),
                }
            )
    return _build_columns(sorted(effects, key=lambda effect: -effect["importance"]))


def _build_columns(effects: list[dict[str, Any]], reason: str | None = None) -> dict[str, Any]:
    importances: dict[str, float] = {}
    for effect in effects:
        importances[effect["name"]] = importances.get(effect["name"], 0) + effect["importance"]
    return {
        "importances": dict(sorted(importances.items(), key=lambda item: -item[1])),
        "effects": {"reason": reason, "hyperparameters": effects},
    }


def _iter_curves(
    config: SearchConfig,
    encoding: Encoding,
    trials: Sequence[TrialRow],
    first_epochs: Iterable[EpochRow],
) -> Iterable[Curve]:
    """Pruned trials count at their epoch, which avoids survivorship bias."""
    sign = config.objectives.sign
    first_scores = {epoch.trial: {1: [sign * epoch.score]} for epoch in first_epochs}
    for row in trials:
        if not row.is_finished or config.space.get_sampled_params(row.params) is None:
            continue
        point = encoding.encode_params(row.params)
        if row.state == "diverged":
            yield Curve(point, {config.epochs: [-math.inf]})
        elif row.score is not None:
            epoch = config.get_trial_epochs(row.number) if row.state == "completed" else row.epochs
            first = first_scores.get(row.number, {}) if row.epochs > 1 else {}
            yield Curve(point, first | {epoch: [sign * row.score]})


def _sample_feasible_points(encoding: Encoding, rng: np.random.Generator) -> list[np.ndarray]:
    """Return two independent samples of equal size, of the feasible points if there are enough."""
    space, shape = encoding.space, (2 * _SAMPLE_COUNT, len(encoding.dimensions))
    # A Latin hypercube has less sampling error than independent points.
    points = (rng.random(shape).argsort(axis=0) + rng.random(shape)) / shape[0]
    feasible = points[[not space.find_violated_rule(encoding.decode_point(p)) for p in points]]
    points = feasible if len(feasible) >= 2 * _MARGINAL_SAMPLE_COUNT else points
    return np.split(points[: len(points) // 2 * 2], 2)


def _compute_sobol_shares(
    encoding: Encoding, ensemble: Ensemble, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """Return (members, dimensions) total-effect Sobol indices, by Jansen's estimator, as shares.

    Redrawing an inactive hyperparameter changes nothing, so it counts only where it is active.
    """
    scores, variances = ensemble.predict(encoding.normalize_points(first)), []
    for index in range(first.shape[1]):
        redrawn = np.where(np.arange(first.shape[1]) == index, second, first)
        differences = ensemble.predict(encoding.normalize_points(redrawn)) - scores
        variances.append(np.square(differences).mean(axis=1))
    return (np.array(variances) / np.maximum(np.sum(variances, axis=0), np.finfo(float).tiny)).T


def _compute_marginal(
    encoding: Encoding, ensemble: Ensemble, points: np.ndarray, index: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return coordinates of dimension `index`, and each member's mean score at them."""
    dimension = encoding.dimensions[index]
    if isinstance(dimension.distribution, Choice):
        numbers = np.arange(min(_MAX_CHOICES, dimension.distribution.size))
    else:
        numbers = np.unique(dimension.to_numbers(np.linspace(0, 1, _GRID_SIZE)))
    grid = dimension.to_coordinates(numbers)
    is_active = np.isfinite(encoding.normalize_points(points)[:, index])
    others = (points[is_active] if is_active.any() else points)[:_MARGINAL_SAMPLE_COUNT]
    varied = np.tile(others, (len(grid), 1))
    varied[:, index] = np.repeat(grid, len(others))
    scores = ensemble.predict(encoding.normalize_points(varied))
    scores = scores.reshape(len(scores), len(grid), -1).mean(axis=2)
    # The members' overall levels say nothing about this dimension, and would widen its interval.
    return grid, scores - scores.mean(axis=1, keepdims=True) + scores[0].mean()


def _summarize_members(values: np.ndarray) -> tuple[Any, ...]:
    """Return the first member's estimate, and the bounds of its interval over the others."""
    low, high = np.quantile(values[1:], _INTERVAL, axis=0)
    bounds = np.minimum(low, values[0]), np.maximum(high, values[0])
    return tuple(item.tolist() for item in (values[0], *bounds))
