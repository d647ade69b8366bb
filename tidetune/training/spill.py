"""Stores decoded shards in a locked directory on a node's local disk, and memory-maps them."""

import errno
import hashlib
import json
import mmap
import os
import shutil
import tempfile
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil

from tidetune.core.utils.locked_directories import (
    lock_directory,
    remove_directory,
    remove_unlocked_directories,
)

Arrays = dict[str, np.ndarray]
View = tuple[tuple[str, Any], ...]
"""The values of a task's `view_settings`."""
CacheKey = tuple[str, View | None]
"""A shard's key and its view, which is None for the result of `Task.decode`."""

DIRECTORY_VARIABLE = "TIDETUNE_SPILL_DIR"
_PREFIX = "tidetune-spill-"
_MEMORY_FILESYSTEMS = ("tmpfs", "ramfs", "devtmpfs")
_RESERVED_FRACTION, _MAX_RESERVED_BYTES = 0.05, 10**10
_ALIGNMENT = 64


class SpillDirectory:
    """One search's spill files. Pickled copies on the same node share one directory."""

    def __init__(self, name: str | None = None) -> None:
        self._name = name or f"{_PREFIX}{uuid.uuid4().hex}"
        self._locked_path: Path | None = None
        self.error: str | None = None
        """A message for the user about the first write that failed in this process."""

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return SpillDirectory, (self._name,)

    def exists(self) -> bool:
        return any(os.path.isdir(parent / self._name) for parent in _list_parent_directories())

    def read_arrays(self, key: CacheKey) -> Arrays | None:
        """Return read-only, memory-mapped arrays, or None if `key` is not on this node's disk."""
        if not self._locked_path and not self.exists():
            return None
        try:
            path = self._get_path(key)
            os.utime(path.parent)  # for LRU eviction
            return _map_file(path)
        except OSError:
            return None

    def write_arrays(self, key: CacheKey, arrays: Arrays) -> None:
        """Write atomically. A failure only sets `error`, since the arrays can be recomputed."""
        try:
            path = self._get_path(key)
            if path.exists():
                return
            size = count_bytes(arrays)
            if not path.parent.exists() or _count_free_bytes(path.parent) < size:
                path.parent.mkdir(0o700, exist_ok=True)
                _evict_views(path.parent, size)
            if _count_free_bytes(path.parent) < size:
                raise OSError(errno.ENOSPC, "the disk is nearly full", str(path.parents[2]))
            with tempfile.NamedTemporaryFile(dir=path.parent, delete_on_close=False) as file:
                _write_file(file, arrays)
                file.close()
                os.replace(file.name, path)
        except OSError as error:
            self.error = self.error or (
                "The decoded data exceeds `resources.memory` and cannot be spilled to "
                f"{error.filename or self._locked_path}: {error.strerror}. Shards will be decoded "
                "again in every epoch, which is slower but gives the same results. Raise "
                f"`resources.memory`, or set {DIRECTORY_VARIABLE} to a local disk with free space."
            )

    def remove(self) -> None:
        """Delete this node's files. Arrays that are already mapped stay valid."""
        for parent in _list_parent_directories():
            remove_directory(parent / self._name)

    def _get_path(self, key: CacheKey) -> Path:
        if not self._locked_path:
            path = _select_parent_directory() / self._name
            weakref.finalize(self, os.close, lock_directory(path)).atexit = False
            self._locked_path = path
        shard_key, view = key
        subdirectory = "decoded" if view is None else f"view-{_hash_text(repr(view))}"
        return self._locked_path / subdirectory / _hash_text(shard_key)


def count_bytes(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())


def remove_stale_directories() -> None:
    """Delete this user's spill directories that no live process uses."""
    for parent in _list_parent_directories():
        remove_unlocked_directories(parent, _PREFIX)


def _hash_text(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def _list_parent_directories() -> list[Path]:
    if configured := os.environ.get(DIRECTORY_VARIABLE):
        return [Path(configured).expanduser().absolute()]
    return [Path(tempfile.gettempdir()), Path("/var/tmp")]


def _select_parent_directory() -> Path:
    """Skip memory-backed filesystems, where spilling would exceed `resources.memory`."""
    filesystems = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(True)}
    candidates = _list_parent_directories()
    for candidate in candidates:
        path = candidate.resolve()
        mount = next((parent for parent in (path, *path.parents) if parent in filesystems), None)
        if not mount or filesystems[mount] not in _MEMORY_FILESYSTEMS:
            return candidate
    raise OSError(errno.EINVAL, "it is in memory (tmpfs), not on a disk", str(candidates[0]))


def _count_free_bytes(directory: Path) -> float:
    """Exclude a reserve for the record, checkpoints and other programs."""
    usage = shutil.disk_usage(directory)
    return usage.free - min(_RESERVED_FRACTION * usage.total, _MAX_RESERVED_BYTES)


def _evict_views(current: Path, required_bytes: int) -> None:
    """Delete views other than `current`, least recently used first, until `required_bytes` fit and
    they take at most half of the available space. A search space can have hundreds of views."""
    views = []
    for directory in set(current.parent.glob("view-*")) - {current}:
        with suppress(FileNotFoundError):  # another process is writing or evicting it
            size = sum(file.stat().st_size for file in directory.iterdir())
            views.append((directory.stat().st_mtime_ns, size, directory))
    total_bytes = sum(size for _, size, _ in views)
    for _, size, directory in sorted(views):
        if _count_free_bytes(current) >= max(required_bytes, total_bytes):
            break
        shutil.rmtree(directory, ignore_errors=True)
        total_bytes -= size


def _write_file(file: IO[bytes], arrays: Arrays) -> None:
    """Write the aligned arrays, then a line of JSON that indexes them.

    Uses `write`, which raises on a full disk. Writing through a mapping would cause SIGBUS.
    """
    index = {}
    for name, array in arrays.items():
        # Preserve Fortran order, which determines the rounding of NumPy's reductions.
        is_fortran = np.isfortran(array)
        file.write(bytes(-file.tell() % _ALIGNMENT))
        index[name] = {
            "shape": array.shape,
            "dtype": array.dtype.str,
            "offset": file.tell(),
            "order": "F" if is_fortran else "C",
        }
        file.write(array.ravel("F" if is_fortran else "C").view(np.uint8).data)
    file.write(b"\n" + json.dumps(index).encode())


def _map_file(path: Path) -> Arrays:
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
    memory.madvise(mmap.MADV_WILLNEED)  # start readahead if the page cache has evicted it
    index = json.loads(memory[memory.rfind(b"\n") :])
    return {name: np.ndarray(buffer=memory, **layout) for name, layout in index.items()}
