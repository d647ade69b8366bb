"""Device selection and locking, capability checks and process-wide PyTorch configuration."""

import ctypes
import fcntl
import os
import platform
import random
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch

from tidetune.core.utils.liveness import suspend_stall_timeout
from tidetune.training.backend import DeviceError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def require_device(threads: int, uses_gpu: bool) -> torch.device:
    """Like `prepare_device`, but raise DeviceError if `uses_gpu` and the GPU is unusable."""
    if uses_gpu:
        require_gpu()
    return prepare_device(threads, allow_gpu=uses_gpu)


def require_gpu() -> None:
    if problem := find_gpu_problem():
        raise DeviceError(
            f"The GPU of {platform.node()} is unusable: {problem}. Repair it, or set "
            "`resources.gpus: 0` to train on CPUs."
        )


def find_gpu_problem() -> str | None:
    """Run a kernel, and describe its failure. After a sticky CUDA error, every kernel fails."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    # PyTorch gives some causes, such as an unsupported architecture, only in a warning.
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            torch.ones(1, device="cuda").add_(1).item()
        except Exception as error:
            if "out of memory" in str(error):  # colocated trials hold it; the run will report it
                return None
            causes = [str(error).partition("\n")[0], *(str(entry.message) for entry in caught)]
            return " ".join(" ".join(causes).split()).rstrip(".")
    return None


def prepare_device(threads: int, allow_gpu: bool = True) -> torch.device:
    """Set PyTorch's thread count to `threads`, and select CUDA if it is available."""
    torch.set_num_threads(threads)
    if not (allow_gpu and torch.cuda.is_available()):
        return torch.device("cpu")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # a task that wants less than float32 uses autocast
    return torch.device("cuda")


def reuse_freed_memory() -> None:
    """Make `malloc` retain freed memory for reuse, and release its current free pages.

    glibc otherwise maps and unmaps every large activation, and page faults take a sixth of a CPU
    step. The setting is process-wide, so call this only in workers.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.malloc_trim(0)


@contextmanager
def flush_denormals() -> Iterator[None]:
    """Decayed weights become denormal, which slows a CPU severalfold. The flag affects all of the
    thread's arithmetic, so it is cleared on exit."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@contextmanager
def preserve_thread_count() -> Iterator[None]:
    """Restore the caller's thread count on exit, because `prepare_device` changes it."""
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def get_local_node() -> dict[str, float]:
    return {"CPU": os.cpu_count() or 1, "GPU": torch.cuda.device_count()}


def get_device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    return f"{torch.cuda.get_device_name()} #{os.environ.get('CUDA_VISIBLE_DEVICES', '0')}"


def has_bf16(device: torch.device) -> bool:
    """Whether `device` supports bf16 natively. Emulated bf16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def seed_everything(*seeds: int) -> np.random.Generator:
    """Seed the global RNGs, which models use, and return a generator for shuffling."""
    generator = np.random.default_rng(seeds)
    seed = int(generator.integers(2**32))
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return generator


class DeviceLock:
    """A file lock: shared for training, exclusive for timing, and released on process exit."""

    def __init__(self, token: str) -> None:
        device = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace("/", "-")
        self._path = Path(tempfile.gettempdir(), f"tidetune-{token}-{device}")

    @contextmanager
    def acquire(self, *, exclusive: bool) -> Iterator[None]:
        with ExitStack() as files:
            queue, device = (
                files.enter_context(open(f"{self._path}.{name}", "a")) for name in ("queue", "lock")
            )
            # Holding the queue lock while blocked prevents new epochs from starving a measurement.
            with suspend_stall_timeout():
                fcntl.flock(queue, fcntl.LOCK_EX)
                fcntl.flock(device, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
            fcntl.flock(queue, fcntl.LOCK_UN)
            yield
