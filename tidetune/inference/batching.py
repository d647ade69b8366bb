"""Validate inference data against an exported model and read it in chunks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from tidetune.core.errors import InputError
from tidetune.core.splits import SPLIT_PARTS
from tidetune.inference.adapter import InferenceAdapter
from tidetune.storage.datasets.discovery import list_data_files
from tidetune.storage.datasets.plain_data import PlainData, fetch_files, open_files, open_table
from tidetune.storage.datasets.plain_parquet import compute_split_mask, is_plain_model
from tidetune.storage.datasets.reader import MANIFEST, Dataset, Provenance, Shard, open_dataset
from tidetune.storage.datasets.split_assignment import add_group_column, find_group_column
from tidetune.storage.exports import ExportMetadata


class ArrowStream(Protocol):
    """A pandas or Polars DataFrame, or an Arrow table."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


type InputData = str | Path | ArrowStream


@dataclass(frozen=True)
class Chunk:
    rows: pa.Table
    indices: pa.Table
    """Each row's index, and the split or file that the index is relative to."""
    origin: str
    progress: float


def iter_chunks(
    export: ExportMetadata,
    adapter: InferenceAdapter,
    data: InputData,
    split: str | None,
    force: bool,
) -> Iterator[Chunk]:
    """Read `data`: a table, a dataset or plain Parquet. Validate its `info`, if any."""
    if split is not None and split not in SPLIT_PARTS:
        raise InputError(f"There is no split named {split!r}. Use {', '.join(SPLIT_PARTS)}.")

    def iter_plain_chunks(plain: PlainData) -> Iterator[Chunk]:
        for file in plain.files:
            if file.provenance:
                _check_provenance(export, adapter, file.provenance, file.uri, force)
        mask = compute_split_mask(plain, split, export.data["model"], force) if split else None
        return _iter_plain_chunks(plain, mask)

    if not isinstance(data, str | Path):
        return iter_plain_chunks(open_table(data))
    store, keys = list_data_files(str(data))

    def iter_file_chunks() -> Iterator[Chunk]:
        with fetch_files(store, keys) as paths:
            yield from iter_plain_chunks(open_files(store, keys, paths))

    if keys != [MANIFEST]:
        return iter_file_chunks()
    dataset = open_dataset(data)
    check_dataset(export, adapter, dataset, force)
    return iter_dataset_chunks(dataset, [split] if split else list(SPLIT_PARTS))


def check_dataset(
    export: ExportMetadata, adapter: InferenceAdapter, dataset: Dataset, force: bool = False
) -> None:
    """Raise InputError if `dataset` is for another model or, unless `force`, `info` differs."""
    _check_provenance(export, adapter, Provenance(dataset.model, dataset.info), dataset.uri, force)


def _check_provenance(
    export: ExportMetadata, adapter: InferenceAdapter, provenance: Provenance, uri: str, force: bool
) -> None:
    expected_model = export.data["model"]
    if expected_model != provenance.model and not is_plain_model(expected_model):
        raise InputError(
            f"{uri} is a dataset for {provenance.model}, and the model was trained on one "
            f"for {expected_model}. Give one for {expected_model}."
        )
    if not force and (mismatches := adapter.find_mismatches(provenance.info)):
        raise InputError(
            f"The model is incompatible with {uri}: {mismatches[0]}. "
            "If you know that the difference is harmless, pass --force."
        )


def _build_indices(start: int, count: int, **constants: str) -> pa.Table:
    columns = {name: pa.repeat(value, count) for name, value in constants.items()}
    return pa.table(columns | {"row": np.arange(start, start + count)})


def iter_dataset_chunks(
    dataset: Dataset, splits: list[str], shard_filter: Callable[[Shard, range], bool] | None = None
) -> Iterator[Chunk]:
    """`shard_filter` takes a shard and its row indices. Shards that it rejects are not read."""
    offset, total = 0, sum(map(dataset.count_rows, splits))
    for split in splits:
        start = offset
        for shard in dataset.get_shards(SPLIT_PARTS[split]):
            first_row = offset - start
            offset += shard.rows
            if shard_filter is None or shard_filter(shard, range(first_row, offset - start)):
                indices = _build_indices(first_row, shard.rows, split=split)
                origin = f"{dataset.uri}/{shard.key}"
                yield Chunk(dataset.read_shard(shard), indices, origin, offset / total)


def _iter_plain_chunks(data: PlainData, mask: np.ndarray | None) -> Iterator[Chunk]:
    """`mask` selects rows by their index across all files."""
    offset, total = 0, sum(file.row_count for file in data.files)
    group_column = find_group_column(data)
    for file in data.files:
        file_offset, constants = offset, {"file": file.key} if data.files[1:] else {}
        for rows in file.iter_batches(file.column_names):
            row_numbers = np.arange(offset, offset + len(rows))
            indices = _build_indices(offset - file_offset, len(rows), **constants)
            offset += len(rows)
            if file.key or group_column:
                rows = add_group_column(rows, group_column, row_numbers)
            if mask is not None:
                rows, indices = rows.filter(mask[row_numbers]), indices.filter(mask[row_numbers])
            yield Chunk(rows, indices, file.uri, offset / (total or 1))
