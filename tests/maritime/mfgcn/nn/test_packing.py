"""Packing pairs of graphs changes neither A-GCN's outputs nor its gradients."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.maritime.mfgcn.nn.test_model import THRESHOLDS
from tidetune.maritime.mfgcn.nn import branches
from tidetune.maritime.mfgcn.nn.packing import pack_graphs


@settings(max_examples=40)
@given(
    pair_count=st.integers(1, 4),
    step_count=st.integers(2, 5),
    sensor_count=st.integers(1, 4),
    depth=st.integers(1, 3),
    similarity=st.sampled_from(list(THRESHOLDS)),
    seed=st.integers(0, 1000),
)
def test_packed_step_matches_padded_step(
    pair_count, step_count, sensor_count, depth, similarity, seed
):
    torch.manual_seed(seed)
    edges = branches.EdgeBuilder(step_count, sensor_count, similarity, THRESHOLDS[similarity] - 0.2)
    branch = branches.AttentiveBranch(edges, width=4, depth=depth, graphs=3).double()
    for bias in branch.biases:
        torch.nn.init.normal_(bias, std=0.1)
    shape = (2 * pair_count, step_count, sensor_count)
    nodes = torch.randn(*shape, 4, dtype=torch.float64, requires_grad=True)
    present = (torch.rand(shape) < 0.7 * torch.rand(shape[0], 1, 1)).double()
    present[0], present[1] = 0, 1
    present[2:, 0] = 0
    assert pack_graphs(present) is not None
    results = []
    with pytest.MonkeyPatch.context() as patch:
        for min_elements in (0, float("inf")):
            patch.setattr(branches, "_MIN_PACKING_ELEMENTS", min_elements)
            outputs = branch(nodes, present)
            gradients = torch.autograd.grad(outputs.sin().sum(), [nodes, *branch.parameters()])
            results.append((outputs, gradients))
    torch.testing.assert_close(*results, rtol=1e-8, atol=1e-10)


def test_small_graphs_are_paired_with_large_graphs():
    node_counts = torch.tensor([2, 10, 5, 8])
    present = (torch.arange(12) < node_counts[:, None]).float().view(4, 4, 3)
    packed = pack_graphs(present)
    assert packed.pack_nodes(present).tolist() == [[0] + [1] * 12, [1] * 13]


@pytest.mark.parametrize(
    "present", [torch.ones(4, 5, 6), torch.zeros(3, 5, 6)], ids=["full", "odd"]
)
def test_full_graphs_and_odd_batches_are_not_packed(present):
    assert pack_graphs(present) is None
