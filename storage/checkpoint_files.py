"""Checkpoints as local directories. Their files are opaque bytes, and are never deserialized."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from tidetune.core.errors import InputError
from tidetune.core.utils.atomic_write import reserve_temporary_path

MANIFEST = "manifest.json"
MAX_FILE_COUNT = 1000
MAX_BYTES = 2 * 2**30
"""A resume state holds two checkpoints in one object, and S3 copies at most 5 GB in one request."""
_MAX_NAME_BYTES = 500


def is_valid_name(name: str) -> bool:
    """Whether `name` is a relative path that stays inside its directory, in any file system."""
    return (
        name.isprintable()
        and "\\" not in name
        and len(name.encode()) <= _MAX_NAME_BYTES
        and not {"", ".", ".."} & set(name.split("/"))
        and name.partition("/")[0].lower() != MANIFEST
    )


def check_name(name: str) -> None:
    if not is_valid_name(name):
        raise InputError(
            f"A checkpoint cannot contain {name!r:.100}. Use a printable relative path of up to "
            f"{_MAX_NAME_BYTES} bytes, without `..` or backslashes, other than {MANIFEST}."
        )


def list_files(directory: Path) -> list[str]:
    """Return the relative paths of the files in `directory`, if it is a valid checkpoint."""
    names, total_bytes = [], 0
    for parent, _, file_names in directory.walk():  # lists a link to a directory as a file
        for path in (parent / file_name for file_name in file_names):
            names.append(path.relative_to(directory).as_posix())
            check_name(names[-1])
            if path.is_symlink() or not path.is_file():
                raise InputError(
                    f"The checkpoint's {names[-1]} is a link or a special file. Save a copy."
                )
            total_bytes += path.stat().st_size
            if len(names) > MAX_FILE_COUNT or total_bytes > MAX_BYTES:
                raise InputError(
                    f"A checkpoint may have {MAX_FILE_COUNT:,} files and {MAX_BYTES / 2**30:g} GiB "
                    "in total. Save less, or store the weights yourself and save their location."
                )
    return sorted(names)


def iter_files(directory: Path) -> Iterator[tuple[str, bytes]]:
    """Validate `directory` at once, and read one file at a time."""
    return ((name, (directory / name).read_bytes()) for name in list_files(directory))


def write_files(directory: Path, files: Iterable[tuple[str, bytes]]) -> None:
    """Write regular files into `directory`, which must be new, so that it contains no links."""
    directory.mkdir(parents=True)
    for name, content in files:
        check_name(name)
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def publish_files(directory: Path, files: Iterable[tuple[str, bytes]]) -> None:
    """Write `files` to a new or empty `directory`, either completely or not at all."""
    try:
        directory = Path(os.path.realpath(directory))
        if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
            raise InputError(f"{directory} already exists. Name a new or empty directory.")
        with reserve_temporary_path(directory) as temporary:
            write_files(temporary, files)
            if directory.exists():  # keep its inode: it may be the working directory
                for path in list(temporary.iterdir()):
                    path.rename(directory / path.name)
            else:
                temporary.rename(directory)
    except OSError as error:
        raise InputError(
            f"Cannot write {directory}: {error.strerror}. Choose another path."
        ) from None
