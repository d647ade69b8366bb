"""Run a Python module in a subprocess, and sample its memory and CPU time."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
_SAMPLING_INTERVAL_SECONDS = 0.25


@dataclass(frozen=True)
class UsageSample:
    elapsed_seconds: float
    """Seconds since the launch."""
    megabytes: float
    cpu_seconds: float


@dataclass(frozen=True)
class ProcessProfile:
    start_time: float
    """Unix time."""
    seconds: float
    samples: list[UsageSample]

    @property
    def peak_megabytes(self) -> float:
        return max(sample.megabytes for sample in self.samples)


def profile_module(
    module: str,
    *arguments: object,
    environment: Mapping[str, str] | None = None,
    with_children: bool = False,
) -> ProcessProfile:
    """Samples include child processes only if `with_children`. Raises on a nonzero exit code."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    samples: list[UsageSample] = []
    exit_event = threading.Event()

    def collect_samples() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(process.pid)
            while not exit_event.is_set():
                processes = [parent, *(parent.children(recursive=True) if with_children else ())]
                samples.append(
                    UsageSample(time.time() - start_time, *_get_resource_usage(processes))
                )
                exit_event.wait(_SAMPLING_INTERVAL_SECONDS)

    with tempfile.TemporaryFile("w+") as stderr:
        start_time = time.time()
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | dict(environment or {}),
            stdout=subprocess.DEVNULL,
            stderr=stderr,
        )
        sampler = threading.Thread(target=collect_samples, daemon=True)
        sampler.start()
        exit_code = process.wait()
        seconds = time.time() - start_time
        exit_event.set()
        sampler.join()
        if exit_code:
            stderr.seek(0)
            raise RuntimeError(
                f"{' '.join(command)} exited with {exit_code}:\n{stderr.read()[-6000:]}"
            )
    return ProcessProfile(start_time, seconds, samples)


def _get_resource_usage(processes: list[psutil.Process]) -> tuple[float, float]:
    megabytes = cpu_seconds = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            megabytes += process.memory_info().rss / 1e6
            cpu_seconds += sum(process.cpu_times()[:2])
    return megabytes, cpu_seconds
