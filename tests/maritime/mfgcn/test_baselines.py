import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.maritime.mfgcn.helpers import build_model, build_params, load_samples, to_batch
from tidetune.maritime.mfgcn.ablations import build_plan
from tidetune.maritime.mfgcn.baselines import (
    METHODS,
    predict_baseline,
    score_best_candidate,
    subsample_rows,
)
from tidetune.maritime.mfgcn.data.nodes import build_node_kinds
from tidetune.maritime.mfgcn.metrics import compute_ap

INFO = {"tasks": ["bridge", "collision"]}


def build_synthetic_splits(seed=0):
    """Feature 0 determines the margin, feature 1 is partly NaN, and feature 2 is all NaN."""
    rng, splits = np.random.default_rng(seed), {}
    for split in ("train", "validation", "test"):
        inputs = rng.normal(size=(200, 3))
        inputs[::3, 1] = inputs[:, 2] = np.nan
        splits[split] = {"inputs": inputs, "margins": inputs[:, :1] + 1, "weight": np.ones(200)}
    return splits, {split: rows["inputs"] for split, rows in splits.items()}


@pytest.mark.parametrize("method", METHODS)
def test_method_handles_nan_and_selects_by_validation_ap(method):
    (splits, inputs), noise = build_synthetic_splits(), build_synthetic_splits(seed=1)[1]
    targets = splits["test"].pop("margins")[:, 0] < 0
    learner = METHODS[method][-1][1]
    scores = score_best_candidate([(noise, learner), (inputs, learner)], splits, task=0, seed=0)
    assert compute_ap(scores["test"], targets) > 0.9


def test_baselines_use_only_selected_sensors(simulated_dataset, task, monkeypatch):
    feature_counts = []

    def fit_spy(problem):
        feature_counts.append(problem.inputs["train"].shape[1])
        return lambda inputs: np.zeros(len(inputs))

    monkeypatch.setitem(METHODS, "spy", [("newest", fit_spy)])
    params, samples = build_params(sensors="water"), load_samples(simulated_dataset, "test")
    splits = dict.fromkeys(("train", "validation", "test"), samples)
    outputs = predict_baseline("spy", task, params, splits, seed=0)
    (water,) = (
        kind for kind in build_node_kinds(simulated_dataset.info, params) if kind.name == "water"
    )
    assert feature_counts == [len(water.features)] * 3
    assert outputs["test"].shape == samples["margins"].shape


@given(st.lists(st.booleans(), min_size=1, max_size=80), st.integers(2, 50), st.integers(0, 9))
def test_subsampling_preserves_minority_class(flags, max_rows, seed):
    abnormal = np.array(flags)
    rows = subsample_rows(abnormal, max_rows, seed)
    assert len(set(rows)) == len(rows) == min(max_rows, len(flags))
    minority_count = min(abnormal.sum(), (~abnormal).sum())
    assert min(abnormal[rows].sum(), (~abnormal[rows]).sum()) == min(minority_count, max_rows // 2)


def test_lstm_uses_full_window_without_graph_branches(simulated_dataset, task):
    samples = load_samples(simulated_dataset, "test", window=3)
    model = build_model(task, samples, build_params(branches="lstm", window=3, width=8))
    assert list(model.branches) == ["lstm"]
    batch = to_batch(samples)
    masked = batch["nodes"].clone()
    masked[:, 0] = torch.nan
    assert (model(batch) != model({"nodes": masked})).any()


@given(
    st.fixed_dictionaries(
        {
            "interval": st.sampled_from([5, 7, 10]),
            "graphs": st.integers(1, 12),
            "window": st.integers(1, 5),
            "branches": st.sampled_from(["both", "semantic", "attentive", "lstm"]),
            "alarm_threshold": st.sampled_from([None, 0.3]),
        }
    )
)
def test_sweeps_vary_effective_params_without_duplicates(best):
    ablation = build_plan(build_params(**best), INFO)
    trained = [
        ablation.get_params(name)
        for name, variant in ablation.variants.items()
        if not variant.estimator
    ]
    assert len({tuple(params.items()) for params in trained}) == len(trained)
    assert all(params["alarm_threshold"] is None for params in trained)
    sweeps = {
        table.group: [ablation.get_params(line.variant) for line in table.lines]
        for table in ablation.tables
        if table.charted
    }
    assert {variant["graphs"] for variant in sweeps["graphs"]} == {*range(2, 11), best["graphs"]}
    assert {variant["branches"] for variant in sweeps["graphs"]} <= {"both", "attentive"}
    assert {variant["branches"] for variant in sweeps["pooling"]} <= {"both", "semantic"}
    assert all(variant["window"] > 2 for variant in sweeps["pooling"])
    assert all(variant["branches"] != "lstm" for variant in sweeps["similarity"])
    assert ablation.params in sweeps["interval"]
