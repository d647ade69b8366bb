"""Group commit: one upload of the record makes many writes durable."""

import time
from collections.abc import Callable

from tidetune.core.utils.background_queue import BackgroundQueue, call_in_order

_MAX_DELAY_SECONDS = 2


class GroupCommitter(BackgroundQueue[Callable[[], object]]):
    """Calls `publish` on a background thread, once for all requests that are queued."""

    def __init__(self, publish: Callable[[], None]) -> None:
        self._publish = publish
        super().__init__("commits", self._commit_batch)

    def request_commit(self, on_durable: Callable[[], None]) -> None:
        """Call `on_durable` once all earlier writes are durable, and never after an `error`."""
        self.put(on_durable)

    def _commit_batch(self, callbacks: list[Callable[[], object]]) -> float:
        started = time.monotonic()
        self._publish()
        call_in_order(callbacks)
        # Leave bandwidth for checkpoints: a larger record is uploaded less often.
        return min(2 * (time.monotonic() - started), _MAX_DELAY_SECONDS)
