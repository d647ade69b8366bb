"""Exceptions that the CLI prints as one message, without a traceback."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tidetune.core.messages import Failure


class InputError(Exception):
    """Invalid user input. The message states the cause and the fix. Exit code 2."""


class SearchFailedError(Exception):
    """A search produced no result. Exit code 1."""


class StorageError(Exception):
    """A disk, bucket or database failed or returned corrupt data. Exit code 1."""


class UnavailableError(StorageError):
    """A transient service failure that can be retried."""


class ConflictError(StorageError):
    """A conditional write failed because of a concurrent writer."""


class RunFailedError(Exception):
    """A training function failed in another thread or process, which described the failure."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class TaskError(Exception):
    """The text of a task's exception. The exception itself may not be picklable."""
