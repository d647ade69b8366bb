import copy
import json

import numpy as np
import optuna
import pytest
from scipy.optimize import check_grad

from benchmarks.harness.simulated_search import TidetuneAlgorithm, simulate_search
from tests.tidetune.tuning.synthetic import UNIT, build_config, get_best_score, run_search
from tidetune.core.rows import EpochRow, TrialRow
from tidetune.tuning.sampler import Sampler
from tidetune.tuning.surrogate.encoding import Encoding
from tidetune.tuning.surrogate.gaussian_process import Inputs, Kernel, Posterior
from tidetune.tuning.surrogate.optuna_sampler import MultiFidelitySampler
from tidetune.tuning.surrogate.priors import Priors
from tidetune.tuning.warm_start import summarize_source

CUBE = dict.fromkeys("abcd", UNIT)
OPTIMUM = {"a": 0.85, "b": 0.1, "c": 0.2, "d": 0.9}


def compute_bowl(params):
    return -sum((params[name] - value) ** 2 for name, value in OPTIMUM.items())


def compute_median_best(space=CUBE, trials=12, **content):
    configs = (build_config(space, trials, seed=seed, **content) for seed in range(5))
    return np.median([get_best_score(run_search(config, compute_bowl, 1)) for config in configs])


def build_inputs(rng, count):
    return Inputs(
        rng.random((count, 4)), rng.random(count), np.arange(count) // 2, rng.random((count, 1))
    )


def test_kernel_gradient_matches_finite_differences():
    rng, groups = np.random.default_rng(0), np.array([0, 1, 1, 2])
    inputs, targets = build_inputs(rng, 12), rng.normal(size=12)

    def compute_loss(values):
        return Kernel(groups, values, growth=2).compute_loss(inputs, targets)

    start = rng.normal(size=8) / 2
    assert check_grad(lambda x: compute_loss(x)[0], lambda x: compute_loss(x)[1], start) < 1e-4


def test_pending_rows_reduce_variance_and_keep_mean():
    rng, kernel = np.random.default_rng(0), Kernel(np.arange(4))
    inputs, targets = build_inputs(rng, 12), rng.normal(size=8)
    pending = inputs.features[8:], inputs.covariates[8:]
    means, stds = Posterior(kernel, inputs.select_rows(np.arange(8)), targets).predict(*pending)
    pending_means, pending_stds = Posterior(kernel, inputs, targets).predict(*pending)
    assert pending_means == pytest.approx(means)
    assert (pending_stds < stds).all()


def test_sampler_works_in_plain_optuna_study():
    encoding = Encoding(build_config(CUBE, 30).space)
    sampler = MultiFidelitySampler(
        encoding, Priors(encoding), max_epochs=1, trial_budget=30, seed=0, is_allowed=bool
    )
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.optimize(lambda t: compute_bowl({n: t.suggest_float(n, 0, 1) for n in CUBE}), 30)
    assert study.best_value > -0.02


def test_default_sampler_beats_tpe_on_smooth_function():
    assert compute_median_best(trials=30) > compute_median_best(trials=30, sampler="tpe") / 2


@pytest.mark.parametrize("seed", range(5))
def test_first_trials_cover_each_quarter_of_each_range(seed):
    rows = run_search(build_config(CUBE, 16, seed=seed), compute_bowl, worker_count=1)
    for name in CUBE:
        assert sorted(int(4 * row.params[name]) for row in rows[1:5]) == [0, 1, 2, 3]


def test_conditions_categories_and_constraints():
    space = {
        "kind": ["p", "q", "r"],
        "a": [{"float": [0, 1], "when": "kind == 'q'"}, {"log": [0.01, 0.1]}],
        "b": UNIT | {"when": "kind != 'p'"},
        "size": {"int": [1, 64], "log": True},
    }
    config = build_config(
        space, 45, defaults={"kind": "p", "size": 1}, constraints="size * a <= 12"
    )
    rows = run_search(config, lambda p: p["a"] - abs(p["b"] - 0.3) - abs(np.log(p["size"] / 8)) / 4)
    assert all(config.space.get_sampled_params(row.params) is not None for row in rows[1:])
    assert all(row.params["size"] * row.params["a"] <= 12 for row in rows)
    assert get_best_score(rows) > 0.85


