"""The optimized dropout and convolution layers must match torch's implementations."""

import copy

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from tidetune.maritime.maft.nn.convolution import use_fast_convs
from tidetune.maritime.maft.nn.dropout import FastDropout


@pytest.mark.parametrize("rate", [0.01, 0.2, 0.5, 0.9])
def test_dropout_matches_rate_and_preserves_mean(rate):
    torch.manual_seed(0)
    values = torch.ones(50_001, 4, requires_grad=True)  # one column per 16 bits of an int64
    outputs = FastDropout(rate)(values)
    drop_mask = (outputs == 0).float()
    assert drop_mask.mean(0).tolist() == pytest.approx([rate] * 4, abs=0.01)
    assert (torch.corrcoef(drop_mask.T) - torch.eye(4)).abs().max() < 0.02
    assert outputs.max().item() == pytest.approx(1 / (1 - rate), rel=1e-3)
    outputs.sum().backward()
    assert torch.equal(values.grad, outputs)


def test_dropout_is_seeded_and_disabled_in_eval_mode():
    layer, values = FastDropout(0.5), torch.randn(7, 9)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(layer(values))
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[0], runs[2])
    assert torch.equal(layer.eval()(values), values)


def run_reference_and_fast_conv(reference, feature_maps, bf16=False):
    """Return each layer's outputs, input gradient and weight gradient."""
    optimized = copy.deepcopy(reference)
    use_fast_convs(optimized)
    results = []
    for layer in (reference, optimized):
        inputs = feature_maps.clone().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, bf16):
            outputs = layer(inputs)
        outputs.square().sum().backward()
        results.append((outputs, inputs.grad, layer.weight.grad))
    return results


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@settings(max_examples=18)
@given(height=st.integers(1, 3), width=st.integers(1, 3), stride=st.sampled_from([1, 2]))
def test_matmul_conv_matches_conv2d_outputs_and_gradients(dtype, tolerance, height, width, stride):
    torch.manual_seed(0)
    results = run_reference_and_fast_conv(
        nn.Conv2d(4, 320, 3, stride, 1, bias=False),
        torch.randn(2, 4, height, width, dtype=dtype),
        bf16=dtype == torch.bfloat16,
    )
    assert "Convolution" not in results[1][0].grad_fn.name()
    for expected, actual in zip(*results, strict=True):
        assert (expected - actual).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-13)])
@settings(max_examples=15)
@given(
    image_count=st.sampled_from([1, 3, 50]),  # 50 images need several chunks
    height=st.integers(7, 20),
    width=st.integers(7, 20),
    memory_format=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
@example(image_count=50, height=12, width=16, memory_format=torch.channels_last)
def test_winograd_conv_matches_conv2d_outputs_and_gradients(
    dtype, tolerance, image_count, height, width, memory_format
):
    torch.manual_seed(0)
    results = run_reference_and_fast_conv(
        nn.Conv2d(3, 5, 3, 1, 1, bias=False).to(dtype=dtype, memory_format=memory_format),
        torch.randn(image_count, 3, height, width, dtype=dtype).to(memory_format=memory_format),
    )
    assert "Winograd" in results[1][0].grad_fn.name()
    for expected, actual in zip(*results, strict=True):
        assert (expected - actual).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(("training", "bf16"), [(False, False), (True, True)])
def test_evaluation_and_bf16_do_not_use_winograd(training, bf16):
    reference = nn.Conv2d(3, 5, 3, 1, 1, bias=False).train(training)
    expected, actual = run_reference_and_fast_conv(reference, torch.randn(2, 3, 8, 8), bf16)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
