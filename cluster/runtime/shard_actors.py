"""Shard actors: each decodes and caches a partition of the dataset for all trials."""

import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from types import FrameType
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import GetTimeoutError, ObjectLostError, RayActorError, RayError, RayTaskError

from tidetune.cluster.runtime.session import configure_worker_signals
from tidetune.cluster.scheduling.stall_detector import DEFAULT_TIMEOUT_SECONDS, format_timeout_error
from tidetune.core import errors
from tidetune.core.errors import TaskError, UnavailableError
from tidetune.core.task_loader import TaskSource
from tidetune.core.utils.liveness import format_location, record_progress
from tidetune.core.utils.text import format_error, format_trace, get_error_text
from tidetune.storage.datasets.reader import Dataset, Shard
from tidetune.training.shard_cache import Arrays, ShardCache, ShardStats, View
from tidetune.training.spill import CacheKey, SpillDirectory

# Every actor imports this module. `resources` and `nodes` would also import the search schema.
if TYPE_CHECKING:
    from tidetune.cluster.runtime.resources import Capacity, Node

_PREFETCH_COUNT = 4
_RECOVERY_TIMEOUT_SECONDS = 120
_STARTUP_TIMEOUT_SECONDS = 120
_SPILL_QUERY_TIMEOUT_SECONDS = 1
_SPILL_REMOVAL_TIMEOUT_SECONDS = 15
_PRESERVED_ERRORS = (errors.InputError, UnavailableError, errors.StorageError, MemoryError)


class _StallInterrupt(BaseException):
    """Not an Exception, so that a task's retry loop does not catch it."""


# `memory=1`: Ray ignores soft affinity for an actor that reserves no resources.
@ray.remote(num_cpus=0, memory=1, max_restarts=-1, max_task_retries=-1)
class ShardActor:
    """Reserves no CPU, because trials that reserve every core would starve it."""

    def __init__(
        self,
        task: TaskSource,
        dataset: Dataset,
        limit: float,
        timeout: float,
        spill: SpillDirectory,
    ) -> None:
        self._task, self._dataset, self._limit, self._timeout = task, dataset, limit, timeout
        self._spill = spill
        self._lazy_cache: ShardCache | None = None
        self._timeout_errors: dict[View, str] = {}
        configure_worker_signals()
        signal.signal(signal.SIGALRM, self._interrupt_task)

    @property
    def _cache(self) -> ShardCache:
        # Created lazily, so that a task's exception reaches the caller and not the constructor.
        if self._lazy_cache is None:
            task = self._task.load_class()(self._dataset.info)
            self._lazy_cache = ShardCache(
                task, self._dataset, self._limit, ray.put, ray.get, self._spill
            )
        return self._lazy_cache

    def get_shard_stats(self, shard: Shard, view: View) -> ShardStats:
        return self._call_task(view, lambda cache: cache.get_stats([shard], view)[0])

    def get_handle(self, shard: Shard, view: View) -> tuple[ray.ObjectRef, bool]:
        """Return a reference to the arrays, and whether they stay in memory. If so, all callers
        share one object, and each node's object store fetches it once."""
        return self._call_task(view, lambda cache: cache.get_handle(shard, view))

    def has_spilled(self) -> bool:
        return self._spill.exists()

    def _interrupt_task(self, signum: int, frame: FrameType | None) -> None:
        raise _StallInterrupt(format_timeout_error(self._timeout, format_location(frame)))

    def _call_task[Result](self, view: View, action: Callable[[ShardCache], Result]) -> Result:
        """Run `action` with a timeout, and raise only exceptions that Ray can serialize."""
        if view in self._timeout_errors:  # each queued shard would hang too
            raise TimeoutError(self._timeout_errors[view])
        failure: Exception
        try:
            # The first call also imports the task's module.
            startup_seconds = 0 if self._lazy_cache else _STARTUP_TIMEOUT_SECONDS
            signal.setitimer(signal.ITIMER_REAL, self._timeout + startup_seconds)
            cache = self._cache
            signal.setitimer(signal.ITIMER_REAL, self._timeout)
            return action(cache)
        except _StallInterrupt as error:
            self._timeout_errors[view] = get_error_text(error)
            failure = TimeoutError(self._timeout_errors[view])
        except BaseException as error:
            base = next((base for base in _PRESERVED_ERRORS if isinstance(error, base)), None)
            failure = base(get_error_text(error)) if base else TaskError(format_error(error))
            failure.add_note(format_trace(error))
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        raise failure  # outside `except`, so that it has no `__context__`


