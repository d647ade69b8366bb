import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tidetune.core.task_loader import apply_task_defaults, get_default_params
from tidetune.maritime.maft.nn.encoders import SensorEncoder
from tidetune.maritime.maft.nn.fusion import Fusion
from tidetune.maritime.maft.nn.modality_dropout import drop_modalities, get_max_retained_rows
from tidetune.maritime.maft.nn.model import Maft
from tidetune.maritime.maft.sensors import IMAGE_CHANNELS, SENSORS
from tidetune.maritime.maft.task import MaftTask

PAPER_PARAMS = get_default_params(apply_task_defaults(MaftTask))
TORCH_NAMES = {
    "query_key_value.": "self_attn.in_proj_",
    "attention_out.": "self_attn.out_proj.",
    "expand.": "linear1.",
    "contract.": "linear2.",
    "attention_norm.": "norm1.",
    "feed_forward_norm.": "norm2.",
    "final_norm.": "norm.",
}


def build_small_model(complete=False, **settings):
    torch.manual_seed(0)
    settings = PAPER_PARAMS | {"layers": 2, "width": 16, "heads": 2} | settings
    return Maft(settings, class_count=16, ais_feature_count=12, complete=complete)


def make_random_batch(present, encoders):
    rows = len(present)
    images = {
        sensor: torch.randn(rows, 512).half()
        if encoders == "frozen"
        else torch.randint(256, (rows, 32, 32, channels), dtype=torch.uint8)
        for sensor, channels in IMAGE_CHANNELS.items()
    }
    return images | {"ais": torch.randn(rows, 12), "present": present}


@pytest.mark.parametrize("pre_norm", [False, True])
@pytest.mark.parametrize("layers", [1, 3])
def test_fusion_matches_torch_transformer(pre_norm, layers):
    torch.manual_seed(0)
    fusion = Fusion(4, layers=layers, heads=4, width=32, dropout=0, pre_norm=pre_norm).double()
    for parameter in fusion.parameters():
        nn.init.normal_(parameter, std=0.3)
    layer = nn.TransformerEncoderLayer(32, 4, 128, 0, batch_first=True, norm_first=pre_norm)
    final_norm = nn.LayerNorm(32) if pre_norm else None
    reference = nn.TransformerEncoder(
        layer, layers, final_norm, enable_nested_tensor=False
    ).double()
    reference.load_state_dict(
        {
            name.replace(old, new): value
            for name, value in fusion.state_dict().items()
            for old, new in TORCH_NAMES.items()
            if old in name
        }
    )
    tokens = torch.randn(9, 4, 32, dtype=torch.double, requires_grad=True)
    present = torch.rand(9, 4) < 0.6

    def compute_reference_output(row):
        sequence = torch.cat([fusion.cls_token[None], tokens[row]]) + fusion.modality_embeddings
        return reference(sequence[[True, *present[row].tolist()], :][None])[0, 0]

    expected = torch.stack([compute_reference_output(row) for row in range(9)])
    actual = fusion(tokens, present)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(out.square().sum(), tokens) for out in (actual, expected)]
    torch.testing.assert_close(*gradients)


def test_parameter_count_matches_paper_architecture():
    with torch.device("meta"):
        model = Maft(PAPER_PARAMS, class_count=16, ais_feature_count=12, complete=True)
    image = 11_176_512 + 513 * 320
    ais = 13 * 64 + 65 * 128 + 129 * 320 + 2 * (64 + 128)
    fusion = 6 * (12 * 320**2 + 13 * 320) + 6 * 320
    assert sum(p.numel() for p in model.parameters()) == 3 * image + ais + fusion + 321 * 16


@pytest.mark.parametrize("encoders", ["frozen", "finetune"])
@pytest.mark.parametrize("training", [False, True])
def test_absent_sensor_does_not_affect_outputs_gradients_or_buffers(encoders, training):
    model = build_small_model(encoders=encoders).train(training)
    present = torch.rand(8, 4) < 0.6
    present[:, 1] = False
    batch, perturbed_batch = (
        make_random_batch(present, encoders),
        make_random_batch(present, encoders),
    )
    perturbed_batch["ais"].fill_(torch.nan)
    for column, sensor in enumerate(SENSORS):
        perturbed_batch[sensor][present[:, column]] = batch[sensor][present[:, column]]

    def run_forward_backward(batch):
        model_copy = copy.deepcopy(model)
        torch.manual_seed(1)
        outputs = model_copy(batch)
        outputs.sum().backward()
        return [outputs, *(p.grad for p in model_copy.parameters()), *model_copy.buffers()]

    assert all(
        map(
            torch.equal,
            run_forward_backward(batch),
            run_forward_backward(perturbed_batch),
            strict=True,
        )
    )


