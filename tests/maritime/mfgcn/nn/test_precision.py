"""A-GCN trains in bf16 where that is faster, and always evaluates in float32."""

import copy

import pytest
import torch

from tidetune.maritime.mfgcn.nn.branches import AttentiveBranch, EdgeBuilder


@pytest.fixture
def large_batch():
    torch.manual_seed(0)
    branch = AttentiveBranch(EdgeBuilder(5, 6, "cosine", 0.1), width=64, depth=2, graphs=8)
    return branch, torch.randn(32, 5, 6, 64), (torch.rand(32, 5, 6) > 0.3).float()


def compute_relative_error(actual, reference):
    return ((actual - reference).norm() / reference.norm()).item()


def test_bf16_training_step_approximates_float64(large_batch, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)  # else emulated
    branch, nodes, present = large_batch
    reference = copy.deepcopy(branch).double()
    outputs = branch(nodes, present), reference(nodes.double(), present.double())
    assert outputs[0].dtype == torch.float32
    assert 1e-4 < compute_relative_error(*outputs) < 0.01
    for output in outputs:
        output.square().sum().backward()
    for actual, expected in zip(branch.parameters(), reference.parameters(), strict=True):
        assert compute_relative_error(actual.grad, expected.grad) < 0.05


def test_evaluation_uses_float32(large_batch):
    branch, nodes, present = large_batch
    reference = copy.deepcopy(branch).double()(nodes.double(), present.double())
    assert compute_relative_error(branch.eval()(nodes, present), reference) < 1e-5