class ShardPool:
    """A `ShardSource` backed by shard actors. Each worker receives a copy.

    A worker maps a spilled shard from its node's disk. If the shard's actor is on another node,
    the first worker to fetch it writes that file.
    """

    def __init__(
        self,
        task: TaskSource,
        dataset: Dataset,
        capacity: Capacity,
        nodes: Mapping[str, Node],
        stall_timeout: float | None = None,
    ) -> None:
        from tidetune.cluster.runtime.nodes import create_node_affinity

        self._timeout = stall_timeout or DEFAULT_TIMEOUT_SECONDS
        self._spill = SpillDirectory()
        self._cache_keys: dict[tuple[str, View], CacheKey] = {}
        node_slots = (
            [node_id] * capacity.count_shard_actors(node) for node_id, node in nodes.items()
        )
        round_robin = [
            node_id for group in zip_longest(*node_slots) for node_id in group if node_id
        ]
        self.actors = [
            ShardActor.options(scheduling_strategy=create_node_affinity(node_id)).remote(  # type: ignore[attr-defined]
                task,
                dataset,
                capacity.get_memory_limits(nodes[node_id])[0],
                self._timeout,
                self._spill,
            )
            for node_id in round_robin[: len(dataset.shards)]
        ]
        self._owner = {
            shard.key: self.actors[index % len(self.actors)]
            for index, shard in enumerate(dataset.shards)
        }

    def get_stats(
        self, shards: Sequence[Shard], view: View, on_done: Callable[[], None] | None = None
    ) -> list[ShardStats]:
        """The driver passes `on_done`. It has no stall detector, so its wait has a timeout."""
        timeout = self._timeout + _STARTUP_TIMEOUT_SECONDS if on_done else None
        futures = [self._owner[shard.key].get_shard_stats.remote(shard, view) for shard in shards]
        stats = []
        for shard, future in zip(shards, futures, strict=True):
            stats.append(_get_result(future, timeout))
            self._cache_keys[shard.key, view] = stats[-1].cache_key
            if on_done:
                on_done()
        return stats

    def iter_arrays(self, shards: Sequence[Shard], view: View) -> Iterator[Arrays]:
        self.get_stats([s for s in shards if (s.key, view) not in self._cache_keys], view)

        def prefetch_shard(shard: Shard) -> Arrays | ray.ObjectRef:
            mapped = self._spill.read_arrays(self._cache_keys[shard.key, view])
            return mapped or self._request_handle(shard, view)

        pending = deque(map(prefetch_shard, shards[:_PREFETCH_COUNT]))
        for index, shard in enumerate(shards):
            entry = pending.popleft()
            arrays = entry if isinstance(entry, dict) else self._fetch_arrays(shard, view, entry)
            pending.extend(map(prefetch_shard, shards[index + _PREFETCH_COUNT :][:1]))
            record_progress()
            yield arrays

    def close(self) -> None:
        """Kill the actors, and remove the spill directory from every node."""
        from tidetune.cluster.runtime.nodes import create_node_affinity, get_live_nodes

        try:
            node_ids = get_live_nodes().keys() - {ray.get_runtime_context().get_node_id()}
            if node_ids and not self._may_have_spilled():
                node_ids.clear()  # a task on each node would cost a worker's start-up
            for actor in self.actors:
                ray.kill(actor)
        finally:
            self._spill.remove()
        remove_spill = ray.remote(num_cpus=0)(_remove_spill)
        futures = [
            remove_spill.options(scheduling_strategy=create_node_affinity(node)).remote(self._spill)
            for node in node_ids
        ]
        with suppress(RayError):  # the next search on that node removes it
            ray.get(futures, timeout=_SPILL_REMOVAL_TIMEOUT_SECONDS)

    def _may_have_spilled(self) -> bool:
        futures = [actor.has_spilled.remote() for actor in self.actors]
        try:
            return any(ray.get(futures, timeout=_SPILL_QUERY_TIMEOUT_SECONDS))
        except RayError:  # an actor is busy or lost
            return True

    def _request_handle(self, shard: Shard, view: View) -> ray.ObjectRef:
        return self._owner[shard.key].get_handle.remote(shard, view)

    def _fetch_arrays(self, shard: Shard, view: View, future: ray.ObjectRef) -> Arrays:
        deadline = time.monotonic() + _RECOVERY_TIMEOUT_SECONDS
        while True:
            try:
                handle, is_in_memory = _get_result(future)
                arrays: Arrays = ray.get(handle)
                if not is_in_memory:
                    self._spill.write_arrays(self._cache_keys[shard.key, view], arrays)
                return arrays
            except ObjectLostError as error:
                # Objects are lost with their owner. The restarted actor rereads the Parquet file.
                if time.monotonic() > deadline:
                    raise UnavailableError(f"Timed out recovering {shard.key}.") from error
                time.sleep(0.5)
                future = self._request_handle(shard, view)


def _remove_spill(spill: SpillDirectory) -> None:
    spill.remove()


def _get_result(future: ray.ObjectRef, timeout: float | None = None) -> Any:
    try:
        result = ray.get(future, timeout=timeout)
    except RayTaskError as error:
        raise error.cause from error
    except RayActorError as error:
        raise UnavailableError(f"A shard actor was lost: {error}") from error
    except GetTimeoutError:  # blocked in native code, which SIGALRM cannot interrupt
        raise TimeoutError(format_timeout_error(timeout or 0, "`decode` or `view`")) from None
    record_progress()
    return result
