"""A search's `data` for a training function, as Arrow, NumPy or a torch Dataset."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache

from tidetune.core.errors import InputError
from tidetune.core.utils.liveness import record_progress
from tidetune.storage.datasets.reader import Dataset, Shard

if TYPE_CHECKING:
    from torch.utils.data import TensorDataset


class SplitReader:
    """Reads shards, and keeps up to `memory_limit` bytes of them for this process's next trials."""

    def __init__(self, dataset: Dataset, rank_parts: Sequence[str], memory_limit: float) -> None:
        self.dataset, self._rank_parts = dataset, rank_parts
        self._cache = LRUCache[tuple, pa.Table](memory_limit, lambda table: table.nbytes)

    def get_shards(self, split: str) -> list[Shard]:
        if not self.dataset.shards:
            raise InputError(
                f"The search has no `data`, so it has no {split} rows. Add `data`, or load the "
                "rows in the function."
            )
        return self.dataset.get_shards(self._rank_parts if split == "validation" else [split])

    def read_shard(self, shard: Shard, columns: tuple[str, ...]) -> pa.Table:
        if missing := [name for name in columns if name not in self.dataset.columns]:
            raise InputError(
                f"The data has no column {missing[0]!r}. It has: {', '.join(self.dataset.columns)}."
            )
        if (table := self._cache.get((shard.key, columns))) is None:
            table = self.dataset.read_shard(shard, list(dict.fromkeys(columns)) or None)
            if table.nbytes <= self._cache.maxsize:
                self._cache[shard.key, columns] = table
        record_progress()
        return table


class Split:
    """The rows of one split, always in the same order. Omit `columns` to select all."""

    name: str
    """train or validation in a trial, and confirm or test in an evaluator."""

    def __init__(self, name: str, reader: SplitReader) -> None:
        self.name, self._reader = name, reader

    @property
    def row_count(self) -> int:
        return sum(shard.rows for shard in self._reader.get_shards(self.name))

    def iter_tables(self, *columns: str) -> Iterator[pa.Table]:
        """Yield one shard at a time, for data that does not fit in memory."""
        shards = self._reader.get_shards(self.name)
        return (self._reader.read_shard(shard, columns) for shard in shards)

    def to_arrow(self, *columns: str) -> pa.Table:
        return pa.concat_tables(self.iter_tables(*columns), promote_options="permissive")

    def to_numpy(self, *columns: str) -> dict[str, np.ndarray]:
        """Return a writable array for each column. Lists of one length become an extra axis."""
        table = self.to_arrow(*columns)
        return {name: _to_array(table[name].combine_chunks()) for name in table.column_names}

    def to_torch(self, *columns: str) -> TensorDataset:
        """Return a Dataset whose items have a tensor for each column, with floats as float32."""
        import torch
        from torch.utils.data import TensorDataset

        columns = columns or tuple(name for name in self._reader.dataset.columns if name != "group")
        arrays, tensors = self.to_numpy(*columns), []
        for name in columns:
            if arrays[name].dtype.kind not in "biuf":
                raise InputError(
                    f"The column {name} does not hold numbers of one shape, so it cannot be a "
                    "tensor. Select other columns, or convert the result of `to_numpy`."
                )
            tensor = torch.from_numpy(arrays[name])
            tensors.append(tensor.float() if tensor.is_floating_point() else tensor)
        return TensorDataset(*tensors)


def _to_array(column: pa.Array) -> np.ndarray:
    if isinstance(column, pa.FixedShapeTensorArray):
        return column.to_numpy_ndarray().copy()
    is_list = isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)
    if is_list and not column.null_count:
        lengths = pc.unique(pc.list_value_length(column)).to_pylist()
        if len(lengths) == 1:
            values = _to_array(column.flatten())
            return values.reshape(len(column), lengths[0], *values.shape[1:])
    return column.to_numpy(zero_copy_only=False).copy()
