"""Data that the stock driver prepares once for Ray's object store. Does not import torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tidetune.maritime.mfgcn.task import MfgcnTask
from tidetune.storage.datasets.reader import open_dataset

SPLITS = ("train", "validation")


@dataclass(frozen=True)
class PreparedData:
    model: str
    info: dict[str, Any]
    splits: dict[Any, Any]
    """MAFT: {split: its Parquet rows}. MF-GCN: {interval: {split: its windows}}."""


def prepare_data(
    location: str, params: Mapping[str, Any], intervals: Sequence[int] = ()
) -> PreparedData:
    dataset = open_dataset(location)
    tables = {split: pa.concat_tables(dataset.iter_tables(split)) for split in SPLITS}
    if dataset.model == "maft":
        return PreparedData(dataset.model, dataset.info, tables)
    task = MfgcnTask(dataset.info)
    windows: dict[int, dict[str, Any]] = {key: {} for key in intervals or [params["interval"]]}
    for split, table in tables.items():
        groups = np.unique(table["group"].to_pylist(), return_inverse=True)[1]
        arrays = task.decode(table) | {"group": groups}
        for interval, splits in windows.items():
            splits[split] = task.view(arrays, {**params, "interval": interval}, split == "train")
    return PreparedData(dataset.model, dataset.info, windows)
