"""Decodes shards, and caches their arrays and views in memory, then on local disk."""

import hashlib
import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from cachetools import LRUCache

from tidetune.core.errors import InputError
from tidetune.core.task_loader import TaskWithDefaults
from tidetune.search_spaces.values import get_value_key, is_same_value
from tidetune.storage.datasets.reader import Dataset, Shard
from tidetune.training.spill import Arrays as Arrays
from tidetune.training.spill import CacheKey, SpillDirectory, remove_stale_directories
from tidetune.training.spill import View as View
from tidetune.training.spill import count_bytes as count_bytes

log = logging.getLogger(__name__)

TRAIN_MEMORY_FRACTION = 0.75
"""Fraction of a worker's memory limit for training data. The rest is for evaluation."""


@dataclass(frozen=True)
class ShardStats:
    """The sample count, byte size and `Task.summarise` result of one shard's view."""

    sample_count: int
    nbytes: int
    summary: Arrays
    cache_key: CacheKey
    """Has no view if `Task.view` returned the decoded arrays, so that they are stored once."""
    spill_error: str | None = None
    """A warning for the user, if the cache had failed to spill any shard when it returned this."""


class ShardSource(Protocol):
    def get_stats(self, shards: Sequence[Shard], view: View) -> list[ShardStats]: ...

    def iter_arrays(self, shards: Sequence[Shard], view: View) -> Iterator[Arrays]:
        """Yield read-only arrays, one shard at a time."""


class _ExactView(tuple[tuple[str, Any], ...]):
    """Hashable although a value is a list or a mapping, and distinguishes 1, 1.0 and true."""

    def __hash__(self) -> int:
        return hash(get_value_key(self))

    def __eq__(self, other: object) -> bool:
        return is_same_value(self, other)


def get_view(task: TaskWithDefaults, params: dict[str, Any]) -> View:
    return _ExactView((name, params[name]) for name in task.view_settings)


def _identity(arrays: Any) -> Any:
    return arrays


class ShardCache:
    """An in-process `ShardSource`. `put` and `get` optionally move arrays to an object store.

    Arrays beyond `limit` bytes go to `spill`, which the caller removes. By default they go to a
    directory that is removed with the cache.
    """

    def __init__(
        self,
        task: TaskWithDefaults,
        dataset: Dataset,
        limit: float = float("inf"),
        put: Callable[[Arrays], Any] = _identity,
        get: Callable[[Any], Arrays] = _identity,
        spill: SpillDirectory | None = None,
    ) -> None:
        self._task, self._dataset = task, dataset
        self._put, self._get = put, get
        self._cache: LRUCache[CacheKey, tuple[Any, int]] = LRUCache(
            limit, getsizeof=lambda entry: entry[1]
        )
        self._stats: dict[tuple[str, View], ShardStats] = {}
        remove_stale_directories()
        self._spill = spill or SpillDirectory()
        if not spill:
            weakref.finalize(self, self._spill.remove)

    def get_stats(self, shards: Sequence[Shard], view: View) -> list[ShardStats]:
        for shard in shards:
            if (shard.key, view) not in self._stats:
                self._load_view(shard, view)
        error = self._spill.error
        return [replace(self._stats[shard.key, view], spill_error=error) for shard in shards]

    def iter_arrays(self, shards: Sequence[Shard], view: View) -> Iterator[Arrays]:
        return (self._load_view(shard, view) for shard in shards)

    def get_handle(self, shard: Shard, view: View) -> tuple[Any, bool]:
        """Return a handle from `put` for this `view` of `shard`, and whether it stays in memory."""
        samples = self._load_view(shard, view)
        if entry := self._cache.get(self._stats[shard.key, view].cache_key):
            return entry[0], True
        return self._put(samples), False

    def _load_view(self, shard: Shard, view: View) -> Arrays:
        stats = self._stats.get((shard.key, view))
        if stats and (cached := self._find_arrays(stats.cache_key)):
            return cached
        decoded = self._find_arrays((shard.key, None)) or self._decode_shard(shard)
        training = shard.part == "train"
        samples = self._task.view(dict(decoded), dict(view), training)
        lengths = {name: len(array) for name, array in samples.items()}
        if "group" not in lengths or len(set(lengths.values())) > 1:
            raise InputError(
                f"The task's arrays must be equal in length and include `group`, but got {lengths}."
            )
        summary = self._task.summarise(samples) if training else {}
        is_identity = samples.keys() == decoded.keys() and all(
            samples[name] is decoded[name] for name in samples
        )
        key = shard.key, None if is_identity else view
        self._stats[shard.key, view] = ShardStats(
            lengths["group"], count_bytes(samples), summary, key
        )
        return decoded if is_identity else self._cache_arrays(key, samples)

    def _find_arrays(self, key: CacheKey) -> Arrays | None:
        """Spilled arrays are not moved back to memory: the page cache retains those that fit."""
        if entry := self._cache.get(key):
            return self._get(entry[0])
        return self._spill.read_arrays(key)

    def _decode_shard(self, shard: Shard) -> Arrays:
        rows = self._dataset.read_shard(shard)
        try:
            arrays = {name: np.asarray(array) for name, array in self._task.decode(rows).items()}
        except InputError as error:
            raise InputError(f"In {self._dataset.uri}/{shard.key}: {error}") from error
        for name, array in arrays.items():
            if array.dtype.kind not in "biuf":
                raise InputError(
                    f"The task decodes `{name}` as {array.dtype}. Arrays must be numeric."
                )
        arrays["group"] = np.array(list(map(hash_group_name, rows["group"].to_pylist())), np.int64)
        return self._cache_arrays((shard.key, None), arrays)

    def _cache_arrays(self, key: CacheKey, arrays: Arrays) -> Arrays:
        for array in arrays.values():
            array.flags.writeable = False  # match arrays from the object store
        size = count_bytes(arrays)
        if size > self._cache.maxsize:
            self._spill_arrays(key, arrays)
            return arrays
        while self._cache.currsize + size > self._cache.maxsize:
            evicted_key, (handle, _) = self._cache.popitem()
            self._spill_arrays(evicted_key, self._get(handle))
        handle = self._put(arrays)
        self._cache[key] = handle, size
        return self._get(handle)

    def _spill_arrays(self, key: CacheKey, arrays: Arrays) -> None:
        had_failed = self._spill.error
        self._spill.write_arrays(key, arrays)
        if self._spill.error and not had_failed:
            log.warning("%s", self._spill.error)


def hash_group_name(name: str) -> int:
    """Hash `name` consistently across shards and processes, unlike a counter or `hash`."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest()) >> 1
