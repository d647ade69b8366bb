import json

import numpy as np
import pytest

from tests.tidetune.tuning.synthetic import UNIT, build_config, run_search
from tidetune.analysis.importance import analyze_effects
from tidetune.core.rows import EpochRow

FUNCTIONS = {
    "quadratic": lambda p: -4 * (p["a"] - 0.3) ** 2 - 2 * (p["b"] - 0.6) ** 2 + 0.2 * p["c"],
    "interaction": lambda p: np.sin(3 * p["a"]) * (1 + p["b"]) + 0.3 * p["c"],
    "divergence": lambda p: -1000 if p["a"] > 0.8 else p["a"] + 0.4 * p["b"] + 0.1 * p["c"],
}


def analyze_function(function, space, trials=60, epochs=1, **content):
    config = build_config(space, trials, epochs, **content)
    scale = np.log1p(np.arange(1, epochs + 1)) / np.log1p(epochs)

    def compute_curve(params):
        return (function(params) + 3) * scale - 3

    rows = run_search(config, compute_curve)
    first_epochs = [
        EpochRow(row.number, 1, compute_curve(row.params)[0], {}, 0, 0, 0, 0, "", "")
        for row in rows
    ]
    return json.loads(json.dumps(analyze_effects(config, rows, first_epochs), allow_nan=False))


def get_effects(columns):
    return {effect["name"]: effect for effect in columns["effects"]["hyperparameters"]}


@pytest.mark.parametrize("seeds", [1, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("epochs", [1, 12])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_top_hyperparameter_is_found_and_inert_ones_get_little(name, epochs, seeds):
    results = [
        analyze_function(FUNCTIONS[name], dict.fromkeys("abcxyz", UNIT), epochs=epochs, seed=seed)
        for seed in range(seeds)
    ]
    importances = [result["importances"] for result in results]
    correct_count = sum(next(iter(shares), None) == "a" for shares in importances)
    inert_share = np.mean([sum(shares.get(n, 0) for n in "xyz") for shares in importances])
    print(f"{name}, {epochs} epochs: {correct_count} of {seeds}, inert share {inert_share:.3f}")
    assert correct_count >= 0.9 * seeds
    assert inert_share < 0.1


def test_shares_and_marginals_match_closed_form():
    columns = analyze_function(
        lambda p: 2 * p["a"] + p["b"], dict.fromkeys("ab", UNIT), 30, objective={"f": "min"}
    )
    effect = get_effects(columns)["a"]
    assert effect["low"] <= effect["importance"] <= effect["high"]
    assert columns["importances"] == pytest.approx({"a": 0.8, "b": 0.2}, abs=0.06)
    marginal = effect["marginal"]
    assert marginal["score"] == pytest.approx(2 * np.array(marginal["value"]) + 0.5, abs=0.2)


def test_conditional_hyperparameter_counts_only_where_active():
    space = {"kind": ["p", "q"], "a": UNIT | {"when": "kind == 'q'"}, "b": UNIT}
    columns = analyze_function(
        lambda p: p["a"] + p["b"], space, defaults={"kind": "p"}, sampler="random"
    )
    effect = get_effects(columns)["a"]
    assert effect["condition"] == "kind == 'q'"
    assert np.ptp(effect["marginal"]["score"]) == pytest.approx(1, abs=0.15)
    assert columns["importances"]["a"] == pytest.approx(columns["importances"]["b"] / 2, abs=0.08)


def test_too_few_trials_and_pure_noise_give_no_importances():
    rng = np.random.default_rng(0)
    for function, trials in (lambda p: p["a"], 6), (lambda p: rng.normal(), 40):
        columns = analyze_function(function, dict.fromkeys("abc", UNIT), trials)
        assert columns["importances"] == {}
        assert columns["effects"]["reason"].startswith("Too few trials")


def test_edge_optimum_suggests_wider_valid_range():
    space = {"lr": {"log": [1e-4, 1e-2]}, "depth": {"int": [2, 6]}}
    space |= {"inside": UNIT, "floor": UNIT, "capped": {"float": [0, 0.8]}}
    defaults = {"lr": 1e-3, "depth": 3, "capped": {"default": 0.5, "max": 1.0}}

    def compute_score(p):
        monotone = np.log10(p["lr"]) / 2 - p["depth"] / 4 - p["floor"] + p["capped"]
        return monotone - 4 * (p["inside"] - 0.5) ** 2

    effects = get_effects(analyze_function(compute_score, space, defaults=defaults))
    assert {name: effect["edge"] for name, effect in effects.items()} == {
        "lr": {"side": "high", "suggested": [1e-4, 0.1]},
        "depth": {"side": "low", "suggested": [1, 6]},
        "capped": {"side": "high", "suggested": [0, 1]},
        "inside": None,
        "floor": None,
    }
