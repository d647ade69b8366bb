"""Temperature scaling, from "On Calibration of Modern Neural Networks" (Guo et al., 2017)."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_softmax, logit, softmax

from tidetune.core.metrics import compute_ece

# Far below the lower bound, probabilities on both sides of an alarm threshold round to 1.
TEMPERATURE_BOUNDS = (0.25, 20.0)


def compute_probabilities(logits: np.ndarray, output_kind: str, temperature: float) -> np.ndarray:
    scaled = logits.astype(np.float64) / temperature
    return softmax(scaled, axis=1) if output_kind == "classes" else expit(scaled)


def calibrate_threshold(threshold: float, temperature: float) -> float:
    """Map `threshold` to calibrated probabilities, so that the same samples raise alarms."""
    return float(expit(logit(threshold) / temperature))


def fit_temperature(logits: np.ndarray, targets: np.ndarray, output_kind: str) -> float:
    """Return the temperature within TEMPERATURE_BOUNDS that minimizes the log loss."""
    logits, targets = _to_multiclass(logits, targets, output_kind)
    # Label smoothing by one pseudo-error, as in Platt scaling. Without it, an error-free
    # validation split would drive all probabilities to 0 or 1.
    epsilon = 1 / (len(targets) + 2)

    def compute_loss(log_temperature: float) -> float:
        logp = log_softmax(logits / np.exp(log_temperature), axis=1)
        return (
            -(1 - epsilon) * logp[np.arange(len(targets)), targets].mean() - epsilon * logp.mean()
        )

    return float(
        np.exp(minimize_scalar(compute_loss, bounds=np.log(TEMPERATURE_BOUNDS), method="bounded").x)
    )


def compute_calibration_metrics(
    logits: np.ndarray, targets: np.ndarray, output_kind: str, temperature: float
) -> dict[str, float]:
    """Return the expected calibration error and the log loss at `temperature`."""
    logits, targets = _to_multiclass(logits, targets, output_kind)
    logp = log_softmax(logits / temperature, axis=1)
    return {
        "ece": compute_ece(logp, targets),
        "log_loss": float(-logp[np.arange(len(targets)), targets].mean()),
    }


def _to_multiclass(
    logits: np.ndarray, targets: np.ndarray, output_kind: str
) -> tuple[np.ndarray, np.ndarray]:
    """Treat each flag of each sample as a two-class sample with logits (0, flag logit)."""
    if output_kind == "flags":
        logits = np.column_stack([np.zeros(logits.size), logits.ravel()])
    return logits.astype(np.float64), targets.ravel().astype(np.int64)