def test_batch_norm_statistics_exclude_masked_rows():
    encoder, reference = SensorEncoder(nn.BatchNorm1d(3)), nn.BatchNorm1d(3)
    values, mask = torch.randn(8, 3), torch.tensor([0, 1, 1, 0, 0, 1, 0, 1]).bool()
    torch.testing.assert_close(encoder(values, mask, capacity=4)[mask], reference(values[mask]))
    encoder(values, torch.zeros(8, dtype=torch.bool), capacity=4)
    torch.testing.assert_close(encoder.layers[0].running_mean, reference.running_mean)
    torch.testing.assert_close(encoder.layers[0].running_var, reference.running_var)


@given(st.integers(0, 2**32), st.integers(1, 70), st.floats(0, 0.99), st.booleans())
def test_modality_dropout_retains_one_sensor_within_capacity(seed, rows, rate, complete):
    torch.manual_seed(seed)
    present = torch.rand(rows, 4) < (2 if complete else 0.5)
    mask = drop_modalities(present, rate, fallback_column=3)
    assert not (mask & ~present).any()
    assert torch.equal(mask.any(dim=1), present.any(dim=1))
    assert not complete or mask[:, :3].sum(dim=0).max() <= get_max_retained_rows(rows, rate)


@pytest.mark.parametrize("rows", [1, 5, 32])
def test_modality_dropout_is_independent_and_matches_rate(rows):
    torch.manual_seed(0)
    present = torch.ones(rows, 4, dtype=torch.bool)
    dropped = ~torch.stack([drop_modalities(present, 0.3, 3) for _ in range(3000)])
    assert (dropped.float().mean(dim=0) - 0.3).abs().max() < 0.04
    assert (dropped[..., 0] & dropped[..., 1]).float().mean() == pytest.approx(0.09, abs=0.02)


def test_dropped_images_are_not_encoded():
    model, batch_sizes = build_small_model(complete=True, sensors="sar+ais"), []
    model.encoders["sar"].layers.register_forward_pre_hook(
        lambda _, args: batch_sizes.append(len(*args))
    )
    batch = make_random_batch(torch.ones(32, 4, dtype=torch.bool), "finetune")
    model(batch)
    model.eval()(batch)
    assert batch_sizes == [23, 32]


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("sensors", ["ais", "sar", "aerial+ais"])
def test_small_batches_train_with_any_sensor_subset(rows, sensors):
    model = build_small_model(complete=True, sensors=sensors, modality_dropout=0.6)
    batch = make_random_batch(torch.ones(rows, 4, dtype=torch.bool), "finetune")
    outputs = model({name: batch[name] for name in [*sensors.split("+"), "present"]})
    outputs.square().sum().backward()
    assert outputs.shape == (rows, 16)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("encoders", ["frozen", "finetune"])
def test_training_step_has_no_host_sync(encoders):
    """Meta tensors have no data, so any host sync that would break a CUDA graph raises."""
    model = build_small_model(complete=True, encoders=encoders, sensors="sar+ais").to("meta")
    batch = make_random_batch(torch.ones(8, 4, dtype=torch.bool), encoders)
    model({name: values.to("meta") for name, values in batch.items()}).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.gpu
def test_cuda_graph_replay_resamples_modality_dropout():
    model = build_small_model(complete=True, dropout=0).cuda()
    batch = make_random_batch(torch.ones(16, 4, dtype=torch.bool), "finetune")
    batch = {name: values.cuda() for name, values in batch.items()}
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(batch)
        with torch.cuda.graph(graph):
            outputs = model(batch)
    graph.replay()
    first_outputs = outputs.clone()
    graph.replay()
    assert outputs.isfinite().all()
    assert not torch.equal(first_outputs, outputs)
