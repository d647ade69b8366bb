"""How 0.2.0 split plain Parquet. Its exports were trained on these splits."""

import hashlib
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa

from tidetune.storage.datasets.plain_data import PlainData
from tidetune.storage.datasets.split_names import SPLIT_ALIASES, parse_split_name

LEGACY_MODEL = "parquet"
"""The `model` of a copy that 0.2.0 made."""
_BUCKETS = ("train",) * 14 + ("validation",) * 3 + ("test",) * 3
_NAMES = SPLIT_ALIASES.keys() - {"validate", "eval", "holdout"}


def compute_legacy_split_mask(data: PlainData, split: str) -> np.ndarray:
    splits: list[str] = []
    for file in data.files:
        names = PurePosixPath(file.key).with_suffix("").parts if file.key else ()
        partitions = dict(name.split("=", 1) for name in names if "=" in name)
        prefixes = (name.lower().split("-")[0] for name in names)
        path_split = partitions.get("split") or next((p for p in prefixes if p in _NAMES), None)
        for rows in file.iter_batches(file.column_names):
            # Partition keys were text, and were matched by their exact names.
            stored = rows.drop_columns(list(partitions))
            given = _read_column(stored, ("split",)) or (path_split and [path_split] * len(rows))
            groups = _read_column(stored, ("group", "group_id")) or (
                [partitions["group"]] * len(rows)
                if "group" in partitions
                else range(len(splits), len(splits) + len(rows))
            )
            if given:
                splits += [parse_split_name(name, file.uri) for name in given]
            else:
                digests = (hashlib.sha256(str(group).encode()).digest() for group in groups)
                splits += [_BUCKETS[int.from_bytes(digest) % len(_BUCKETS)] for digest in digests]
    return np.array([name == split for name in splits], bool)


def _read_column(rows: pa.Table, aliases: tuple[str, ...]) -> list[object]:
    names = [name for name in rows.column_names if name.strip().lower() in aliases]
    return rows[aliases[0] if aliases[0] in names else names[0]].to_pylist() if names else []
