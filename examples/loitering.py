"""A custom task: a small network that classifies loitering ships from a plain Parquet file.

python loitering.py             # writes ships.parquet
tidetune search loitering.yaml
"""

from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor, nn

FEATURES = ["speed", "turn_rate", "shore_distance"]


class Net(nn.Sequential):
    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return super().forward(batch["features"])


class LoiteringTask:
    settings: ClassVar = {"hidden": 4, "dropout": {"default": 0.0, "min": 0, "below": 1}}
    metrics: ClassVar = {"accuracy": "max"}

    def decode(self, rows: pa.Table) -> dict[str, np.ndarray]:
        features = np.stack([rows[name].to_numpy() for name in FEATURES], axis=1)
        return {"features": features.astype(np.float32), "label": rows["label"].to_numpy()}

    def build(self, settings: dict[str, Any]) -> nn.Module:
        hidden, dropout = settings["hidden"], nn.Dropout(settings["dropout"])
        return Net(nn.Linear(len(FEATURES), hidden), nn.ReLU(), dropout, nn.Linear(hidden, 2))

    def loss(self, outputs: Tensor, batch: dict[str, Tensor], settings: dict[str, Any]) -> Tensor:
        return nn.functional.cross_entropy(outputs, batch["label"])

    def score(self, outputs: np.ndarray, rows: dict, fitted: dict) -> dict[str, float]:
        return {"accuracy": (outputs.argmax(axis=1) == rows["label"]).mean()}


if __name__ == "__main__":
    speed, turn_rate, shore_distance = columns = np.random.default_rng(0).normal(size=(3, 3000))
    loitering = (speed < 0.5) & (abs(turn_rate) > 0.5) & (shore_distance > -1)
    table = dict(zip(FEATURES, columns, strict=True))
    ship = np.arange(3000) // 5  # the group key: a ship's rows are in one split
    pq.write_table(
        pa.table(table | {"label": loitering.astype(int), "group": ship}), "ships.parquet"
    )
