"""Converts an exception of a run to the `Failure` that the driver handles."""

from collections.abc import Callable

from tidetune.core import messages
from tidetune.core.errors import RunFailedError, UnavailableError
from tidetune.core.utils.text import format_error, format_trace, get_error_text
from tidetune.storage.checkpoints import CorruptCheckpointError
from tidetune.training.backend import DivergedError
from tidetune.training.checkpoint_writer import UploadError


def classify_failure(
    error: BaseException, describe_error: Callable[[BaseException], str] = format_error
) -> messages.Failure:
    text = get_error_text(error)
    if isinstance(error, RunFailedError):
        return error.failure
    if isinstance(error, DivergedError):
        return messages.Failure("diverged", text)
    if isinstance(error, UploadError):
        return messages.Failure("storage", text)
    if isinstance(error, UnavailableError | CorruptCheckpointError):
        return messages.Failure(
            "damaged" if isinstance(error, CorruptCheckpointError) else "lost", text
        )
    # On a CPU, PyTorch raises a plain RuntimeError for a failed allocation.
    is_oom = (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or any(fragment in text for fragment in ("can't allocate memory", "out of memory"))
    )
    return messages.Failure(
        "memory" if is_oom else "raised", describe_error(error), format_trace(error)
    )
