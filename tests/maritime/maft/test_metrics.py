import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from tidetune.maritime.maft import metrics


@given(st.integers(0, 2**32), st.integers(1, 60), st.integers(2, 16))
def test_scores_match_scikit_learn(seed, row_count, class_count):
    rng = np.random.default_rng(seed)
    labels = rng.integers(class_count, size=row_count)
    logits = (rng.normal(size=(row_count, class_count)) + 2 * np.eye(class_count)[labels]).astype(
        np.float32
    )
    scores, predicted = metrics.compute_scores(logits, labels), logits.argmax(axis=1)
    assert scores["macro_f1"] == pytest.approx(
        reference.f1_score(labels, predicted, average="macro")
    )
    assert scores["accuracy"] == pytest.approx(reference.accuracy_score(labels, predicted))
    assert 0 <= scores["ece"] <= 1


def test_ece_is_weighted_mean_of_bin_gaps():
    logits = np.log([[0.9, 0.1]] * 4 + [[0.35, 0.65]] * 2)
    labels = np.array([0, 0, 0, 1, 1, 1])
    assert metrics.compute_scores(logits, labels)["ece"] == pytest.approx((4 * 0.15 + 2 * 0.35) / 6)


def test_nan_logits_give_nan_scores():
    scores = metrics.compute_scores(np.array([[np.nan, 0.0]]), np.array([0]))
    assert np.isnan(list(scores.values())).all()


def test_details_match_scikit_learn_with_ties():
    rng = np.random.default_rng(0)
    labels, logits = rng.integers(2, size=500), rng.integers(4, size=(500, 3)).astype(float)
    details = json.loads(json.dumps(metrics.compute_details(logits, labels, ["a", "b", "unseen"])))
    predicted = logits.argmax(axis=1)
    assert details["confusion"]["counts"] == reference.confusion_matrix(labels, predicted).tolist()
    assert details["per_class"]["b"]["recall"] == pytest.approx(
        (predicted[labels == 1] == 1).mean()
    )
    assert list(details["precision_recall"]) == ["a", "b"]
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    curve = reference.precision_recall_curve(labels == 0, weights[:, 0] / weights.sum(axis=1))
    actual = details["precision_recall"]["a"]
    assert set(zip(*actual.values(), strict=True)) <= set(zip(*curve[:2], strict=True))
    assert actual["recall"][-1] == 1
