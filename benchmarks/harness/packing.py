"""Configurations that pack concurrent trials onto one device, and their throughput."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing.synchronize import Barrier
from threading import BrokenBarrierError

from joblib import cpu_count

# These imports take seconds, so the fork server loads them once for all workers.
_PRELOADED_MODULES = [
    "torch._dynamo",
    "torchvision",
    "tidetune.training.local_runner",
    "tidetune.maritime.mfgcn.nn.model",
]
# More processes start more slowly, so prefer a simpler packing with this fraction of the best rate.
_MIN_RELATIVE_RATE = 0.95


@dataclass(frozen=True)
class Packing:
    trials: int
    """Concurrent trials per GPU, or on all the cores if there is no GPU."""
    threads: int = 1
    loaders: int = 0
    """`DataLoader` workers for each trial."""
    on_gpu: bool = False

    def __str__(self) -> str:
        return f"trials={self.trials} threads={self.threads} loaders={self.loaders}"


StepFactory = Callable[[Packing], Callable[[], float]]
"""Runs in a worker process. Returns a step function, which returns the units of work it did."""


def get_cpu_count() -> int:
    return cpu_count()


def list_packings(oversubscribed: bool = True) -> list[Packing]:
    """Return the packings that a user would try, simplest first."""
    import torch

    if gpus := torch.cuda.device_count():
        cores_per_gpu = get_cpu_count() // gpus
        return [Packing(n, 1, min(8, max(0, cores_per_gpu // n - 1)), True) for n in (1, 2, 4, 8)]
    candidates = [
        Packing(get_cpu_count()),
        Packing(get_cpu_count(), loaders=1),
        Packing(1, get_cpu_count(), loaders=1),
    ]
    return list(dict.fromkeys(candidates + [Packing(2 * get_cpu_count())] * oversubscribed))


def create_process_pool(count: int, barrier: bool = False) -> ProcessPoolExecutor:
    """With `barrier`, the workers share a `Barrier` of `count` parties."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED_MODULES)
    shared_barrier = context.Barrier(count) if barrier else None
    return ProcessPoolExecutor(count, context, _set_barrier, (shared_barrier,))


def measure_throughput(
    factory: StepFactory, packing: Packing, rounds: int, seconds: float
) -> list[float]:
    """Return the total work per second of all trials, for each round of at least `seconds`.

    A warm-up round is excluded. A packing that runs out of GPU memory has a throughput of 0.
    """
    import torch

    with create_process_pool(packing.trials, barrier=True) as pool:
        jobs = [
            pool.submit(_measure_rates, factory, packing, rounds, seconds)
            for _ in range(packing.trials)
        ]
    if any(isinstance(job.exception(), torch.OutOfMemoryError) for job in jobs):
        return [0.0] * rounds
    # A failing worker aborts the barrier. Raise its exception, not the others' BrokenBarrierError.
    jobs.sort(key=lambda job: isinstance(job.exception(), BrokenBarrierError))
    return [sum(rates) for rates in zip(*(job.result() for job in jobs), strict=True)]


def find_fastest_packing(
    factory: StepFactory, candidates: Sequence[Packing], seconds: float
) -> tuple[Packing, dict[str, float]]:
    """Return the first candidate within `_MIN_RELATIVE_RATE` of the best, and every throughput."""
    rates = {packing: measure_throughput(factory, packing, 1, seconds)[0] for packing in candidates}
    best = next(p for p, rate in rates.items() if rate >= _MIN_RELATIVE_RATE * max(rates.values()))
    return best, {str(p): rate for p, rate in rates.items()}


_barrier: Barrier | None = None


def _set_barrier(barrier: Barrier | None) -> None:
    global _barrier
    _barrier = barrier


def _measure_rates(
    factory: StepFactory, packing: Packing, rounds: int, seconds: float
) -> list[float]:
    assert _barrier is not None
    try:
        run_step, rates = factory(packing), []
        for min_seconds in [seconds / 4, *[seconds] * rounds]:
            _barrier.wait()
            start_time, work_units = time.perf_counter(), run_step()
            while time.perf_counter() < start_time + min_seconds:
                work_units += run_step()
            rates.append(work_units / (time.perf_counter() - start_time))
    except BaseException:
        _barrier.abort()
        raise
    return rates[1:]
