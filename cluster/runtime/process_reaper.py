"""Kills a local Ray instance's processes when their driver exits, even by SIGKILL.

Most exit with the driver, but Ray's agents spend a minute trying to report its death, and a worker
that holds the GIL may never notice it.
"""

import select
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

_SCAN_INTERVAL_SECONDS = 1


@contextmanager
def start_reaper() -> Iterator[Callable[[int], None]]:
    """Yield a function that registers a PID. It and its descendants are killed on exit."""
    with subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,
        preexec_fn=_block_signals,
    ) as reaper:

        def register_process(pid: int) -> None:
            assert reaper.stdin is not None
            reaper.stdin.write(b"%d\n" % pid)

        try:
            yield register_process
        finally:
            with suppress(BrokenPipeError):
                register_process(0)  # a forked child may hold the pipe open, and so prevent EOF


def _block_signals() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())


def _main() -> None:
    # psutil.Process records the start time, so a reused PID is not killed.
    roots: set[psutil.Process] = set()
    descendants: set[psutil.Process] = set()
    is_open = True
    with open(0, "rb", buffering=0) as pipe:
        while is_open:
            if select.select([pipe], [], [], _SCAN_INTERVAL_SECONDS)[0]:
                line = pipe.readline()
                is_open = bool(line.strip(b"0\n"))
                with suppress(psutil.NoSuchProcess):
                    roots.update([psutil.Process(int(line))] if is_open else [])
            # Scan periodically, since descendants are reparented when their parent is killed.
            descendants = {process for process in descendants if process.is_running()}
            for root in roots:
                with suppress(psutil.NoSuchProcess):
                    descendants.update(root.children(recursive=True))
    for process in roots | descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    _main()
