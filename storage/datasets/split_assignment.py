"""Assign the rows of plain data to groups, and the groups to the parts of a dataset."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tidetune.core.errors import InputError
from tidetune.core.splits import SPLIT_BY_PART, SPLIT_PARTS
from tidetune.storage.datasets.plain_data import PlainData
from tidetune.storage.datasets.row_hashes import hash_rows
from tidetune.storage.datasets.split_names import parse_split_name, resolve_file_splits
from tidetune.storage.datasets.stratification import MAX_CLASS_COUNT, stratify_groups

PARTS = ("train", "rank", "test", "confirm")
"""In priority order, for a class with too few groups for all parts."""
SPLITS = tuple(SPLIT_PARTS)
_FRACTIONS = np.array([0.7, 0.075, 0.15, 0.075])
_GROUP_ALIASES = ("group", "groupid")
_VESSEL_ALIASES = (
    *("mmsi", "vesselmmsi", "shipmmsi", "sourcemmsi", "ssvid", "vesselid", "shipid"),
    *("imo", "imonumber", "vessel", "vesselname", "shipname"),
)
_LABEL_ALIASES = ("label", "labels", "class", "target", "y")
# A label with more classes than both limits allow is a regression target.
_MIN_CLASS_LIMIT, _MIN_ROWS_PER_CLASS = 20, 10


@dataclass(frozen=True)
class Assignment:
    parts: np.ndarray
    """Each row's index into PARTS."""
    first_rows: np.ndarray
    """For each row, the index of the first row of its group."""
    classes_by_part: dict[str, list[str]]
    digest: str
    """Identifies the groups and their parts, independent of the row order."""

    def get_split_mask(self, split: str) -> np.ndarray:
        return np.array([SPLIT_BY_PART[part] == split for part in PARTS])[self.parts]


def find_group_column(data: PlainData) -> str | None:
    return data.find_column(_GROUP_ALIASES + _VESSEL_ALIASES)


def add_group_column(rows: pa.Table, column: str | None, row_numbers: np.ndarray) -> pa.Table:
    """Add `group` from `column`. A row without a value there is named by `row_numbers`."""
    if "group" in rows.column_names:
        return rows
    groups = pa.array(row_numbers)
    if column and column in rows.column_names:
        fallback = pc.binary_join_element_wise("row ", groups.cast(pa.string()), "")
        groups = pc.coalesce(_format_keys(rows, column), fallback)
    return rows.append_column("group", groups)


def read_given_splits(data: PlainData) -> np.ndarray | None:
    """Return each row's index into SPLITS, from the `split` column or else the file paths."""
    if column := data.find_column(["split"]):
        chunks = [np.empty(0, np.int8)]
        for file in data.files:
            for rows in file.iter_batches([column]):
                values = _format_values(rows, column)
                names = values.unique()
                splits = [SPLITS.index(parse_split_name(n, file.uri)) for n in names.to_pylist()]
                chunks.append(np.array(splits, np.int8)[pc.index_in(values, names).to_numpy()])
        return np.concatenate(chunks)
    file_splits = resolve_file_splits([file.key for file in data.files], data.location)
    if file_splits is None:
        return None
    row_counts = [file.row_count for file in data.files]
    return np.repeat([SPLITS.index(split) for split in file_splits], row_counts).astype(np.int8)


def assign_parts(data: PlainData, given_splits: np.ndarray | None) -> Assignment:
    """Keep `given_splits` and halve validation, or else split 70/15/15. Stratify by the label."""
    if not any(file.row_count for file in data.files):
        raise InputError(f"There are no rows in {data.location}. Give data with rows.")
    keys = np.concatenate(list(_iter_group_hashes(data)))
    if given_splits is not None and _is_discrete(data):
        keys += given_splits.astype(np.uint64)
    keys, first_rows, groups = np.unique(keys, return_index=True, return_inverse=True)
    members = _find_class_members(data, groups)
    if given_splits is None:
        parts = stratify_groups(len(keys), list(members.values()), _FRACTIONS)
    else:
        _check_disjoint_splits(data, given_splits, first_rows[groups])
        parts = _halve_validation(given_splits[first_rows], list(members.values()))
    classes_by_part = {
        part: [name for name, indices in members.items() if (parts[indices] == index).any()]
        for index, part in enumerate(PARTS)
    }
    digest = hashlib.sha256(keys.tobytes() + parts.tobytes()).hexdigest()[:12]
    return Assignment(parts[groups], first_rows[groups], classes_by_part, digest)


def _halve_validation(splits: np.ndarray, class_members: list[np.ndarray]) -> np.ndarray:
    parts = np.array([PARTS.index(SPLIT_PARTS[split][0]) for split in SPLITS], np.int8)[splits]
    is_validation = splits == SPLITS.index("validation")
    indices = is_validation.cumsum() - 1
    members = [indices[groups[is_validation[groups]]] for groups in class_members]
    halves = stratify_groups(int(is_validation.sum()), members, np.array([0.5, 0.5]))
    parts[is_validation] = np.where(halves, PARTS.index("confirm"), PARTS.index("rank"))
    return parts


