"""The signals that request a graceful stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def handle_stop_signals(request_stop: Callable[[], None]) -> Iterator[None]:
    """Call `request_stop` on the first stop signal. A later SIGINT raises KeyboardInterrupt.

    A later SIGTERM or SIGHUP is dropped: supervisors signal both a process and its group.
    """
    is_stopping = False

    def handle_signal(signum: int, frame: FrameType | None) -> None:
        nonlocal is_stopping
        if not is_stopping:
            is_stopping = True
            request_stop()
        elif signum == signal.SIGINT:
            raise KeyboardInterrupt

    signums = set(STOP_SIGNALS) if threading.current_thread() is threading.main_thread() else set()
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        signums.discard(signal.SIGHUP)
    previous = {signum: signal.signal(signum, handle_signal) for signum in signums}
    try:
        yield
    finally:
        for signum, handler in previous.items():
            signal.signal(signum, handler)