def test_diverged_region_is_avoided():
    sampler, outcomes = Sampler(build_config({"a": UNIT, "b": UNIT}, 40)), []
    for number in range(40):
        params = sampler.sample_params(number)
        outcomes.append("diverged" if params["a"] > 0.4 else "completed")
        sampler.on_trial_complete(
            TrialRow(number, params, 0, outcomes[-1], metrics={"f": params["b"]})
        )
    assert outcomes[15:].count("diverged") <= 7  # 15 for random search


def test_several_objectives_cover_pareto_front():
    config = build_config({"a": UNIT, "b": UNIT}, 50, objective={"f": "max", "g": "max"})
    sampler, points = Sampler(config), []
    for number in range(50):
        points.append(params := sampler.sample_params(number))
        metrics = {"f": params["a"] - params["b"], "g": 1 - params["a"] - params["b"]}
        sampler.on_trial_complete(TrialRow(number, params, 0, "completed", metrics=metrics))
    front = [params["a"] for params in points if params["b"] < 0.05]
    assert len(front) > 15
    assert np.histogram(front, bins=3, range=(0, 1))[0].min() >= 2


def test_64_pending_trials_are_spread():
    config = build_config(CUBE, 200)
    sampler = Sampler(config, run_search(build_config(CUBE, 20), compute_bowl))
    points = np.array([list(sampler.sample_params(n).values()) for n in range(20, 84)])
    distances = np.linalg.norm(points[:, None] - points, axis=2) + np.eye(64)
    assert np.median(distances.min(axis=1)) > 0.04


def test_rebuilt_sampler_repeats_proposals_with_running_and_pruned_trials():
    config = build_config(CUBE, 150, epochs=9)

    def compute_curve(params):
        return [compute_bowl(params) - 0.3 / epoch for epoch in range(1, 10)]

    class CheckedAlgorithm(TidetuneAlgorithm):
        def start_trial(self, number):
            rows, params = copy.deepcopy(self.rows), super().start_trial(number)
            if number in (5, 14, 40, 140):
                epochs = [
                    EpochRow(row.number, 1, compute_curve(row.params)[0], {}, 0, 0, 0, 0, "", "")
                    for row in rows
                    if row.epochs
                ]
                assert Sampler(config, rows, epochs).sample_params(number) == params
            return params

    algorithm = CheckedAlgorithm(config)
    simulate_search(algorithm, compute_curve)
    assert len(algorithm.rows) == 150
    assert {row.state for row in algorithm.rows} == {"completed", "pruned"}


def test_prior_helps_and_misleading_prior_costs_little():
    def add_priors(priors):
        return {name: UNIT | {"prior": value} for name, value in priors.items()}

    close = {name: value + 0.05 for name, value in OPTIMUM.items()}
    assert compute_median_best(add_priors(close), 8) > compute_median_best(trials=8) / 4
    opposite = {name: 1 - value for name, value in OPTIMUM.items()}
    assert compute_median_best(add_priors(opposite), 35) > -0.02


@pytest.mark.parametrize(("direction", "trials", "bound"), [("max", 8, -0.05), ("min", 35, -0.02)])
def test_warm_start_from_other_space_helps_or_costs_little(direction, trials, bound):
    source_space = CUBE | {"a": {"float": [0.2, 2]}, "extra": ["u", "v"]}
    source_config = build_config(source_space, 50, defaults={"extra": "u"})
    rows = run_search(source_config, lambda params: 3 * compute_bowl(params) + 7)
    for row in rows:
        row.metrics = {}  # the source has another objective
    space = CUBE | {"new": UNIT}
    summary = summarize_source(build_config(space, 1, warm_start="old"), rows, direction)
    origin = {"warm_start": {"old": json.loads(json.dumps(summary))}}
    assert compute_median_best(space, trials, warm_start="old", origin=origin) > bound


@pytest.mark.parametrize("value", [None, "auto", [1], {"x": 1}])
def test_warm_start_source_with_a_value_that_a_condition_cannot_compare(value):
    space = {"a": UNIT, "b": UNIT | {"when": "a > 0.5"}}
    source = [{"params": {"a": a, "b": 0.5}, "score": -i} for i, a in enumerate((value, 0.9))]
    config = build_config(space, 6, warm_start=["old"], origin={"warm_start": {"old": source}})
    assert np.isnan(Encoding(config.space).encode_params(source[0]["params"])).all()
    assert len(run_search(config, lambda params: params["a"])) == 6
