"""Find the manifest or the Parquet files at a location."""

from collections.abc import Iterator
from pathlib import Path

from tidetune.core.errors import InputError
from tidetune.storage.datasets.reader import MANIFEST
from tidetune.storage.datasets.split_names import find_path_splits
from tidetune.storage.stores import LocalStore, Store, open_store

_SUFFIXES = (".parquet", ".pq", ".parq")
# `shards-*` without a manifest is an incomplete dataset. `.*` and `_*` are temporary files.
_IGNORED_PREFIXES = (".", "_", "shards-")


def list_data_files(location: str) -> tuple[Store, list[str]]:
    """Return the store at `location` and its manifest key, or else its Parquet file keys."""
    if location.lower().endswith(_SUFFIXES) and not Path(location).is_dir():
        directory, _, name = location.rpartition("/")
        source = open_store(directory)
        if source.exists(name):
            return source, [name]
        if not source.list_sizes(name):  # Spark names its output directory `NAME.parquet`
            raise InputError(f"The Parquet file {location} is missing. Check the path.")
    source = open_store(location)
    if source.exists(MANIFEST):
        return source, [MANIFEST]
    if isinstance(source, LocalStore):
        keys = _list_local_files(source.root) if source.root.is_dir() else []
    else:
        keys = sorted(filter(_is_data_file, source.list_sizes()))
    if not keys:
        raise InputError(
            f"There is no dataset at {source.uri}: it has no {MANIFEST} and no Parquet files. "
            "Check the path, or make one with `tidetune data generate`."
        )
    return source, keys


def _is_data_file(key: str) -> bool:
    is_ignored = any(name.startswith(_IGNORED_PREFIXES) for name in key.split("/"))
    return key.lower().endswith(_SUFFIXES) and not is_ignored


def _list_local_files(root: Path) -> list[str]:
    """Follow symlinks, and list a file that has several paths once, by its real path if any."""
    real_root = root.resolve()
    try:
        targets = {
            path.relative_to(root).as_posix(): path.resolve() for path in _walk_directory(root, ())
        }
    except OSError as error:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.") from error
    key_by_target: dict[Path, str] = {}
    for key in sorted(
        targets, key=lambda key: (not find_path_splits(key), targets[key] != real_root / key, key)
    ):
        first_key = key_by_target.setdefault(targets[key], key)
        if find_path_splits(key) not in (frozenset(), find_path_splits(first_key)):
            raise InputError(
                f"In {root}, {first_key} and {key} are the same file in two splits, which would "
                "leak. Remove the symlink."
            )
    return sorted(key_by_target.values())


def _walk_directory(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    real_path = directory.resolve()
    if any(ancestor.is_relative_to(real_path) for ancestor in ancestors):  # a symlink loop
        return
    for path in directory.iterdir():
        if path.name.startswith(_IGNORED_PREFIXES):
            continue
        if path.is_dir():
            yield from _walk_directory(path, (*ancestors, real_path))
        elif not path.exists() and (_is_data_file(path.name) or not path.suffix):
            raise InputError(f"The symlink {path} is broken. Restore its target, or remove it.")
        elif _is_data_file(path.name):
            yield path
