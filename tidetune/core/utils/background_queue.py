"""A queue that one daemon thread processes in order."""

import queue
import threading
import time
from collections.abc import Callable


class BackgroundQueue[Item]:
    """Passes all queued items to `process_batch`, which may return seconds to pause afterwards.

    The first exception is stored in `error`, and later items are dropped.
    """

    def __init__(self, name: str, process_batch: Callable[[list[Item]], float | None]) -> None:
        self._process_batch = process_batch
        self._items: queue.Queue[Item | None] = queue.Queue()
        self.error: Exception | None = None
        threading.Thread(target=self._process_items, name=name, daemon=True).start()

    @property
    def is_busy(self) -> bool:
        return self._items.unfinished_tasks > 0

    def put(self, item: Item) -> None:
        self._items.put(item)

    def join(self) -> None:
        self._items.join()

    def close(self) -> None:
        """End the thread once it has processed the items that are already queued."""
        self._items.put(None)

    def _process_items(self) -> None:
        is_open = True
        while is_open:
            batch = [self._items.get()]
            batch += [self._items.get() for _ in range(self._items.qsize())]
            items, item_count = [item for item in batch if item is not None], len(batch)
            is_open, pause_seconds = len(items) == item_count, None
            try:
                if items and self.error is None:
                    pause_seconds = self._process_batch(items)
            except Exception as error:
                self.error = error
            del batch, items  # an item may reference a large blob
            for _ in range(item_count):
                self._items.task_done()
            time.sleep(pause_seconds or 0)


def call_in_order(operations: list[Callable[[], object]]) -> None:
    for operation in operations:
        operation()
