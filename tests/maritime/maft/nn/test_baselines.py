"""The paper's fusion baselines, the ablation plan and the counts that its charts use."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from tests.maritime.maft.nn.test_model import PAPER_PARAMS, build_small_model, make_random_batch
from tidetune.maritime.maft import metrics
from tidetune.maritime.maft.ablations import build_plan
from tidetune.maritime.maft.data.classes import ANOMALIES, CLASSES
from tidetune.maritime.maft.nn.backbone import Backbone
from tidetune.maritime.maft.nn.baselines import StackedBackbone
from tidetune.maritime.maft.sensors import SENSORS
from tidetune.maritime.maft.task import MaftTask

FUSIONS = [("early", "finetune"), ("mid", "frozen"), ("decision", "frozen")]


@pytest.mark.parametrize(("fusion", "encoders"), FUSIONS)
def test_sensor_affects_output_only_where_present(fusion, encoders):
    model = build_small_model(fusion=fusion, encoders=encoders).eval()
    present = torch.cat([torch.eye(4), 1 - torch.eye(4), torch.zeros(1, 4)]).bool()
    batch, other_batch = make_random_batch(present, encoders), make_random_batch(present, encoders)
    outputs = model(batch)
    assert outputs.isfinite().all()
    for column, sensor in enumerate(SENSORS):
        changed = (model(batch | {sensor: other_batch[sensor]}) != outputs).any(dim=1)
        assert torch.equal(changed, present[:, column]), sensor


@pytest.mark.parametrize(("fusion", "encoders"), FUSIONS)
def test_all_parameters_get_gradients_without_host_sync(fusion, encoders):
    model = build_small_model(complete=True, fusion=fusion, encoders=encoders).to("meta")
    batch = make_random_batch(torch.ones(8, 4, dtype=torch.bool), encoders)
    model({name: values.to("meta") for name, values in batch.items()}).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_ensemble_averages_per_sensor_logits():
    model = build_small_model(fusion="decision", encoders="frozen").eval()
    batch = make_random_batch(torch.ones(3, 4, dtype=torch.bool), "frozen")
    sensor_logits = [model(batch | {"present": mask.expand(3, 4)}) for mask in torch.eye(4).bool()]
    torch.testing.assert_close(model(batch), torch.stack(sensor_logits).mean(dim=0))


def test_stacked_backbone_averages_pretrained_responses(tmp_path):
    reference, stacked = Backbone(), StackedBackbone(["aerial", "sar"])
    save_file(reference.resnet.state_dict(), tmp_path / "weights")
    stacked.load_weights(tmp_path / "weights")
    aerial, sar = torch.randn(2, 3, 8, 8), torch.randn(2, 1, 8, 8)
    expected = (
        reference.resnet.conv1(aerial) + reference.resnet.conv1(sar.expand(-1, 3, -1, -1))
    ) / 2
    torch.testing.assert_close(stacked.resnet.conv1(torch.cat([aerial, sar], 1)), expected)
    assert torch.equal(
        stacked.resnet.layer4[1].conv2.weight, reference.resnet.layer4[1].conv2.weight
    )


def test_early_fusion_supports_screening():
    task = MaftTask({"classes": CLASSES, "ais_features": range(12)})
    settings = PAPER_PARAMS | {"fusion": "early", "width": 8}
    encoders, head = task.build_encoders(settings), task.build_head(settings)
    batch = make_random_batch(torch.ones(4, 4, dtype=torch.bool), "finetune")
    head(encoders(batch)).square().sum().backward()
    assert all(parameter.grad.any() for parameter in encoders.parameters())


def test_ablation_plan_covers_all_subsets_without_duplicates():
    ablation_plan = build_plan(PAPER_PARAMS, {})
    assert [len(table.lines) for table in ablation_plan.tables] == [5, 15, 15, 15]
    assert len(ablation_plan.variants) == 1 + 4 + 14
    assert ablation_plan.variants["early"].overrides == {"fusion": "early"}
    frozen_plan = build_plan(
        PAPER_PARAMS | {"encoders": "frozen", "lr": 3e-3, "modality_dropout": 0.01}, {}
    )
    assert frozen_plan.get_params("early")["lr"] == PAPER_PARAMS["lr"]
    assert len(frozen_plan.variants["papers-dropout"].conditions) == 15


@given(st.integers(0, 2**32), st.integers(1, 60), st.floats(0, 50))
def test_reliability_and_confusion_counts_match_metrics(seed, row_count, logit_scale):
    rng = np.random.default_rng(seed)
    logits, labels = (
        logit_scale * rng.normal(size=(row_count, 16)),
        rng.integers(16, size=row_count),
    )
    bins = metrics.compute_reliability(logits, labels)
    gaps = np.abs(np.subtract(bins["correct"], bins["confidence"]))
    assert (len(gaps), sum(bins["rows"])) == (15, row_count)
    assert gaps.sum() / row_count == pytest.approx(metrics.compute_scores(logits, labels)["ece"])
    expected = np.zeros((4, 4), int)
    np.add.at(expected, (labels // 4, logits.argmax(axis=1) // 4), 1)
    anomalies, _ = metrics.compute_confusion_matrices(logits, labels, CLASSES)
    assert anomalies == {"classes": list(ANOMALIES), "counts": expected.tolist()}
