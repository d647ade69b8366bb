"""Data loaders: device-resident data, or blocks streamed within a memory limit."""

import math
import mmap
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from tidetune.storage.datasets.reader import Dataset
from tidetune.training.shard_cache import TRAIN_MEMORY_FRACTION, Arrays, ShardSource, View

Block = dict[str, Tensor]


def _allocate_mmap(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocate with mmap, which returns freed memory to the OS. `malloc` would retain it."""
    count = math.prod(shape)
    memory = mmap.mmap(-1, max(1, count * dtype.itemsize), flags=mmap.MAP_PRIVATE)
    return np.frombuffer(memory, dtype, count).reshape(shape)


class DataLoader:
    """Loads batches from one `view` of the dataset's `parts`."""

    def __init__(
        self,
        source: ShardSource,
        dataset: Dataset,
        parts: Sequence[str],
        view: View,
        device: torch.device,
        limit: float,
    ) -> None:
        self._source, self._view, self._device, self._limit = source, view, device, limit
        shards = dataset.get_shards(parts)
        stats = zip(shards, source.get_stats(shards, view), strict=True)
        self._stats = {shard: entry for shard, entry in stats if entry.sample_count}
        self.sample_count = sum(entry.sample_count for entry in self._stats.values())
        self.nbytes = sum(entry.nbytes for entry in self._stats.values())
        self.resident_bytes = min(self.nbytes, limit)
        self._resident: Block | None = None
        self.wait_seconds = 0.0

    def compute_summary(self) -> Arrays:
        summaries = [entry.summary for entry in self._stats.values()]
        return {name: np.sum([part[name] for part in summaries], axis=0) for name in summaries[0]}

    def iter_batches(
        self,
        size: int,
        shuffle: np.random.Generator | None = None,
        sample_rows: Callable[[Block], np.ndarray] | None = None,
    ) -> Iterator[Block]:
        """Yield every sample once, or else the rows that `sample_rows` selects from each block.

        Batches are copies, so a model cannot mutate shared data.
        """
        for block in self.iter_blocks(shuffle):
            count = len(block["group"])
            if sample_rows:
                indices = sample_rows(block)
            else:
                indices = shuffle.permutation(count) if shuffle else np.arange(count)
            count, order = len(indices), torch.from_numpy(indices)
            order = order.to(block["group"].device, non_blocking=True)
            starts = list(range(size, count, size))
            if size > 1 and count % size == 1:
                starts = starts[:-1]  # batch norm cannot train on one sample
            for rows in order.tensor_split(starts) if count else ():
                yield {
                    name: column.index_select(0, rows).to(self._device, non_blocking=True)
                    for name, column in block.items()
                }

    def iter_blocks(self, shuffle: np.random.Generator | None = None) -> Iterator[Block]:
        """Yield the data without copying it. A block is valid until the next is requested."""
        for block in self._iter_blocks(shuffle):
            yield block
            if block is not self._resident:
                block.clear()  # free it before the next prefetch starts

    def _iter_blocks(self, shuffle: np.random.Generator | None) -> Iterator[Block]:
        if self.nbytes <= self._limit:
            if self._resident is None:
                started = time.perf_counter()
                self._resident = self._move_to_device(self._load_block(list(self._stats)))
                self.wait_seconds += time.perf_counter() - started
            yield self._resident
            return
        groups = self._group_shards(shuffle)
        if max(entry.nbytes for entry in self._stats.values()) > self._limit / 2:
            yield from map(self._load_block, groups)  # two blocks would exceed the limit
            return
        with ThreadPoolExecutor(1) as prefetch:
            future = prefetch.submit(self._load_block, groups[0])
            for next_group in [*groups[1:], None]:
                started = time.perf_counter()
                block = future.result()
                self.wait_seconds += time.perf_counter() - started
                if next_group:
                    future = prefetch.submit(self._load_block, next_group)
                yield block

    def _group_shards(self, shuffle: np.random.Generator | None) -> list[list]:
        """Group shards into blocks so that two fit the limit: the current and the prefetched."""
        shards = list(self._stats)
        if shuffle:
            shards = [shards[index] for index in shuffle.permutation(len(shards))]
        groups: list[list] = []
        free_bytes = 0.0
        for shard in shards:
            if self._stats[shard].nbytes > free_bytes:
                groups.append([])
                free_bytes = self._limit / 2
            groups[-1].append(shard)
            free_bytes -= self._stats[shard].nbytes
        return groups

    def _load_block(self, shards: list) -> Block:
        total = sum(self._stats[shard].sample_count for shard in shards)
        block: Arrays = {}
        start = 0
        for arrays in self._source.iter_arrays(shards, self._view):
            end = start + len(arrays["group"])
            for name, array in arrays.items():
                if name not in block:
                    block[name] = _allocate_mmap((total, *array.shape[1:]), array.dtype)
                block[name][start:end] = array
            start = end
        return {name: torch.from_numpy(array) for name, array in block.items()}

    def _move_to_device(self, block: Block) -> Block:
        """Move `block` to the GPU if under a third of its free memory. Batches are unaffected."""
        if self._device.type == "cuda" and self.nbytes < torch.cuda.mem_get_info()[0] / 3:
            return {name: column.to(self._device) for name, column in block.items()}
        return block


class DataLoaderCache:
    """A worker's LRU cache of data loaders, reused across trials and bounded by `limit` bytes."""

    def __init__(
        self,
        source: ShardSource,
        dataset: Dataset,
        device: torch.device,
        limit: float = float("inf"),
    ) -> None:
        self._source, self._dataset, self._limit = source, dataset, limit
        self.device = device
        self._cache: LRUCache[tuple, DataLoader] = LRUCache(
            limit, getsizeof=lambda loader: loader.resident_bytes
        )

    def get_loader(self, parts: Sequence[str], view: View) -> DataLoader:
        key = (tuple(parts), view)
        if key not in self._cache:
            fraction = TRAIN_MEMORY_FRACTION if "train" in parts else 1 - TRAIN_MEMORY_FRACTION
            self._cache[key] = DataLoader(
                self._source, self._dataset, parts, view, self.device, self._limit * fraction
            )
        return self._cache[key]
