from itertools import product

import numpy as np
import pytest
import torch

from tests.maritime.mfgcn.helpers import build_model, build_params, load_samples, to_batch
from tests.maritime.mfgcn.nn import oracle
from tidetune.maritime.mfgcn.data.nodes import build_node_kinds
from tidetune.maritime.mfgcn.nn.loss import compute_loss

SMALL_PARAMS = {"width": 6, "graphs": 3, "window": 3, "dropout": 0.0}
# Mid-range for each similarity, so that only some edges are pruned.
THRESHOLDS = {"cosine": 0.3, "euclidean": 0.65, "manhattan": 0.7}
GRAPH_VARIANTS = [
    {
        "pooling": pooling,
        "similarity": name,
        "edge_threshold": THRESHOLDS[name],
        "branches": branches,
    }
    for pooling, name, branches in product(
        ["mean", "max", "min"], THRESHOLDS, ["both", "semantic", "attentive"]
    )
]
SHAPE_VARIANTS = [
    {"depth": 1, "skip": True, "output_layers": 2},
    {"depth": 3, "edge_threshold": 0.0, "projection_layers": 2},
    {"window": 1, "neighbours": 0},
    {"water": "gru", "graphs": 1},
    {"sensors": "lidar+water"},
]


def format_test_id(overrides):
    return "-".join(map(str, overrides.values()))


def build_random_nodes(task, params, count):
    """Return samples with absent nodes and NaN features. Sample 0 has no nodes, sample 1 all."""
    rng = np.random.default_rng(0)
    kinds = build_node_kinds(task.info, params)
    nodes = rng.normal(size=(count, params["window"], kinds[-1].columns.stop))
    for kind in kinds:
        absent = rng.random((count, params["window"], kind.count)) < 0.35
        absent[0], absent[1] = True, False
        nodes[:, :, kind.columns][absent.repeat(len(kind.features), axis=2)] = np.nan
    nodes[rng.random(nodes.shape) < 0.05] = np.nan
    return torch.from_numpy(nodes)


@pytest.mark.parametrize("overrides", GRAPH_VARIANTS + SHAPE_VARIANTS, ids=format_test_id)
def test_dense_model_matches_oracle_outputs_and_gradients(task, overrides):
    params = build_params(**SMALL_PARAMS | overrides)
    torch.manual_seed(0)
    model = task.build(params).double()
    for name, parameter in model.branches.named_parameters():
        if "bias" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    nodes = build_random_nodes(task, params, 4)
    dense = model({"nodes": nodes})
    sparse = torch.stack([oracle.compute_logits(model, sample, params) for sample in nodes])
    torch.testing.assert_close(dense, sparse, rtol=1e-8, atol=1e-10)

    direction = torch.randn_like(dense)
    actual, expected = (
        torch.autograd.grad(outputs, list(model.parameters()), direction)
        for outputs in (dense, sparse)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-9)
    assert all(gradient.abs().sum() > 0 for gradient in actual)


@pytest.mark.parametrize("similarity", THRESHOLDS)
def test_edge_threshold_prunes_subset_of_edges(task, similarity):
    outputs = []
    for threshold in (0.0, THRESHOLDS[similarity], 1.0):
        params = build_params(**SMALL_PARAMS, similarity=similarity, edge_threshold=threshold)
        torch.manual_seed(0)
        outputs.append(task.build(params).double()({"nodes": build_random_nodes(task, params, 4)}))
    assert not torch.allclose(outputs[0], outputs[1])
    assert not torch.allclose(outputs[1], outputs[2])


@pytest.mark.parametrize("overrides", GRAPH_VARIANTS[::10] + SHAPE_VARIANTS, ids=format_test_id)
def test_training_step_has_no_host_synchronization(task, overrides):
    """Tensors on the meta device have no values, so a read or a data-dependent shape raises."""
    params = build_params(**SMALL_PARAMS | overrides, margin_weight=1.0, label_softness=0.5)
    model = task.build(params).to("meta")
    batch = {
        "nodes": build_random_nodes(task, params, 2).half().to("meta"),
        "margins": torch.empty(2, 3, device="meta"),
        "weight": torch.empty(2, device="meta"),
    }
    task.loss(model(batch), batch, params).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_prediction_is_batch_independent(simulated_dataset, task):
    samples = load_samples(simulated_dataset, "test")
    model = build_model(task, samples, build_params(margin_weight=1.0))
    nodes = to_batch(samples)["nodes"][:40]
    unbatched = torch.cat([model({"nodes": sample[None]}) for sample in nodes])
    assert unbatched.shape == (40, 3)
    torch.testing.assert_close(model({"nodes": nodes}), unbatched)


def test_excluded_sensor_has_no_effect(task):
    params = build_params(sensors="ais+water")
    model, nodes = task.build(params).eval(), build_random_nodes(task, params, 4).float()
    changed = nodes.clone()
    for kind in build_node_kinds(task.info, params):
        if kind.name in ("video", "lidar"):
            changed[:, :, kind.columns] = 5
    assert torch.equal(model({"nodes": nodes}), model({"nodes": changed}))


def test_default_loss_is_weighted_cross_entropy():
    torch.manual_seed(0)
    logits, margins = torch.randn(2, 50, 3)
    expected = torch.nn.functional.binary_cross_entropy_with_logits(
        logits, (margins < 0).float(), pos_weight=torch.tensor(4.0)
    )
    loss = compute_loss(logits, margins, torch.ones(50), build_params(class_weight=4.0))
    torch.testing.assert_close(loss, expected)


def test_infinite_margins_give_finite_loss():
    margins = torch.tensor([[torch.inf], [-torch.inf]])
    params = build_params(label_softness=1.0, margin_weight=1.0)
    assert compute_loss(torch.zeros(2, 2), margins, torch.ones(2), params).isfinite()


@pytest.mark.gpu
def test_gpu_outputs_match_cpu(task):
    params = build_params(**SMALL_PARAMS)
    model, nodes = task.build(params).double(), build_random_nodes(task, params, 8)
    expected = model({"nodes": nodes})
    torch.testing.assert_close(model.cuda()({"nodes": nodes.cuda()}).cpu(), expected)