def _iter_batches(data: PlainData, column_names: list[str]) -> Iterator[pa.Table]:
    return (rows for file in data.files for rows in file.iter_batches(column_names))


def _format_values(rows: pa.Table, column: str) -> pa.ChunkedArray:
    try:
        return rows[column].cast(pa.string())
    except pa.ArrowException as error:
        raise InputError(
            f"The column {column!r} has the type {rows[column].type}. Use text or integers."
        ) from error


def _format_keys(rows: pa.Table, column: str) -> pa.ChunkedArray:
    """pandas stores integers as floats if one is missing, and may store NaN instead of null."""
    keys = _format_values(rows, column)
    return pc.if_else(pc.is_null(rows[column], nan_is_null=True), None, keys)


def _iter_group_hashes(data: PlainData) -> Iterator[np.ndarray]:
    """Hash the group or vessel, or else the whole row, so that duplicate rows share a group."""
    column, split_column = find_group_column(data), data.find_column(["split"])
    if column and column == data.find_column(_GROUP_ALIASES):
        for rows in _iter_batches(data, [column]):
            if (keys := _format_keys(rows, column)).null_count:
                raise InputError(
                    f"The column {column!r} of {data.location} has nulls. Give every row a group."
                )
            yield _hash_keys(keys)
        return
    names = [name for name in data.files[0].column_names if name != split_column]
    for rows in _iter_batches(data, names or data.files[0].column_names):
        if column is None:
            yield hash_rows(rows)
            continue
        keys = _format_keys(rows, column)
        hashes = _hash_keys(keys)
        hashes[keys.is_null().to_numpy()] = hash_rows(rows.filter(keys.is_null()))
        yield hashes


def _hash_keys(keys: pa.ChunkedArray) -> np.ndarray:
    distinct = keys.unique()
    return hash_rows(pa.table({"key": distinct}))[pc.index_in(keys, distinct).to_numpy()]


def _is_discrete(data: PlainData) -> bool:
    """Whether rows have only integers and text and no key, so that equal rows occur by chance."""
    schema = next(_iter_batches(data, data.files[0].column_names)).schema
    checks = (pa.types.is_floating, pa.types.is_nested, pa.types.is_binary, pa.types.is_timestamp)
    checks += (pa.types.is_large_binary,)  # type: ignore[assignment]
    return not find_group_column(data) and not any(c(t) for t in schema.types for c in checks)


def _find_class_members(data: PlainData, groups: np.ndarray) -> dict[str, np.ndarray]:
    """Return the group indices of each class, or {} if there is no categorical label."""
    if (column := data.find_column(_LABEL_ALIASES)) is None:
        return {}
    limit = min(MAX_CLASS_COUNT, max(_MIN_CLASS_LIMIT, len(groups) // _MIN_ROWS_PER_CLASS))
    codes: dict[str | None, int] = {}
    chunks = []
    for rows in _iter_batches(data, [column]):
        if not _is_categorical(rows[column]):
            return {}
        labels = _format_keys(rows, column)
        names = labels.unique()
        name_codes = [codes.setdefault(name, len(codes)) for name in names.to_pylist()]
        if len(codes) > limit:
            return {}
        chunks.append(np.array(name_codes, np.int16)[pc.index_in(labels, names).to_numpy()])
    row_codes = np.concatenate(chunks)
    return {n: np.unique(groups[row_codes == codes[n]]) for n in sorted(filter(None, codes))}


def _is_categorical(labels: pa.ChunkedArray) -> bool:
    if pa.types.is_floating(labels.type):
        values = labels.to_numpy()
        return np.array_equal(values, values.round(), equal_nan=True)
    return not pa.types.is_nested(labels.type) and "binary" not in str(labels.type)


def _check_disjoint_splits(data: PlainData, splits: np.ndarray, first_rows: np.ndarray) -> None:
    leaked = np.flatnonzero(splits != splits[first_rows])
    if not len(leaked):
        return
    index, column = int(leaked[0]), find_group_column(data)
    names = f"{SPLITS[splits[first_rows[index]]]} and {SPLITS[splits[index]]}"
    for file in data.files:
        if index < file.row_count:
            break
        index -= file.row_count
    subject, fix = f"Row {index} of {file.uri} has duplicates", "Remove the duplicates"
    if column:
        key = pa.concat_tables(file.iter_batches([column]))[column][index].as_py()
        subject = f"The {column} {key!r} (row {index} of {file.uri}) is"
        fix = f"Keep each {column} within one split"
    if not data.find_column(_GROUP_ALIASES):
        fix += ", or add a `group` column that identifies the related rows"
    raise InputError(
        f"{subject} in the splits {names}, which would leak ({len(leaked):,} rows in total). {fix}."
    )
