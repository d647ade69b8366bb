"""A driver's exclusive lease on a search: acquisition, heartbeat, signals and final state."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from tidetune.core.errors import InputError, StorageError
from tidetune.core.utils.signals import handle_stop_signals
from tidetune.core.utils.text import get_error_text
from tidetune.storage.record.repository import RecordRepository
from tidetune.storage.record.writer import RecordWriter

_FINAL_WRITE_TIMEOUT_SECONDS = 15
_STOP_TIMEOUT_SECONDS = 7


class Lease:
    def __init__(self, record: RecordWriter, release: Callable[[BaseException], None]) -> None:
        self.record, self._release = record, release
        self._stop_reason: BaseException | None = None

    def raise_if_stopped(self) -> None:
        """Raise if a stop was requested or the heartbeat can no longer write the record."""
        if self._stop_reason:
            raise self._stop_reason

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Defer stop signals to `raise_if_stopped`, between writes. A repeated SIGINT raises."""
        interrupt = KeyboardInterrupt()
        # Ray's shutdown can block until the process is killed. Record the stop before that.
        timer = threading.Timer(_STOP_TIMEOUT_SECONDS, self._release, [interrupt])
        timer.daemon = True

        def request_stop() -> None:
            self._stop_reason = interrupt
            timer.start()

        try:
            with handle_stop_signals(request_stop):
                yield
        finally:
            timer.cancel()

    def send_heartbeats(self, released: threading.Event) -> None:
        try:
            self.record.send_heartbeats(released)
        except Exception as error:
            self._stop_reason = error


def acquire_lease(
    repository: RecordRepository, name: str, **changes: Any
) -> AbstractContextManager[Lease]:
    """Claim the search `name`, and record its final state on exit."""

    def get_exit_columns(error: BaseException | None) -> dict[str, Any]:
        if isinstance(error, Exception):
            return {"state": "failed", "error": get_error_text(error), "finished_at": time.time()}
        return {"state": "stopped" if error else "succeeded", "finished_at": time.time()}

    claim = {"state": "running", "error": None, "finished_at": None, **changes}
    return _hold_lease(
        repository, name, claim, get_exit_columns, f"`tidetune resume {name}` continues the search."
    )


def acquire_ablation_lease(
    repository: RecordRepository, name: str
) -> AbstractContextManager[Lease]:
    """Claim the finished search `name` without changing its `state`, even on error."""
    hint = "Finished runs are saved. Repeat the command to resume."
    return _hold_lease(repository, name, {"ablating": True}, lambda _: {"ablating": False}, hint)


@contextmanager
def _hold_lease(
    repository: RecordRepository,
    name: str,
    claim: dict[str, Any],
    get_exit_columns: Callable[[BaseException | None], dict[str, Any]],
    hint: str,
) -> Iterator[Lease]:
    """`claim` and `get_exit_columns` give the columns to set. `hint` is noted on exceptions."""
    record = repository.acquire_writer(name, **claim)

    def release_lease(error: BaseException | None) -> None:
        record.write(**get_exit_columns(error))
        record.publish()

    def try_release_lease(error: BaseException) -> None:
        with suppress(StorageError, InputError):
            release_lease(error)

    lease, released = Lease(record, try_release_lease), threading.Event()
    threading.Thread(
        target=lease.send_heartbeats, args=(released,), name="heartbeat", daemon=True
    ).start()
    try:
        yield lease
    except BaseException as error:
        error.add_note(hint)
        # The record itself may have failed. If this write fails, the state reads as interrupted.
        final_write = threading.Thread(target=try_release_lease, args=(error,), daemon=True)
        final_write.start()
        final_write.join(_FINAL_WRITE_TIMEOUT_SECONDS)
        raise
    else:
        release_lease(None)
    finally:
        released.set()
