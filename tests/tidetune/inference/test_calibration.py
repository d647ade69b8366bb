import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidetune.inference import calibration


@pytest.mark.parametrize("kind", ["classes", "flags"])
@pytest.mark.parametrize("scale", [0.5, 3.0])
def test_fit_recovers_known_temperature(kind, scale):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(8000, 4))
    if kind == "classes":
        targets = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    else:
        targets = logits + rng.logistic(size=logits.shape) > 0
    fitted = calibration.fit_temperature(scale * logits, targets, kind)
    assert fitted == pytest.approx(scale, rel=0.05)
    before, after = (
        calibration.compute_calibration_metrics(scale * logits, targets, kind, t)
        for t in (1, fitted)
    )
    assert after["ece"] < before["ece"] / 3


def test_error_free_split_does_not_saturate_probabilities():
    targets = np.arange(20) % 2
    logits = 3 * np.eye(2)[targets]
    temperature = calibration.fit_temperature(logits, targets, "classes")
    assert 0.9 < calibration.compute_probabilities(logits, "classes", temperature).max() < 0.99


@given(st.floats(-40, 40), st.integers(0, 999), st.floats(*calibration.TEMPERATURE_BOUNDS))
def test_calibrated_threshold_preserves_alarms(logit, thousandths, temperature):
    threshold, logits = thousandths / 1000, np.array([[logit]])
    before, after = (
        calibration.compute_probabilities(logits, "flags", t).item() for t in (1, temperature)
    )
    calibrated = calibration.calibrate_threshold(threshold, temperature)
    assert (before > threshold) == (after > calibrated) or before == pytest.approx(threshold)
