"""Custom tasks that cover edge cases of export and prediction."""

from typing import ClassVar

import numpy as np
from torch import nn
from torch.nn import functional

from tests.toys import Blobs


class ScalarLinear(nn.Linear):
    def forward(self, batch):
        return super().forward(batch["x"])[:, 0]


class UndeclaredOutputTask(Blobs):
    metrics: ClassVar = {"error": "min"}

    def build(self, params):
        return ScalarLinear(self.info["features"], 1)

    def loss(self, outputs, batch, params):
        return functional.mse_loss(outputs, batch["label"].float())

    def score(self, outputs, rows, fitted):
        return {"error": np.abs(outputs - rows["label"]).mean()}


class RegressionTask(UndeclaredOutputTask):
    output_kind = "values"


class BinaryTask(UndeclaredOutputTask):
    output_kind = "flags"


class LabelLeakingTask(Blobs):
    """The inputs depend on the label, so a placeholder label would change the outputs."""

    def view(self, arrays, params, training):
        return arrays | {"x": arrays["x"] + arrays["label"][:, None].astype(np.float32)}


class LastRowPerGroupTask(Blobs):
    def view(self, arrays, params, training):
        is_last = np.diff(arrays["group"], append=-1) != 0
        return {name: array[is_last] for name, array in arrays.items()}


class BranchingLinear(nn.Linear):
    def forward(self, batch):
        return super().forward(batch["x"] if batch["x"].sum() > 0 else -batch["x"])


class UntraceableTask(Blobs):
    def build(self, params):
        return BranchingLinear(self.info["features"], 2)


class RowLoggingTask(Blobs):
    trained_ids: ClassVar[list[int]] = []

    def loss(self, outputs, batch, params):
        if outputs.requires_grad:
            self.trained_ids.extend(batch["id"].tolist())
        return super().loss(outputs, batch, params)
