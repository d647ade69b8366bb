"""The stock models equal tidetune's: the same weights give the same outputs and gradients."""

import re

import numpy as np
import pytest
import torch

from benchmarks.harness.packing import Packing
from benchmarks.stock.data import prepare_data
from benchmarks.stock.training import ActorContext, StockTrial
from tidetune.core.task_loader import apply_task_defaults, get_default_params
from tidetune.maritime.maft import generate as maft
from tidetune.maritime.maft.task import MaftTask
from tidetune.maritime.mfgcn import generate as mfgcn
from tidetune.maritime.mfgcn.task import MfgcnTask
from tidetune.training.local_runner import LocalRunner

MAFT_KEY_PATTERNS = {
    r"encoders\.ais\.layers\.0\.": "ais_",
    r"encoders\.ais\.layers\.(\d)": lambda match: f"ais.{int(match[1]) - 1}",
    r"encoders\.(\w+)\.layers\.0\.resnet": r"resnets.\1",
    r"encoders\.(\w+)\.layers\.1": r"resnets.\1.fc",
    r"fusion\.final_norm": "transformer.norm",
    r"fusion\.layers": "transformer.layers",
    r"fusion\.": "",
    r"query_key_value\.": "self_attn.in_proj_",
    "attention_out": "self_attn.out_proj",
    "expand": "linear1",
    "contract": "linear2",
    "attention_norm": "norm1",
    "feed_forward_norm": "norm2",
}


@pytest.fixture(scope="module")
def maft_dataset(tmp_path_factory):
    return maft.generate_dataset(tmp_path_factory.mktemp("maft"), groups=12, image_size=32)


@pytest.fixture(scope="module")
def mfgcn_dataset(tmp_path_factory):
    return mfgcn.generate_dataset(tmp_path_factory.mktemp("mfgcn"), segments=12)


def to_stock_maft_keys(tensors):
    mapped = {}
    for name, value in tensors.items():
        for old, new in MAFT_KEY_PATTERNS.items():
            name = re.sub(old, new, name)
        mapped[name] = value
    return mapped


def to_stock_mfgcn_keys(tensors):
    mapped = {}
    for name, value in tensors.items():
        if match := re.fullmatch(r"(branches\.attentive)\.(weights|biases)\.(\d)", name):
            for head, tensor in enumerate(value):
                key, tensor = (
                    ("lin.weight", tensor.T) if match[2] == "weights" else ("bias", tensor[0])
                )
                mapped[f"{match[1]}.heads.{head}.{match[3]}.{key}"] = tensor
        else:
            mapped[name] = value
    return mapped


class ModelPair:
    """A tidetune trainer and a stock trial with equal parameters and separate data pipelines."""

    def __init__(self, task, dataset, map_keys, **overrides):
        self.params = get_default_params(apply_task_defaults(task)) | overrides
        self.trainer = LocalRunner(task, dataset).create_trainer(self.params, epochs=2)
        self.context = ActorContext(prepare_data(dataset.uri, self.params), Packing(1))
        self.stock_trial = StockTrial(self.context, self.params, epochs=2, seed=1)
        self.map_keys = map_keys
        parameters = map_keys(dict(self.trainer.evaluator.model.named_parameters()))
        assert parameters.keys() == dict(self.stock_trial.model.named_parameters()).keys()
        self.stock_trial.model.load_state_dict(parameters, strict=False)

    def assert_same_outputs_and_gradients(self, training):
        """Compare in float64, on the first batch of the train split."""
        batch_size = self.params["batch_size"]
        stock_batch = next(iter(self.context.get_loader("train", self.params, shuffle=False)))
        batches = (
            next(self.trainer.train_loader.iter_batches(batch_size)),
            self.context.recipe.get_tensors(stock_batch),
        )
        outputs, gradients = [], []
        for model, batch in zip(
            (self.trainer.evaluator.model, self.stock_trial.model), batches, strict=True
        ):
            model.cpu().double().train(training)
            batch = {
                k: v.cpu().double() if v.is_floating_point() else v.cpu() for k, v in batch.items()
            }
            torch.manual_seed(0)
            outputs.append(model(batch))
            self.context.recipe.task.loss(outputs[-1], batch, self.params).backward()
            gradients.append({name: parameter.grad for name, parameter in model.named_parameters()})
        # Each model computes its own feature scaling in float32, hence the tolerances.
        torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(self.map_keys(gradients[0]), gradients[1], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"pooling": "max", "similarity": "euclidean", "edge_threshold": 0.6, "interval": 30},
        {"pooling": "min", "similarity": "manhattan", "edge_threshold": 0.0, "graphs": 2},
    ],
    ids=["paper", "euclidean", "manhattan"],
)
def test_sparse_mfgcn_matches_outputs_and_gradients(mfgcn_dataset, overrides):
    pair = ModelPair(MfgcnTask, mfgcn_dataset, to_stock_mfgcn_keys, dropout=0.0, **overrides)
    pair.assert_same_outputs_and_gradients(training=True)


def test_stock_training_loop_matches_mfgcn_scores(mfgcn_dataset):
    # With one batch per epoch, the sample order does not matter.
    full_batch = {"interval": 30, "batch_size": 1000, "dropout": 0.0, "edge_threshold": 0.0}
    pair = ModelPair(
        MfgcnTask,
        mfgcn_dataset,
        to_stock_mfgcn_keys,
        **full_batch,
        lr=1e-3,
        schedule="cosine",
        clip=1,
    )
    losses = []
    for _ in range(2):
        ours, stock = pair.trainer.run_epoch(), pair.stock_trial.run_epoch()
        assert stock["loss"] == pytest.approx(ours["loss"], rel=1e-3)
        assert stock["ap"] == pytest.approx(ours["ap"], abs=0.02)
        losses.append(ours["loss"])
    assert not np.isclose(*losses, rtol=1e-3)


@pytest.mark.parametrize(("norm", "training"), [("post", True), ("pre", False)])
def test_stock_maft_matches_outputs_and_gradients(maft_dataset, norm, training):
    small_model = {"layers": 2, "width": 16, "heads": 2, "batch_size": 8, "pretrained": False}
    no_dropout = {"dropout": 0.0, "modality_dropout": 0.0}
    pair = ModelPair(
        MaftTask, maft_dataset, to_stock_maft_keys, norm=norm, **small_model, **no_dropout
    )
    pair.assert_same_outputs_and_gradients(training)
