"""Gaussian process regression of a score on hyperparameters and fidelity."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.linalg import cholesky, lapack
from scipy.optimize import minimize
from threadpoolctl import ThreadpoolController

# Log-normal priors, as (median, standard deviation of the logarithm), for standardized targets.
_LENGTH_SCALE_PRIOR = 0.8, 0.8
_SHARED_PRIORS = (
    (1.0, 1.0),  # the variance that hyperparameters explain
    (2.0, 1.0),  # its length scale in fidelity
    (0.1, 1.5),  # the variance of one trial around that, as from its seed
    (2.0, 1.0),  # its length scale in fidelity
    (0.01, 1.5),  # the variance of one observation
)
_TREND_VARIANCE, _JITTER = 2.0, 1e-5

_blas_lock = threading.RLock()
_get_thread_pools = cache(ThreadpoolController)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Use one BLAS thread: these matrices are small, and the trials occupy the other cores."""
    with _blas_lock, _get_thread_pools().limit(limits=1, user_api="blas"):
        yield


@dataclass(frozen=True)
class Inputs:
    features: np.ndarray
    """(n, features), each in about [0, 1]."""
    fidelities: np.ndarray
    """(n,): 0 after the first epoch and 1 after the last, logarithmic between them."""
    trials: np.ndarray
    """(n,): equal for observations of one trial."""
    covariates: np.ndarray
    """(n, covariates): linear terms, whose weights have a standard normal prior."""

    def select_rows(self, index: np.ndarray) -> Inputs:
        return Inputs(*(column[index] for column in vars(self).values()))


