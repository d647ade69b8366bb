"""Import Parquet files that have no manifest, or a table, as a dataset with fixed splits."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from tidetune.core.errors import InputError
from tidetune.storage.datasets.discovery import list_data_files as list_data_files
from tidetune.storage.datasets.legacy_splits import LEGACY_MODEL, compute_legacy_split_mask
from tidetune.storage.datasets.plain_data import (
    PlainData,
    fetch_files,
    open_files,
    open_table,
    translate_read_errors,
)
from tidetune.storage.datasets.reader import MANIFEST, Dataset, open_dataset
from tidetune.storage.datasets.row_hashes import hash_rows
from tidetune.storage.datasets.split_assignment import (
    PARTS,
    SPLITS,
    Assignment,
    add_group_column,
    assign_parts,
    find_group_column,
    read_given_splits,
)
from tidetune.storage.datasets.split_names import find_path_splits
from tidetune.storage.datasets.stratification import describe_missing_classes
from tidetune.storage.datasets.writer import DatasetExistsError, write_dataset
from tidetune.storage.stores import Store, open_store

_SPLIT_VERSION = 2
"""Increment when the same data would be split differently: it is part of the cache key."""
_MODEL_PREFIX = "parquet-"
"""A copy's `model` ends with its assignment's digest, so that every export records its split."""


def is_plain_model(model: str) -> bool:
    """Whether a dataset with this `model` is a copy of plain Parquet or of a table."""
    return model == LEGACY_MODEL or model.startswith(_MODEL_PREFIX)


def open_or_import_dataset(location: str, cache: Store) -> Dataset:
    """Open the dataset at `location`. Plain Parquet is split and copied into `cache` once."""
    source, keys = list_data_files(location)
    if keys == [MANIFEST]:
        return open_dataset(location)
    hasher = hashlib.sha256()
    with fetch_files(source, keys) as paths:
        for key, path in zip(keys, paths, strict=True):
            with translate_read_errors(f"{source.uri}/{key}"), path.open("rb") as file:
                hasher.update(key.encode() + hashlib.file_digest(file, "sha256").digest())
        return _import_once(lambda: open_files(source, keys, paths), hasher.hexdigest(), cache)


def import_table(table: object, store: Store) -> str:
    """Split a DataFrame or an Arrow table, store it once by content, and return the dataset URI."""
    data = open_table(table)
    (file,) = data.files
    (rows,) = file.iter_batches(file.column_names)
    header = repr((rows.column_names, rows.schema.types, file.provenance)).encode()
    digest = hashlib.sha256(header + hash_rows(rows).tobytes()).hexdigest()
    return _import_once(lambda: data, digest, store).uri


def has_provenance(location: str) -> bool:
    """Whether `location` has an `info` to validate: in a manifest, or in its first file."""
    source, keys = list_data_files(location)
    if keys == [MANIFEST]:
        return True
    with fetch_files(source, keys[:1]) as paths:
        return open_files(source, keys[:1], paths).files[0].provenance is not None


def compute_split_mask(data: PlainData, split: str, trained_model: str, force: bool) -> np.ndarray:
    """Return which rows are in `split`. `trained_model` is the training dataset's `model`."""
    data.check_same_columns()
    if trained_model == LEGACY_MODEL:
        return compute_legacy_split_mask(data, split)
    if (given_splits := read_given_splits(data)) is not None:
        return given_splits == SPLITS.index(split)
    assignment = assign_parts(data, None)
    if trained_model != _MODEL_PREFIX + assignment.digest:
        if len(names := find_path_splits(data.files[0].key)) == 1:  # one split of a larger set
            return np.full(len(assignment.parts), split in names)
        if is_plain_model(trained_model) and not force:
            raise InputError(
                f"The groups or labels of {data.location} differ from the training data's, so "
                f"its {split} split would not be the search's. Give the data that the search "
                "ran on, omit --split, or pass --force to split it anew."
            )
    return assignment.get_split_mask(split)


def _import_once(open_data: Callable[[], PlainData], digest: str, cache: Store) -> Dataset:
    uri = f"{cache.uri}/datasets/parquet-v{_SPLIT_VERSION}-{digest[:16]}"
    if not open_store(uri).exists(MANIFEST):
        data = open_data()
        data.check_same_columns()
        given_splits = read_given_splits(data)
        if given_splits is not None:
            _check_all_splits_given(data, given_splits)
        assignment = assign_parts(data, given_splits)
        _check_classes(data, assignment)
        with suppress(DatasetExistsError):  # a concurrent search imported the same data
            tables = _iter_part_tables(data, assignment)
            write_dataset(uri, _MODEL_PREFIX + assignment.digest, tables, _get_common_info(data))
    return open_dataset(uri)


def _check_all_splits_given(data: PlainData, splits: np.ndarray) -> None:
    for index in np.flatnonzero(np.bincount(splits, minlength=len(SPLITS)) == 0):
        raise InputError(
            f"The {SPLITS[index]} split would be empty: no row of {data.location} is assigned to "
            "it by a file path or a `split` column. Name train, validation and test, or no split."
        )


def _check_classes(data: PlainData, assignment: Assignment) -> None:
    """Reject a held-out part with a single class. One-class training data is legitimate."""
    for part, message in describe_missing_classes(assignment.classes_by_part).items():
        if part != "train" and len(assignment.classes_by_part[part]) == 1:
            raise InputError(
                f"{message} With a single class it cannot compare models. Each class of "
                f"{data.location} needs 4 groups: 1 for train, 2 for validation and 1 for test. "
                "Add groups of that class."
            )


def _get_common_info(data: PlainData) -> dict[str, Any]:
    """Return the `info` of the dataset that the files were copied from, if any."""
    sources = [(file.uri, file.provenance.info) for file in data.files if file.provenance]
    for uri, info in sources[1:]:
        first_uri, expected = sources[0]
        for key in sorted(info.keys() & expected.keys()):
            if info[key] != expected[key]:
                raise InputError(
                    f"{uri} was written with {key}={info[key]!r}, and {first_uri} with "
                    f"{key}={expected[key]!r}. Give files that were written with the same info."
                )
    return {key: value for _, info in sources for key, value in info.items()}


def _iter_part_tables(data: PlainData, assignment: Assignment) -> Iterator[tuple[str, pa.Table]]:
    start, group_column = 0, find_group_column(data)
    for file in data.files:
        for rows in file.iter_batches(data.files[0].column_names):
            window = slice(start, start := start + len(rows))
            rows = add_group_column(rows, group_column, assignment.first_rows[window])
            for index in np.unique(assignment.parts[window]):
                yield PARTS[index], rows.filter(assignment.parts[window] == index)
