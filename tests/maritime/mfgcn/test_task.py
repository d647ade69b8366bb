import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.maritime.mfgcn.helpers import build_model, build_params, load_samples, to_batch
from tidetune.core.errors import InputError
from tidetune.maritime.mfgcn.generate import generate_dataset
from tidetune.maritime.mfgcn.task import MfgcnTask
from tidetune.training.local_runner import train_locally


def test_decode_and_view_do_not_import_torch(simulated_dataset):
    script = f"""
import sys
from tidetune.training.shard_cache import ShardCache, get_view
from tidetune.core.task_loader import apply_task_defaults, get_default_params
from tidetune.maritime.mfgcn.task import MfgcnTask
from tidetune.storage.datasets.reader import open_dataset
dataset = open_dataset({simulated_dataset.uri!r})
task = apply_task_defaults(MfgcnTask)(dataset.info)
view = get_view(task, get_default_params(type(task)))
ShardCache(task, dataset).get_stats(dataset.shards, view)
print(sorted({{"torch", "ray"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_defaults_match_paper():
    paper_params = {
        "interval": 10,
        "graphs": 8,
        "edge_threshold": 0.75,
        "pooling": "mean",
        "window": 5,
    }
    paper_params |= {"similarity": "cosine", "optimizer": "adam", "lr": 1e-4, "weight_decay": 1e-4}
    assert paper_params.items() <= build_params().items()


def test_scaling_is_fitted_and_saved_in_state_dict(simulated_dataset, task):
    samples, params = load_samples(simulated_dataset, "train", True), build_params()
    model = build_model(task, samples, params)
    ais = model.kinds[0].columns
    scaled = ((to_batch(samples)["nodes"][:, -1] - model.mean) * model.scale)[:, ais].numpy()
    np.testing.assert_allclose(np.nanmean(scaled, axis=0), 0, atol=1e-3)
    np.testing.assert_allclose(np.nanstd(scaled, axis=0), 1, atol=1e-3)

    loaded = task.build(params).eval()
    loaded.load_state_dict(model.state_dict())
    batch = {"nodes": to_batch(samples)["nodes"][:50]}
    assert torch.equal(loaded(batch), model(batch))


def test_thresholds_are_fitted_per_task_unless_fixed(simulated_dataset, task):
    rows = load_samples(simulated_dataset, "validation")
    outputs = np.where(rows["margins"] < 0, 1, -1) + np.array([-6.0, 0.0, 6.0], np.float32)
    fitted = json.loads(json.dumps(task.fit(outputs, rows, build_params())))
    scores = task.score(outputs, rows, fitted)
    assert task.metrics.keys() <= scores.keys()
    assert (scores["ap"], scores["f1"], scores["false_alarms_per_hour"]) == pytest.approx((1, 1, 0))

    fixed = task.fit(outputs, rows, build_params(alarm_threshold=0.5))
    scores = task.score(outputs, rows, fixed)
    assert (scores["f1_deviation"], scores["f1_bridge"]) == (0, 1)


def test_details_serialize_for_task_without_events(simulated_dataset, task):
    rows = load_samples(simulated_dataset, "validation")
    rows["margins"][:, 0] = 1
    outputs = -rows["margins"]
    details = task.details(outputs, rows, task.fit(outputs, rows, build_params()))
    details = json.loads(json.dumps(details, allow_nan=False))
    assert details["per_class"]["deviation"]["ap"] is None
    assert details["per_class"]["bridge"]["events_caught"] == 1
    assert list(details["precision_recall"]) == ["bridge", "collision"]


def test_task_rejects_unknown_sensor_and_foreign_dataset(task):
    with pytest.raises(InputError, match=r"'radar'.*ais\+video\+lidar\+water"):
        task.check({"sensors": ["all", "ais+radar"]})
    with pytest.raises(InputError, match="not MF-GCN's"):
        MfgcnTask({})


def test_training_learns_every_task(tmp_path):
    dataset = generate_dataset(tmp_path / "data", segments=300, abnormal_share=0.6)
    params = {"width": 24, "depth": 1, "graphs": 2, "window": 2, "neighbours": 1, "skip": True}
    params |= {"projection_layers": 2, "output_layers": 2, "batch_size": 64, "lr": 5e-3}
    params |= {"label_softness": 0.5, "margin_weight": 2.0, "calm_share": 0.3}
    scores = train_locally(MfgcnTask, dataset, params, epochs=6)["test"]
    # Each task's positive rate is about 0.05, which is the AP of a random classifier.
    assert min(scores[f"ap_{name}"] for name in dataset.info["tasks"]) > 0.3
