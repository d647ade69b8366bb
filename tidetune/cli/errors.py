"""Error handling and exit codes for the CLI."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tidetune.cli.rendering.console import log_line
from tidetune.core.errors import InputError, SearchFailedError, StorageError
from tidetune.core.utils.signals import STOP_SIGNALS, handle_stop_signals

_EXIT_TIMEOUT_SECONDS = 9


def _raise_interrupt() -> None:
    raise KeyboardInterrupt


@contextmanager
def _enforce_exit_timeout() -> Iterator[None]:
    """Exit `_EXIT_TIMEOUT_SECONDS` after a stop signal, even if the main thread is blocked in
    native code, as it is for a minute when the signal has also killed an external Ray cluster."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    finished = threading.Event()

    def watch_signals() -> None:
        with open(reader, "rb", buffering=0) as pipe:
            while signums := pipe.read(1):
                if signums[0] in STOP_SIGNALS and not finished.wait(_EXIT_TIMEOUT_SECONDS):
                    log_line(f"Stopped. The shutdown timed out after {_EXIT_TIMEOUT_SECONDS} s.")
                    os._exit(1)

    threading.Thread(target=watch_signals, name="exit-timeout", daemon=True).start()
    previous_descriptor = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    try:
        yield
    finally:
        finished.set()
        signal.set_wakeup_fd(previous_descriptor)
        os.close(writer)


@contextmanager
def handle_cli_errors() -> Iterator[None]:
    """Convert an expected exception or a stop signal to a message and an exit code."""
    try:
        with _enforce_exit_timeout(), handle_stop_signals(_raise_interrupt):
            yield
    except (InputError, SearchFailedError, StorageError) as error:
        log_line(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt as interrupt:
        log_line(" ".join(["Stopped.", *getattr(interrupt, "__notes__", ())]))
        sys.exit(1)
