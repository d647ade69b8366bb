import json
from dataclasses import replace

import numpy as np
import pytest

from tidetune.analysis.comparison import compare_searches, compute_best_so_far, diff_mappings
from tidetune.analysis.comparison_interval import compare_test_scores, describe_test_difference
from tidetune.core.metrics import iter_bootstrap_indices
from tidetune.core.rows import SearchRow, TrialRow
from tidetune.training.bootstrap_summary import summarize_bootstrap

SEARCH = SearchRow(
    *("a", "m", {"space": {"x": [1, 2]}, "confirm": {"seeds": 3}}, {"defaults": {"x": 1, "y": 0}}),
    *("store", "f1", "max", {"f1": "max"}, ["x"], 3),
    fingerprint="f" * 64,
    best=0,
)
OTHER = replace(SEARCH, name="b")


def make_tested_trial(row_scores, groups=None, resamples=None):
    groups = np.arange(len(row_scores)) if groups is None else groups
    resamples = [i for i, _ in iter_bootstrap_indices(groups)] if resamples is None else resamples
    test = summarize_bootstrap({"f1": row_scores[resamples].mean(axis=1).tolist()}, groups)
    return TrialRow(0, {}, 0, test=test | {"metrics": {"f1": row_scores.mean()}})


def test_paired_interval_covers_the_true_difference_and_cancels_shared_noise():
    rng, groups, true_difference = np.random.default_rng(0), np.repeat(np.arange(20), 3), 0.1
    resamples, pairs = np.array([indices for indices, _ in iter_bootstrap_indices(groups)]), []
    for _ in range(400):
        difficulty, group_effects = rng.normal(0, 1, (2, 20))[:, groups]
        first = make_tested_trial(
            difficulty + true_difference + 0.1 * group_effects, groups, resamples
        )
        second = make_tested_trial(difficulty, groups, resamples)
        pairs.append(compare_test_scores((SEARCH, first), (OTHER, second)))
    assert 0.92 < np.mean([pair["low"] < true_difference < pair["high"] for pair in pairs]) < 0.98
    # Each score's own interval is about 9 times the difference, so only pairing can detect it.
    assert np.mean([pair["better"] == "first" for pair in pairs]) > 0.95


@pytest.mark.parametrize(("direction", "expected"), [("max", "b"), ("min", "a")])
def test_better_trial_follows_the_direction(direction, expected):
    scores = np.random.default_rng(0).normal(0, 0.1, (2, 30))
    first, second = make_tested_trial(scores[0]), make_tested_trial(scores[1] + 1)
    pair = compare_test_scores(
        (replace(SEARCH, direction=direction), first), (replace(OTHER, direction=direction), second)
    )
    assert f"groups). {expected} is clearly better" in describe_test_difference(pair, "a", "b")


@pytest.mark.parametrize(
    ("changes", "test_changes", "reason"),
    [
        ({"fingerprint": "e" * 64}, {}, "data differ"),
        ({"fingerprint": None}, {}, "no dataset is recorded for b"),
        ({"name": "a", "created_at": 0, "fingerprint": "e" * 64}, {}, "data differ"),
        ({"direction": "min"}, {}, "objectives differ"),
        ({}, {"metrics": {"f1": None}}, "b:0 has no test score"),
        ({}, {"resampled": {}}, "b was recorded without"),
        ({}, {"groups": {"count": 30, "digest": "other"}}, "different resamples"),
        ({}, {"resampled": {"f1": [None] * 200}}, "too few"),
    ],
)
def test_missing_interval_has_a_reason(changes, test_changes, reason):
    trial = make_tested_trial(np.linspace(0, 1, 30))
    other = replace(OTHER, **changes), replace(trial, test=trial.test | test_changes)
    pair = compare_test_scores((SEARCH, trial), other)
    assert (pair["low"], pair["high"], pair["better"]) == (None, None, None)
    assert reason in describe_test_difference(pair, "a", "b")


@pytest.mark.parametrize("group_count", [1, 3])
def test_constant_difference_on_few_groups_is_not_significant(group_count):
    first, second = (make_tested_trial(np.full(group_count, score)) for score in (1.0, 0.0))
    pair = compare_test_scores((SEARCH, first), (OTHER, second))
    assert (pair["difference"], pair["low"], pair["better"]) == (1, None, None)


def test_best_so_far_counts_compute_in_order_of_completion():
    trials = [
        TrialRow(0, {}, 0, score=0.5, merit=-0.5, epochs=4, seconds=8, finished_at=20),
        TrialRow(1, {}, 0, "pruned", score=0.1, epochs=1, seconds=2, finished_at=10),
        TrialRow(2, {}, 0, score=0.0, merit=-0.0, epochs=4, seconds=4, finished_at=30),
        TrialRow(3, {}, 0, score=0.7, merit=-0.7, epochs=4, seconds=4, finished_at=40),
        TrialRow(4, {}, 0, "running", epochs=2, seconds=1),
    ]
    assert compute_best_so_far(trials) == {
        "epochs": [5, 9, 15],
        "seconds": [10, 14, 19],
        "score": [0.5, 0.0, 0.0],
        "trial": [0, 2, 2],
    }


def test_values_differ_by_type_and_content_but_not_by_key_order():
    first = {"same": {"a": [1], "b": 2}, "list": [64], "flag": True, "null": None}
    second = {"same": {"b": 2, "a": [1]}, "list": [64, 32], "flag": 1, "new": 0}
    assert diff_mappings([first, second]).keys() == {"list", "flag", "new"}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"versions": {"torch": "9"}}, None),
        ({"fingerprint": "e" * 64}, "data differ"),
        ({"objectives": {"f1": "max", "parameters": "min"}}, "objectives differ"),
        ({"spec": {"confirm": None}}, "validation groups differ"),
    ],
)
def test_comparability(changes, reason):
    result = compare_searches([(SEARCH, []), (replace(OTHER, **changes), [])])
    assert result["comparable"] == (reason is None)
    assert [reason in sentence for sentence in result["reasons"]] == [True] * bool(reason)


def test_differences_and_a_search_without_data_or_baseline():
    spec = {"space": {"x": [1, 2]}, "confirm": {"seeds": 5}, "baseline": None}
    origin = {"defaults": {}, "code": {"train": "c" * 64}}
    function = replace(OTHER, spec=spec, origin=origin, fingerprint=None, versions={"ray": "3"})
    trials = [TrialRow(0, {"x": 1}, 0, "completed", 0.5, merit=0.5)]
    result = json.loads(json.dumps(compare_searches([(SEARCH, trials), (function, trials)])))
    assert [bool(search["baseline"]) for search in result["searches"]] == [True, False]
    assert result["differences"] == {
        "space": {"y": [0, None]},
        "settings": {"confirm.seeds": [3, 5]},
        "data": {"fingerprint": ["f" * 12, None]},
        "code": {"train": [None, "c" * 12]},
        "versions": {"ray": [None, "3"]},
    }