def _compute_matern(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the Matérn 3/2 correlations of scaled features, and their exponential factor."""
    squared = np.square(first).sum(1)[:, None] + np.square(second).sum(1) - 2 * first @ second.T
    distances = np.sqrt(3 * np.maximum(squared, 0))
    decay = np.exp(-distances)
    return (1 + distances) * decay, decay


def _build_basis(fidelities: np.ndarray, covariates: np.ndarray) -> np.ndarray:
    return np.column_stack(
        [np.ones(len(fidelities)), _TREND_VARIANCE**0.5 * fidelities, covariates]
    )


def _factorize(covariance: np.ndarray) -> np.ndarray:
    """Return the inverse of the lower Cholesky factor."""
    return lapack.dtrtri(cholesky(covariance, lower=True, check_finite=False), lower=1)[0]


class Kernel:
    """Matérn in the hyperparameters times exponential in fidelity, plus per-trial terms.

    `groups` gives each feature's hyperparameter. The features of one share a length scale.
    `growth` is how many times larger the hyperparameters' effects are at fidelity 1 than at 0.
    """

    def __init__(
        self, groups: np.ndarray, log_values: np.ndarray | None = None, growth: float = 1
    ) -> None:
        self._groups, self._growth = groups, growth
        priors = np.array([*[_LENGTH_SCALE_PRIOR] * (groups[-1] + 1), *_SHARED_PRIORS])
        self._prior_means, self._prior_stds = np.log(priors[:, 0]), priors[:, 1]
        self._log_values = self._prior_means if log_values is None else log_values
        values = np.exp(self._log_values)
        self._length_scales = values[groups]
        self.variance, self._fidelity_scale, *self._trial_term, self._noise = values[-5:]

    def fit(self, inputs: Inputs, targets: np.ndarray, iterations: int = 12) -> Kernel:
        """Return the maximum a posteriori kernel, starting from this one."""
        result = minimize(
            lambda values: Kernel(self._groups, values, self._growth).compute_loss(inputs, targets),
            self._log_values,
            jac=True,
            method="L-BFGS-B",
            bounds=[(mean - 5, mean + 4) for mean in self._prior_means],
            options={"maxiter": iterations},
        )
        return Kernel(self._groups, result.x, self._growth)

    def compute_covariance(self, inputs: Inputs) -> np.ndarray:
        return self._compute_terms(inputs)[0]

    def compute_cross_covariance(
        self, features: np.ndarray, fidelity: float, inputs: Inputs
    ) -> np.ndarray:
        """Return the nonlinear term between new `features` at `fidelity`, and `inputs`."""
        correlations, _ = _compute_matern(self._scale(features), self._scale(inputs.features))
        return correlations * self._compute_amplitude(fidelity, inputs.fidelities)

    def _compute_amplitude(self, first: np.ndarray | float, second: np.ndarray) -> np.ndarray:
        exponents = math.log(self._growth) * (first + second - 2)
        return self.variance * np.exp(exponents - np.abs(first - second) / self._fidelity_scale)

    def _scale(self, features: np.ndarray) -> np.ndarray:
        return (features - 0.5) / self._length_scales

    def _compute_terms(self, inputs: Inputs) -> tuple[np.ndarray, ...]:
        scaled, (trial_variance, trial_scale) = self._scale(inputs.features), self._trial_term
        correlations, decay = _compute_matern(scaled, scaled)
        gaps = np.abs(inputs.fidelities[:, None] - inputs.fidelities)
        amplitude = self._compute_amplitude(inputs.fidelities[:, None], inputs.fidelities)
        shared, own = correlations * amplitude, np.zeros_like(gaps)
        is_same_trial = inputs.trials[:, None] == inputs.trials
        own[is_same_trial] = trial_variance * np.exp(-gaps[is_same_trial] / trial_scale)
        basis = _build_basis(inputs.fidelities, inputs.covariates)
        covariance = shared + own + basis @ basis.T
        covariance.flat[:: len(gaps) + 1] += self._noise + _JITTER
        return covariance, shared, own, gaps, decay * amplitude

    def compute_loss(self, inputs: Inputs, targets: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the negative log posterior, and its gradient in the logarithms of the values."""
        covariance, shared, own, gaps, decay = self._compute_terms(inputs)
        inverse_factor = _factorize(covariance)
        precision = inverse_factor.T @ inverse_factor
        weights = precision @ targets
        outer = (precision - np.outer(weights, weights)) / 2  # the gradient in `covariance`
        scaled, radial = self._scale(inputs.features), 6 * outer * decay
        by_feature = radial.sum(1) @ np.square(scaled) - (radial @ scaled * scaled).sum(0)
        shared, own = outer * shared, outer * own
        gradient = np.array(
            [
                *np.bincount(self._groups, by_feature),
                shared.sum(),
                (shared * gaps).sum() / self._fidelity_scale,
                own.sum(),
                (own * gaps).sum() / self._trial_term[1],
                outer.trace() * self._noise,
            ]
        )
        deviations = (self._log_values - self._prior_means) / self._prior_stds
        squares = targets @ weights + deviations @ deviations
        loss = squares / 2 - np.log(inverse_factor.diagonal()).sum()
        return loss, gradient + deviations / self._prior_stds


class Posterior:
    """The process given `targets`.

    Rows of `inputs` beyond `targets` are pending trials. They reduce the variance around them and
    leave the mean unchanged, which spreads parallel proposals.
    """

    def __init__(self, kernel: Kernel, inputs: Inputs, targets: np.ndarray) -> None:
        self._kernel, self._inputs = kernel, inputs
        self._inverse_factor = _factorize(kernel.compute_covariance(inputs))
        observed = self._inverse_factor[: len(targets)]
        self._weights = observed.T @ (observed[:, : len(targets)] @ targets)
        self._basis = _build_basis(inputs.fidelities, inputs.covariates)

    def predict_mean(self, features: np.ndarray, fidelity: float = 1) -> np.ndarray:
        """For a process without covariates."""
        return self._compute_cross(features, fidelity, features[:, :0])[0] @ self._weights

    def predict(self, features: np.ndarray, covariates: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the mean and the standard deviation after the last epoch."""
        cross, basis = self._compute_cross(features, 1, covariates)
        explained = np.square(cross @ self._inverse_factor.T).sum(1)
        variances = self._kernel.variance + np.square(basis).sum(1) - explained
        return cross @ self._weights, np.sqrt(np.maximum(variances, _JITTER**2))

    def _compute_cross(
        self, features: np.ndarray, fidelity: float, covariates: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        basis = _build_basis(np.full(len(features), fidelity), covariates)
        nonlinear = self._kernel.compute_cross_covariance(features, fidelity, self._inputs)
        return nonlinear + basis @ self._basis.T, basis
