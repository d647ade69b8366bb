"""What is known before a search starts: best guesses, and the trials of earlier searches."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from tidetune.search_spaces.space import Params
from tidetune.tuning.surrogate.encoding import Encoding
from tidetune.tuning.surrogate.gaussian_process import (
    Inputs,
    Kernel,
    Posterior,
    limit_blas_threads,
)
from tidetune.tuning.surrogate.history import compute_correlation_z_score, compute_targets

_GUESS_WIDTH = 0.2
_BASELINE_WEIGHT, _GUESS_WEIGHT, _SOURCES_WEIGHT = 0.05, 0.5, 0.6
_ANCHORS_PER_SOURCE = 6
_MIN_EVIDENCE, _MIN_Z_SCORE = 8, 1.5


class _Term(NamedTuple):
    predict: Callable[[np.ndarray], np.ndarray]
    weight: float
    weight_std: float


def _compute_proximity(guess: np.ndarray, is_categorical: np.ndarray, points: np.ndarray) -> Any:
    """Sum a bump at each coordinate of `guess`, scaled to a variance near 1."""
    gaps = np.abs(points - guess)
    bumps = np.where(is_categorical, gaps < 1e-9, np.exp(-np.square(gaps / _GUESS_WIDTH) / 2))
    return np.nansum(bumps - 0.45, axis=1) / 0.35 / np.sqrt(np.isfinite(guess).sum())


class Priors:
    """Each prior is a prediction of the score, and enters the surrogate as a linear term.

    The search's own trials decide whether the term is used, and its weight.
    """

    def __init__(
        self,
        encoding: Encoding,
        baseline: Params | None = None,
        sources: Sequence[Sequence[Mapping[str, Any]]] = (),
    ) -> None:
        """A source lists trials, best first, as `summarize_source` returns them."""
        self._encoding, dimensions = encoding, encoding.dimensions
        self._terms: list[_Term] = []
        self.anchors: list[np.ndarray] = []
        """Points to try first, most promising first. A NaN coordinate is unknown."""
        guess = np.array(
            [
                np.nan if (prior := item.distribution.prior) is None else item.to_coordinates(prior)
                for item in dimensions
            ]
        )
        default = encoding.encode_params(baseline) if baseline else np.full_like(guess, np.nan)
        default[np.isfinite(guess) | (np.abs(default - 0.5) > 0.5)] = np.nan
        is_categorical = np.array([dimension.category_count > 0 for dimension in dimensions])
        for point, weight in (default, _BASELINE_WEIGHT), (guess, _GUESS_WEIGHT):
            if np.isfinite(point).any():
                predict = partial(_compute_proximity, point, is_categorical)
                self._terms.append(_Term(predict, weight, weight))
        if np.isfinite(guess).any():
            self.anchors.append(np.where(np.isfinite(guess), guess, default))
        with limit_blas_threads():
            best_points = [self._add_source(trials, len(sources)) for trials in sources]
        self.anchors += [
            point for points in zip_longest(*best_points) for point in points if point is not None
        ]

    def select_supported(self, points: np.ndarray, targets: np.ndarray) -> Priors:
        """Return the priors whose predictions correlate with the search's own `targets`."""
        supported = copy.copy(self)
        if len(targets) >= _MIN_EVIDENCE:
            supported._terms = [
                term
                for term in self._terms
                if compute_correlation_z_score(term.predict(points), targets) > _MIN_Z_SCORE
            ]
        return supported

    def predict(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the prior mean at `points`, and the covariates that can correct it."""
        values = np.array([term.predict(points) for term in self._terms]).reshape(-1, len(points)).T
        weights, stds = np.array([term[1:] for term in self._terms]).reshape(-1, 2).T
        return values @ weights, values * stds

    def _add_source(self, trials: Sequence[Mapping[str, Any]], source_count: int) -> np.ndarray:
        encoding, count = self._encoding, len(trials)
        is_missing = [
            dimension.name not in trials[0]["params"] for dimension in encoding.dimensions
        ]
        points = np.array([encoding.encode_params(trial["params"]) for trial in trials])
        points[:, is_missing] = np.nan
        features = encoding.compute_features(points)
        inputs = Inputs(features, np.ones(count), np.arange(count), features[:, :0])
        targets = compute_targets(np.array([[trial["score"]] for trial in trials]))
        posterior = Posterior(Kernel(encoding.groups).fit(inputs, targets), inputs, targets)

        def predict(candidates: np.ndarray) -> np.ndarray:
            masked = np.where(is_missing, np.nan, candidates)
            return posterior.predict_mean(encoding.compute_features(masked))

        self._terms.append(_Term(predict, _SOURCES_WEIGHT / source_count, 0.5 / source_count**0.5))
        return points[:_ANCHORS_PER_SOURCE].clip(0, 1)
