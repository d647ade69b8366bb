"""Chunking and order-preserving parallel map for large inputs."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from joblib import cpu_count

from tidetune.core.utils.progress import ProgressCallback, ignore_progress

_MAX_THREADS = 8


def split_sorted(sorted_keys: np.ndarray, size: int) -> list[slice]:
    """Return slices of about `size` entries that never split equal values of `sorted_keys`."""
    starts = np.unique(sorted_keys.searchsorted(sorted_keys[::size])).tolist()
    return [slice(*bounds) for bounds in zip(starts, [*starts[1:], len(sorted_keys)], strict=False)]


def map_parallel[T, R](
    function: Callable[[T], R],
    items: Sequence[T],
    stage: str = "",
    on_progress: ProgressCallback = ignore_progress,
) -> Iterator[R]:
    """Map `function` over `items` in threads, since NumPy, SciPy and Pillow release the GIL.

    The queue of pending futures is bounded, which limits memory use and interrupt latency.
    """
    thread_count = min(cpu_count(), _MAX_THREADS)
    with ThreadPoolExecutor(thread_count) as pool:
        pending: deque[Future[R]] = deque(
            pool.submit(function, item) for item in items[:thread_count]
        )
        for completed in range(1, len(items) + 1):
            pending.extend(
                pool.submit(function, item)
                for item in items[completed + thread_count - 1 : completed + thread_count]
            )
            yield pending.popleft().result()
            on_progress(stage, completed, len(items))
