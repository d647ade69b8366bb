import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from tidetune.maritime.mfgcn.metrics import (
    average_metrics,
    compute_ap,
    compute_task_metrics,
    fit_threshold,
)

SCORES_AND_TARGETS = st.lists(st.tuples(st.integers(0, 8), st.booleans()), max_size=40).map(
    lambda pairs: tuple(map(np.array, zip(*pairs, (4, True), strict=True)))
)


def score_patterns(targets, alarms, **columns):
    """Compute metrics from two strings in which # marks a positive target or an alarm."""
    abnormal, alarmed = (np.array([[mark == "#"] for mark in text]) for text in (targets, alarms))
    rows = {
        "margins": np.where(abnormal, -1, 1),
        "waits": np.where(abnormal, 60, np.nan),
        "time": np.arange(len(targets)) * 10,
        "ship": np.zeros(len(targets), int),
        "group": np.zeros(len(targets), int),
    }
    return compute_task_metrics(alarmed.astype(float), [0.5], rows | columns)[0]


@given(SCORES_AND_TARGETS)
def test_average_precision_matches_sklearn_with_ties(sample):
    scores, targets = sample
    expected = reference.average_precision_score(targets, scores)
    assert compute_ap(scores, targets) == pytest.approx(expected)


@given(SCORES_AND_TARGETS)
def test_fitted_threshold_maximizes_f1(sample):
    scores, targets = sample

    def compute_f1(threshold):
        alarm = scores > threshold
        return 2 * (alarm & targets).sum() / (alarm.sum() + targets.sum())

    assert compute_f1(fit_threshold(scores, targets, 0.5)) == pytest.approx(
        max(map(compute_f1, range(-1, 9)))
    )


def test_event_metrics_match_expected_values():
    metrics = score_patterns("..####...###...##.", "##.###..##......#.")
    assert metrics["events"] == 3
    assert metrics["events_caught"] == 1
    assert metrics["lead_time"] == pytest.approx((50 + 60 + 50) / 3)
    assert metrics["false_alarms_per_hour"] == pytest.approx(1 / (180 / 3600))
    assert (metrics["precision"], metrics["recall"]) == pytest.approx((5 / 8, 5 / 9))
    assert metrics["f1"] == pytest.approx(10 / 17)


@pytest.mark.parametrize("column", ["ship", "group", "time"])
def test_events_split_at_ship_group_or_time_boundary(column):
    values = [0, 10, 30, 40] if column == "time" else [0, 0, 1, 1]
    metrics = score_patterns("####", "#...", **{column: np.array(values)})
    assert (metrics["events"], metrics["events_caught"]) == (2, 0.5)


def test_no_alarms_score_zero():
    metrics = score_patterns("........##", "..........")
    assert metrics["ap"] == pytest.approx(0.2)
    assert [metrics[name] for name in ("f1", "precision", "events_caught", "lead_time")] == [0] * 4


def test_mean_excludes_task_without_events():
    no_events, with_events = (score_patterns("....", ".#.."), score_patterns(".##.", ".##."))
    assert np.isnan(average_metrics([no_events])["ap"])
    assert average_metrics([no_events, with_events])["f1"] == 1
    assert average_metrics([no_events, with_events])["false_alarms_per_hour"] == pytest.approx(45)
