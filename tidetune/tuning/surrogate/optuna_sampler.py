"""The default sampler: Bayesian optimization of the score after the last epoch."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from scipy.special import ndtr

from tidetune.search_spaces.space import Params
from tidetune.tuning.surrogate.encoding import Encoding
from tidetune.tuning.surrogate.gaussian_process import (
    Inputs,
    Kernel,
    Posterior,
    limit_blas_threads,
)
from tidetune.tuning.surrogate.history import MAX_OBSERVATIONS, Curve, History, compute_targets
from tidetune.tuning.surrogate.priors import Priors

_MIN_EXPLORATION, _MAX_EXPLORATION, _EXPLORATION_HORIZON = 0.1, 0.85, 64
_EXPLORATION_CANDIDATES, _GLOBAL_CANDIDATES, _LOCAL_CANDIDATES = 40, 100, 150
_LOCAL_CENTERS, _LOCAL_SCALES, _MUTATION_RATE = 5, (0.02, 0.05, 0.15, 0.4), 0.6
_MIN_STARTUP_TRIALS, _MAX_STARTUP_TRIALS, _MAX_ANCHORS = 4, 8, 6
_STALL_TRIALS, _STALL_EXPLORATION = 4, 0.7
_MIN_FIT_TRIALS, _REFIT_FACTOR = 6, 1.4


def _get_fit_size(finished_count: int) -> int:
    """Return the last of the geometrically spaced trial counts at which the kernel is fitted."""
    size, next_size = 0, _MIN_FIT_TRIALS
    while next_size <= finished_count:
        size, next_size = next_size, math.ceil(next_size * _REFIT_FACTOR)
    return size


class MultiFidelitySampler(BaseSampler):
    """Models the score given hyperparameters and epoch, from complete, pruned and running trials.

    Trials report their best score so far, with the epoch as the step. A pruned trial whose last
    report is NaN, or that has none, ranks last. A proposal depends only on `seed`, on the trials
    and on the order in which they finished.
    """

    def __init__(
        self,
        encoding: Encoding,
        priors: Priors,
        *,
        max_epochs: int,
        trial_budget: int,
        seed: int,
        is_allowed: Callable[[Params], bool],
    ) -> None:
        self._encoding, self._priors, self._is_allowed = encoding, priors, is_allowed
        self._max_epochs, self._trial_budget, self._seed = max_epochs, trial_budget, seed
        self._finished: list[Curve] = []
        self._history = History(max_epochs)
        self._pruned_count = 0
        self._kernels: dict[int, Future[Kernel]] = {}
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="surrogate")
        self._independent_sampler = RandomSampler(seed)

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return {item.key: item.optuna_distribution for item in self._encoding.dimensions}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        running = [
            self._read_curve(study, other, other.values)
            for other in study.get_trials(False, (TrialState.RUNNING,))
            if other.number != trial.number
        ]
        # The newest fit is used only a few trials after it starts, so no proposal waits for it.
        finished_count = len(self._finished)
        kernel = self._start_fit(finished_count - 1 - finished_count // 16).result()
        with limit_blas_threads():
            for point in self._iter_candidates(kernel, running):
                if self._is_allowed(params := self._encoding.decode_point(point)):
                    break
        self._start_fit(finished_count)
        return self._encoding.to_optuna_params(params)

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        sampler = self._independent_sampler
        return sampler.sample_independent(study, trial, param_name, param_distribution)

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        if state == TrialState.FAIL:
            return
        is_complete = state == TrialState.COMPLETE
        point, scores = self._read_curve(study, trial, values if is_complete else None)
        if not scores or -math.inf in scores[max(scores)]:
            scores = {self._max_epochs: [-math.inf] * len(study.directions)}
        self._finished.append(Curve(point, scores))
        self._history.add_curve(self._finished[-1])
        self._pruned_count += not is_complete

    def _read_curve(
        self, study: Study, trial: FrozenTrial, values: Sequence[float] | None
    ) -> Curve:
        signs = [1 if item == StudyDirection.MAXIMIZE else -1 for item in study.directions]
        reports = trial.intermediate_values
        steps = {min(reports), max(reports)} if reports else ()
        by_epoch: dict[int, Sequence[float]] = {step: [reports[step]] for step in steps}
        if values:
            by_epoch[self._max_epochs] = values
        scores = {
            epoch: [-math.inf if math.isnan(v) else s * v for s, v in zip(signs, row, strict=True)]
            for epoch, row in by_epoch.items()
        }
        dimensions = self._encoding.dimensions
        point = [item.to_coordinates(trial.params.get(item.key, math.nan)) for item in dimensions]
        return Curve(np.array(point), scores)

    def _start_fit(self, finished_count: int) -> Future[Kernel]:
        size = _get_fit_size(finished_count)
        if size not in self._kernels:
            self._kernels[size] = self._executor.submit(self._fit_kernel, self._finished[:size])
        return self._kernels[size]

    def _fit_kernel(self, curves: list[Curve]) -> Kernel:
        kernel, history = Kernel(self._encoding.groups), History(self._max_epochs, curves)
        if not curves:
            return kernel
        with limit_blas_threads():
            targets = compute_targets(np.array(history.scores))
            selected = history.select_observations(targets, np.random.default_rng(self._seed))
            return kernel.fit(*self._build_inputs(history, selected, targets, [])[:2])

    def _build_inputs(
        self, history: History, selected: np.ndarray, targets: np.ndarray, pending: list[np.ndarray]
    ) -> tuple[Inputs, np.ndarray, Priors]:
        """Return the inputs, the observed targets less the prior mean, and the priors in use."""
        points = np.vstack([history.get_points(selected), *pending])
        fidelities = np.append(np.array(history.fidelities)[selected], np.ones(len(pending)))
        trials = np.append(np.array(history.trials)[selected], -1 - np.arange(len(pending)))
        priors = self._priors.select_supported(points[: len(selected)], targets[selected])
        means, covariates = priors.predict(points)
        inputs = Inputs(self._encoding.compute_features(points), fidelities, trials, covariates)
        return inputs, targets[selected] - means[: len(selected)], priors

    def _iter_candidates(self, kernel: Kernel, running: list[Curve]) -> Iterator[np.ndarray]:
        """Yield points in order of preference."""
        trial_count = len(self._finished) + len(running)
        rng = np.random.default_rng([self._seed, trial_count])
        history = self._history.copy()
        for curve in running:
            if curve.scores:
                history.add_curve(curve)
        quarter_budget = self._trial_budget // 4
        # Anchors alternate with other trials, against which their priors are then judged.
        if trial_count % 2 and trial_count // 2 < min(_MAX_ANCHORS, max(1, quarter_budget)):
            for index, anchor in enumerate(self._priors.anchors):
                yield _fill_missing(anchor, np.random.default_rng([self._seed, index, 0]))
        startup_count = min(_MAX_STARTUP_TRIALS, max(_MIN_STARTUP_TRIALS, quarter_budget))
        if len(history.points) > startup_count:
            pending = [curve.point for curve in running if not curve.scores]
            yield from self._rank_candidates(kernel, history, pending, trial_count, rng)
        # The first trials form a Latin hypercube, so that no part of a range is missed by chance.
        shape = startup_count, len(self._encoding.dimensions)
        strata = np.random.default_rng(self._seed).random(shape).argsort(axis=0)
        yield (strata[trial_count % startup_count] + rng.random(shape[1])) / startup_count
        yield from rng.random((_GLOBAL_CANDIDATES, shape[1]))

    def _rank_candidates(
        self,
        kernel: Kernel,
        history: History,
        pending: list[np.ndarray],
        trial_count: int,
        rng: np.random.Generator,
    ) -> np.ndarray:
        scores, dimension_count = np.array(history.scores), len(self._encoding.dimensions)
        targets = compute_targets(scores, rng.dirichlet(np.ones(scores.shape[1])))
        selected = history.select_observations(targets, rng)
        pending = pending[-MAX_OBSERVATIONS:]
        inputs, residuals, priors = self._build_inputs(history, selected, targets, pending)
        posterior = Posterior(kernel, inputs, residuals)

        def predict(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            prior_means, covariates = priors.predict(points)
            means, stds = posterior.predict(self._encoding.compute_features(points), covariates)
            return prior_means + means, stds

        if rng.random() < self._get_exploration_rate(trial_count, history, targets):
            # The best of a few random points covers the whole promising region, not only its peak.
            candidates = rng.random((_EXPLORATION_CANDIDATES, dimension_count))
            means, stds = predict(self._encoding.normalize_points(candidates))
            return candidates[np.argsort(-means - stds)]
        best_observations = np.argsort(-targets, kind="stable")[: MAX_OBSERVATIONS // 3]
        by_trial = {history.trials[index]: index for index in best_observations}
        centers = history.get_points(np.array(list(by_trial.values())))
        centers = centers[np.argsort(-predict(centers)[0])[:_LOCAL_CENTERS]]
        candidates = np.vstack(
            [rng.random((_GLOBAL_CANDIDATES, dimension_count)), self._mutate_points(centers, rng)]
        )
        means, stds = predict(self._encoding.normalize_points(candidates))
        # A pending trial is expected to achieve its mean, so repeating it is no improvement.
        z = (means - predict(np.vstack([centers, *pending]))[0].max()) / stds
        expected_improvements = stds * (z * ndtr(z) + np.exp(-z * z / 2) / math.sqrt(2 * math.pi))
        return candidates[np.argsort(-expected_improvements)]

    def _get_exploration_rate(
        self, trial_count: int, history: History, targets: np.ndarray
    ) -> float:
        """Exploring is cheap while pruning ends poor trials early, and many trials remain."""
        pruned_share = self._pruned_count / max(1, len(self._finished))
        remaining_share = min(1, (self._trial_budget - trial_count) / _EXPLORATION_HORIZON)
        # Exploiting has stalled if recent trials have not raised the best score of the first epoch.
        is_first = np.diff(history.trials, prepend=-1) > 0
        stalled_share = min(1, (is_first.sum() - 1 - targets[is_first].argmax()) / _STALL_TRIALS)
        rate = max(
            _MAX_EXPLORATION * pruned_share * remaining_share, _STALL_EXPLORATION * stalled_share
        )
        return max(_MIN_EXPLORATION, rate)

    def _mutate_points(self, centers: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        points = _fill_missing(centers[rng.integers(len(centers), size=_LOCAL_CANDIDATES)], rng)
        scales = rng.choice(_LOCAL_SCALES, (len(points), 1))
        moved = (points + rng.normal(size=points.shape) * scales).clip(0, 1)
        is_categorical = [dimension.category_count > 0 for dimension in self._encoding.dimensions]
        redrawn = np.where(rng.random(points.shape) < 2 * scales, rng.random(points.shape), points)
        mutated = np.where(is_categorical, redrawn, moved)
        return np.where(rng.random(points.shape) < _MUTATION_RATE, mutated, points)


def _fill_missing(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.where(np.isnan(points), rng.random(points.shape), points)
