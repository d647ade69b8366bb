"""A worker's uploads of checkpoints and resume state. Imports neither torch nor Ray."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from tidetune.core.errors import StorageError
from tidetune.core.messages import Upload
from tidetune.core.utils.background_queue import BackgroundQueue, call_in_order
from tidetune.core.utils.liveness import record_progress, suspend_stall_timeout
from tidetune.storage.checkpoints import CheckpointStore


class UploadError(StorageError):
    """The store rejected a worker's write. It aborts the search, and is not the trial's failure."""


class CheckpointWriter:
    """Runs at most one upload at a time, so it holds at most one state in memory."""

    def __init__(self, checkpoints: CheckpointStore) -> None:
        self._checkpoints = checkpoints
        self._queue = BackgroundQueue[Callable[[], object]]("uploads", call_in_order)

    @property
    def is_busy(self) -> bool:
        return self._queue.is_busy

    def upload_state(self, trial: int, dump_state: Callable[[], bytes], *, wait: bool) -> Upload:
        """Call `dump_state` once the previous upload has ended, and upload it in the background."""
        self.flush()
        upload, state = self._checkpoints.create_upload(trial), dump_state()
        record_progress()
        self._queue.put(lambda: self._checkpoints.upload_state(upload, state))
        if wait:
            self.flush()
        return replace(upload, is_stored=wait)

    def upload_checkpoint(self, trial: int, blobs: Iterable[tuple[str, bytes]]) -> Upload:
        """Return once the named `blobs` are stored: a worker that is lost later loses no trial."""
        uploads: list[Upload] = []
        self._queue.put(lambda: uploads.append(self._checkpoints.upload_blobs(trial, blobs)))
        self.flush()
        return uploads[0]

    def flush(self) -> None:
        """Wait for the running upload. Raise UploadError if any upload has failed."""
        with suspend_stall_timeout():  # requests have their own timeouts
            self._queue.join()
        if error := self._queue.error:
            raise UploadError(str(error)) from error

    def close(self) -> None:
        """Wait for the running upload, so that it cannot arrive after the driver's cleanup."""
        self._queue.close()
        self._queue.join()
