"""Small tasks and datasets, which train in milliseconds."""

import os
import time
from typing import ClassVar

import numpy as np
import pyarrow as pa

from tidetune.storage.datasets.writer import write_dataset


def generate_blob_tables(groups=200, features=8, seed=0):
    """Two rows per group. The label is the sign of a product, which requires a hidden layer."""
    rng = np.random.default_rng(seed)
    for group in range(groups):
        values = rng.normal(size=(2, features)).astype(np.float32)
        rows = {
            "group": [f"g{group}"] * 2,
            "id": [2 * group, 2 * group + 1],
            "label": (values[:, 0] * values[:, 1] > 0).astype(np.int64),
            "x": pa.FixedSizeListArray.from_arrays(values.ravel(), features),
        }
        yield ("train", "train", "train", "validation", "test")[group % 5], pa.table(rows)


def write_blobs(location, groups=200, features=8, seed=0, shard_bytes=4000, **options):
    tables = generate_blob_tables(groups, features, seed)
    info = {"features": features}
    return write_dataset(location, "blobs", tables, info, shard_bytes=shard_bytes, **options)


class Blobs:
    settings: ClassVar = {
        "width": {"default": 4, "min": 1},
        "dropout": {"default": 0.1, "min": 0, "below": 1},
        "fault": {"default": "none", "choices": ["none", "nan", "raise", "memory", "exit"]},
        "pause": {"default": 0.0, "min": 0, "shared": True},
    }
    metrics: ClassVar = {"accuracy": "max"}
    columns = ("x", "label")
    mixed_precision = False
    static_step = True
    epochs = 6

    def decode(self, rows):
        values = rows["x"].combine_chunks().flatten().to_numpy().reshape(len(rows), -1)
        return {"x": values, "label": rows["label"].to_numpy(), "id": rows["id"].to_numpy()}

    def build(self, settings):
        from torch import nn

        class Net(nn.Sequential):
            def forward(self, batch):
                return super().forward(batch["x"])

        if settings["fault"] == "raise":
            raise ValueError("this setting cannot be built")
        if settings["fault"] == "memory":
            raise MemoryError
        if settings["fault"] == "exit":
            os._exit(1)
        width = settings["width"]
        return Net(
            nn.Linear(self.info["features"], width),
            nn.BatchNorm1d(width),
            nn.ReLU(),
            nn.Dropout(settings["dropout"]),
            nn.Linear(width, 2),
        )

    def loss(self, outputs, batch, settings):
        from torch.nn.functional import cross_entropy

        scale = float("nan") if settings["fault"] == "nan" else 1.0
        return scale * cross_entropy(outputs, batch["label"])

    def fit(self, outputs, rows, settings):
        time.sleep(settings["pause"])
        return {}

    def score(self, outputs, rows, fitted):
        return {"accuracy": (outputs.argmax(1) == rows["label"]).mean()}


class CountedBlobs(Blobs):
    """Writes one character to the file $DECODE_LOG for each shard that it decodes."""

    def decode(self, rows):
        with open(os.environ["DECODE_LOG"], "a") as log:
            log.write(".")
        return super().decode(rows)


class Wide(Blobs):
    """Decodes each row into 256 KB, and logs private memory and row IDs at each training step."""

    settings: ClassVar = Blobs.settings | {"log": {"default": "", "shared": True}}

    def decode(self, rows):
        return super().decode(rows) | {"padding": np.ones((len(rows), 2**18), np.uint8)}

    def loss(self, outputs, batch, settings):
        import psutil

        if outputs.requires_grad:
            memory = psutil.Process().memory_info()
            with open(settings["log"], "a") as log:
                print(memory.rss - memory.shared, *batch["id"].tolist(), file=log)
        return super().loss(outputs, batch, settings)
