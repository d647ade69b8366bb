"""Temporary directories that a later process removes if their owners are killed.

Every process that uses a directory holds a shared `flock` on it. The kernel releases that lock
even after SIGKILL, so a directory that can be locked exclusively is stale.
"""

import errno
import fcntl
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_TRIAL_PREFIX = "tidetune-trial-"


@contextmanager
def create_trial_directory() -> Iterator[Path]:
    """Yield a locked directory in TMPDIR, and remove it on exit."""
    path = Path(tempfile.gettempdir(), f"{_TRIAL_PREFIX}{uuid.uuid4().hex}")
    descriptor = lock_directory(path)
    try:
        yield path
    finally:
        remove_directory(path)
        os.close(descriptor)


def remove_stale_trial_directories() -> None:
    remove_unlocked_directories(Path(tempfile.gettempdir()), _TRIAL_PREFIX)


def remove_unlocked_directories(parent: Path, prefix: str) -> None:
    """Delete this user's unlocked directories in `parent` named `prefix` plus a hex UUID."""
    for path in parent.glob(f"{prefix}{'[0-9a-f]' * 32}*"):
        with suppress(OSError):
            descriptor = _open_own_directory(path)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove_directory(path)
            finally:
                os.close(descriptor)


def lock_directory(path: Path) -> int:
    """Create `path` if needed, and return a descriptor that holds a shared lock on it."""
    while True:
        path.mkdir(0o700, parents=True, exist_ok=True)
        # Until it is locked, another process may remove the directory as stale.
        with suppress(FileNotFoundError):
            descriptor = _open_own_directory(path)
            is_locked = False
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH)
                if is_locked := os.path.samestat(os.fstat(descriptor), path.stat()):
                    return descriptor
            finally:
                if not is_locked:
                    os.close(descriptor)


def remove_directory(path: Path) -> None:
    """Rename first, so that a concurrent writer cannot add a file during the deletion."""
    with suppress(OSError):
        shutil.rmtree(path.rename(f"{path}-removed"), ignore_errors=True)


def _open_own_directory(path: Path) -> int:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    if os.fstat(descriptor).st_uid != os.geteuid():
        os.close(descriptor)
        raise OSError(errno.EACCES, "it belongs to another user", str(path))
    return descriptor
