"""The overwrite policy for output files at paths that the user chooses."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from tidetune.core.errors import InputError

_HEADER_BYTES = 2**20


def check_output_file(
    path: Path,
    overwrite: bool,
    is_own_output: Callable[[bytes], object] | None = None,
    inputs: Iterable[str | Path] = (),
) -> None:
    """Raise InputError if writing `path` would replace a file that must be kept.

    `is_own_output` receives the file's first `_HEADER_BYTES`, and recognizes the caller's earlier
    output, which is always replaceable. Any other file requires `overwrite`. A file that is in
    `inputs`, or inside a directory in `inputs`, is never replaceable.
    """
    if os.path.isdir(path):
        raise InputError(f"Cannot write {path}: it is a directory. Name a file.")
    if not os.path.isfile(path):  # new, or a pipe or device
        return
    try:
        with path.open("rb") as file:
            if is_own_output and is_own_output(file.read(_HEADER_BYTES)):
                return
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
    resolved_path = path.resolve()
    for location in filter(os.path.exists, map(os.path.expanduser, inputs)):
        if any(part.samefile(location) for part in (resolved_path, *resolved_path.parents)):
            raise InputError(
                f"{path} is part of the input {location}, which is never replaced. "
                "Choose another path."
            )
    if not overwrite:
        reason = ", and is not this command's earlier output" if is_own_output else ""
        raise InputError(
            f"{path} already exists{reason}. Choose another path, or pass --overwrite."
        )
