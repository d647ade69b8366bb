import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tidetune.tuning.synthetic import UNIT, build_config, get_best_score, run_search
from tidetune.core.objectives import Objectives
from tidetune.core.rows import EpochRow, TrialRow
from tidetune.search_spaces.schema import Stopping
from tidetune.tuning.pruning.asha import AshaPolicy
from tidetune.tuning.pruning.pruner import Pruner

EPOCHS = np.arange(1, 31)


def passes_rung(policy, metrics):
    policy.add_epoch(0, 1, metrics)
    return policy.find_cause(0, 1) is None


def compute_predictive_curve(params):
    return params["x"] * (1 - np.exp(-EPOCHS / 4))


def search_curves(compute_curve, seed=0, space=None, trials=60, **content):
    config = build_config(space or {"x": UNIT}, trials, len(EPOCHS), seed=seed, **content)
    return run_search(config, compute_curve)


@pytest.mark.parametrize(("epochs", "rungs"), [(1, []), (2, []), (12, [2, 6]), (60, [7, 21])])
def test_asha_rung_epochs(epochs, rungs):
    policy = AshaPolicy(Objectives({"f": "max"}), Stopping(factor=3), epochs)
    assert list(policy.pass_rates) == rungs


def test_asha_promotes_top_third_and_breaks_ties_by_loss():
    policy = AshaPolicy(Objectives({"ece": "min"}), Stopping(after=1), 2)
    metrics = [(0.5, 1), (0.6, 1), (0.4, 1), (0.45, 1), (0.45, 2), (0.45, 0)]
    decisions = [passes_rung(policy, {"ece": ece, "loss": loss}) for ece, loss in metrics]
    assert decisions == [True, False, True, True, False, True]


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=20))
def test_asha_never_prunes_pareto_optimal_trial(points):
    policy = AshaPolicy(Objectives({"f1": "max", "ap": "max"}), Stopping(after=1), 2)
    for count, point in enumerate(points):
        dominated = any(
            min(np.subtract(other, point)) >= 0 and other != point for other in points[:count]
        )
        assert passes_rung(policy, {"f1": point[0], "ap": point[1]}) or dominated


def test_explicit_stopping_prunes_only_at_its_rungs():
    rows = search_curves(compute_predictive_curve, stopping={"after": 3}, sampler="random")
    assert {3, 9, 30} <= {row.epochs for row in rows} <= {3, 9, 27, 30}


def test_predictive_curves_are_pruned_early():
    rows = search_curves(compute_predictive_curve, sampler="random")
    assert np.median([row.epochs for row in rows]) == 1
    assert get_best_score(rows) >= sorted(compute_predictive_curve(r.params)[-1] for r in rows)[-3]


@pytest.mark.parametrize(
    "compute_curve",
    [
        # The best final score has the slowest start, as with a low learning rate.
        lambda p: (0.5 + p["x"] / 2) * (1 - np.exp(-EPOCHS / (0.7 + 6 * p["x"]))),
        # Nothing is learned for a third of the epochs, and the early order is reversed.
        lambda p: 0.1 - 0.01 * p["x"] + (0.4 + p["x"] / 2) / (1 + np.exp(12 - EPOCHS)),
    ],
    ids=["slow", "delayed"],
)
def test_slow_starters_can_win(compute_curve):
    def get_median_winner(**content):
        searches = (search_curves(compute_curve, seed, **content) for seed in range(5))
        return np.median([max(rows, key=lambda row: row.score).params["x"] for rows in searches])

    assert get_median_winner() > 0.75 > get_median_winner(sampler="random", stopping={"factor": 3})


@settings(max_examples=15)
@given(st.integers(0, 99), st.sampled_from([True, {"after": 1}, {"factor": 2}]))
def test_pruning_invariants(seed, stopping):
    rng = np.random.default_rng(seed)
    rows = search_curves(
        lambda params: compute_predictive_curve(params) + rng.normal(0, 0.05, len(EPOCHS)),
        seed,
        {"x": UNIT, "warmup_epochs": [0, 2.5, 5]},
        trials=25,
        stopping=stopping,
        sampler="random",
    )
    assert rows[0].state == "completed"
    assert any(row.state == "completed" for row in rows[1:])
    for row in rows:
        assert (row.state == "pruned") == (row.pruning is not None)
        if row.pruning:
            assert row.pruning["epoch"] == row.epochs > row.params["warmup_epochs"]
            assert row.pruning["cutoff"] is None or row.pruning["cutoff"] >= row.score


def test_minimizing_mirrors_maximizing():
    maximized = search_curves(compute_predictive_curve)
    minimized = search_curves(lambda p: -compute_predictive_curve(p), objective={"f": "min"})
    assert [(r.params, r.epochs) for r in minimized] == [(r.params, r.epochs) for r in maximized]


def test_exact_repeats_are_pruned_unless_they_diverge_later():
    def count_repeats(compute_curve):
        space = {"x": {"choice": [0.3, 0.30001, 0.9]}, "y": UNIT}
        rows = search_curves(compute_curve, space=space, sampler="random")
        return sum("repeated" in row.pruning["reason"] for row in rows[30:] if row.pruning)

    assert count_repeats(compute_predictive_curve) > 5
    assert count_repeats(lambda p: compute_predictive_curve(p) + p["y"] * (EPOCHS > 2)) == 0
    assert count_repeats(lambda p: compute_predictive_curve(p).round(2)) == 0


def test_restored_pruner_decides_identically():
    config = build_config({"x": UNIT}, 40, len(EPOCHS), sampler="random")
    rows = run_search(config, compute_predictive_curve, worker_count=1)
    epochs = [
        EpochRow(row.number, epoch, score, {"f": score, "loss": -score}, 0, 0, 0, 0, "", "")
        for row in rows[:20]
        for epoch, score in enumerate(compute_predictive_curve(row.params)[: row.epochs], 1)
    ]
    pruner = Pruner(config)
    pruner.restore_curves({row.number: row for row in rows[:20]}, epochs)
    for expected in rows[20:]:
        for epoch, score in enumerate(compute_predictive_curve(expected.params), 1):
            metrics = {"f": score, "loss": -score}
            row = TrialRow(
                expected.number, expected.params, 0, "running", score, metrics, epochs=epoch
            )
            if pruning := pruner.on_epoch(row):
                break
        pruner.on_trial_complete(expected)
        assert pruning == expected.pruning
