"""Key-value blob stores, backed by a local directory or an S3 bucket."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from tidetune.core.errors import ConflictError, InputError, StorageError
from tidetune.core.utils.atomic_write import write_atomically

SHARED_STORE_HINT = "Use an s3:// URI, or a directory that every node mounts at the same path."


class Store(Protocol):
    """Keys are slash-separated paths. All methods are thread-safe."""

    uri: str

    def get(self, key: str) -> bytes:
        """Raise FileNotFoundError if `key` does not exist."""

    def exists(self, key: str) -> bool: ...

    def put(self, key: str, content: bytes, *, exclusive: bool = False) -> None:
        """Write atomically. With `exclusive`, raise ConflictError if `key` exists."""

    def move(self, source: str, destination: str) -> None:
        """Replace `destination` atomically, without transferring the content to this process.

        Raise FileNotFoundError if `source` does not exist.
        """

    def list_sizes(self, directory: str = "") -> dict[str, int]:
        """Return the size in bytes of every blob under `directory`, by key."""

    def list_directories(self, directory: str) -> list[str]:
        """Return the names of the immediate subdirectories of `directory`."""

    def delete(self, key: str) -> None:
        """Do nothing if `key` does not exist."""


def open_store(location: str | Path) -> Store:
    """Open a directory or `s3://bucket/prefix`. Nothing is created until the first write."""
    location = str(location)
    if location.lower().startswith("s3://"):
        from tidetune.storage.s3 import S3Store  # boto3 is slow to import

        return S3Store(location)
    if "://" in location:
        raise InputError(f"Cannot open {location}. Give a directory, or s3://bucket/prefix.")
    return LocalStore(Path(location).expanduser().absolute())


def check_writable(store: Store) -> None:
    """Write and delete a probe blob, so that a permission error is raised before any work."""
    probe = f".probe-{uuid.uuid4().hex}"
    if isinstance(store, LocalStore):  # probe the nearest existing ancestor; create nothing
        store = LocalStore(next(filter(os.path.exists, [store.root, *store.root.parents])))
    try:
        store.put(probe, b"probe")
        store.delete(probe)
    except StorageError as error:
        raise InputError(str(error)) from error


def delete_directory(store: Store, directory: str) -> None:
    for key in store.list_sizes(directory):
        store.delete(key)


class LocalStore:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.uri = str(root)

    def get(self, key: str) -> bytes:
        try:
            return (self.root / key).read_bytes()
        except FileNotFoundError, NotADirectoryError:
            raise FileNotFoundError(key) from None
        except OSError as error:
            raise StorageError(f"Cannot read {self.root / key}: {error.strerror}.") from error

    def exists(self, key: str) -> bool:
        return os.path.isfile(self.root / key)

    def put(self, key: str, content: bytes, *, exclusive: bool = False) -> None:
        path = self.root / key
        with _translate_write_errors(path):
            _write_with_parents(path, content, exclusive)

    def move(self, source: str, destination: str) -> None:
        if not self.exists(source):
            raise FileNotFoundError(source)
        with _translate_write_errors(self.root / destination):
            _move_with_parents(self.root / source, self.root / destination)
        self.delete(source)  # removes its empty parents

    def list_sizes(self, directory: str = "") -> dict[str, int]:
        sizes = {}
        for parent, _, names in os.walk(self.root / directory):
            for name in names:
                path = Path(parent, name)
                with suppress(FileNotFoundError):  # deleted concurrently by a running search
                    sizes[path.relative_to(self.root).as_posix()] = path.stat().st_size
        return sizes

    def list_directories(self, directory: str) -> list[str]:
        return sorted(path.name for path in (self.root / directory).glob("*/"))

    def delete(self, key: str) -> None:
        with _translate_write_errors(self.root / key):
            (self.root / key).unlink(missing_ok=True)
        # Remove empty parents, as S3 does. `rmdir` fails at the first non-empty directory.
        with suppress(OSError):
            for parent in Path(key).parents[:-1]:
                (self.root / parent).rmdir()


# A concurrent `delete` removes empty directories, possibly between `mkdir` and the write.
_retry_on_removed_parent = retry(
    retry=retry_if_exception_type((FileNotFoundError, FileExistsError)),
    stop=stop_after_attempt(100),
    reraise=True,
)


@_retry_on_removed_parent
def _move_with_parents(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.replace(destination)


@_retry_on_removed_parent
def _write_with_parents(path: Path, content: bytes, exclusive: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        write_atomically(path, content, exclusive=exclusive)
    except FileExistsError:
        raise ConflictError(f"{path} already exists.") from None


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror}. "
            "Choose a writable directory that has free space."
        ) from error


def get_search_directory(name: str) -> str:
    """Return the key prefix of all the files of search `name` in a store."""
    return f"searches/{name}"


def check_format_version(manifest: Mapping[str, Any], max_version: int, subject: str) -> None:
    if manifest["format_version"] > max_version:
        raise InputError(
            f"{subject} has format version {manifest['format_version']}, "
            f"and this tidetune reads up to {max_version}. Upgrade tidetune."
        )
