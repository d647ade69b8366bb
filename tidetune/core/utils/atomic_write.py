"""Atomic writes: write to a temporary sibling path, then rename it."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tidetune.core.errors import InputError


@contextmanager
def reserve_temporary_path(path: Path) -> Iterator[Path]:
    """Yield an unused sibling of `path`. On exit, delete any file or directory left there."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        yield temporary
    finally:
        if temporary.is_dir():
            shutil.rmtree(temporary, ignore_errors=True)
        with suppress(OSError):
            temporary.unlink()


def write_atomically(path: Path, content: bytes, *, exclusive: bool = False) -> None:
    """With `exclusive`, raise FileExistsError if `path` exists. The parent directory must exist."""
    with reserve_temporary_path(path) as temporary:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        (os.link if exclusive else os.replace)(temporary, path)


def write_file(path: Path, text: str) -> Path:
    """Write `text`, keeping an existing symlink and file mode. Convert OSError to InputError."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():  # a pipe or device must not be replaced
            path.write_text(text, encoding="utf-8")
            return path
        mode = path.stat().st_mode if path.exists() else None
        write_atomically(path.resolve(), text.encode())
        if mode is not None:
            path.chmod(mode)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
    return path
