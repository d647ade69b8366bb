"""Read Parquet files without a manifest, or an in-memory table, as batches of one schema."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from pyarrow.fs import LocalFileSystem

from tidetune.core.errors import InputError
from tidetune.storage.datasets.reader import MANIFEST, Provenance, read_manifest, read_provenance
from tidetune.storage.stores import LocalStore, Store, open_store

_BATCH_BYTES, _MAX_BATCH_ROWS = 8 * 2**20, 65_536
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_VIEW_TYPES = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


@dataclass(frozen=True)
class PlainFile:
    key: str
    uri: str
    column_names: list[str]
    row_count: int
    provenance: Provenance | None
    iter_batches: Callable[[Sequence[str]], Iterator[pa.Table]]
    """Yields the given columns, in row order."""


@dataclass(frozen=True)
class PlainData:
    location: str
    files: list[PlainFile]

    def find_column(self, aliases: Sequence[str]) -> str | None:
        """Return the column for the first of `aliases` present, ignoring case and punctuation."""
        names = self.files[0].column_names
        by_alias = {re.sub(r"[\W_]", "", name.lower()): name for name in names}
        by_alias |= {name: name for name in names}
        return next((by_alias[alias] for alias in aliases if alias in by_alias), None)

    def check_same_columns(self) -> None:
        first = self.files[0]
        for file in self.files:
            if set(file.column_names) != set(first.column_names):
                raise InputError(
                    f"{file.uri} has the columns {file.column_names}, but {first.key} has "
                    f"{first.column_names}. Give every file the same columns."
                )


def open_table(source: Any) -> PlainData:
    """Open any table with the Arrow stream interface, such as a pandas or Polars DataFrame."""
    if not hasattr(source, "__arrow_c_stream__"):
        raise InputError(
            f"`data` has the type {type(source).__name__}. "
            "Give a path, a pandas or Polars DataFrame, or an Arrow table."
        )
    try:
        table = pa.RecordBatchReader.from_stream(source).read_all()
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise InputError(
            f"Cannot convert the {type(source).__name__} to an Arrow table ({error}). "
            "Give a table whose columns each have a unique name and one type."
        ) from error
    provenance, schema = read_provenance(table.schema), _normalize_schema(table.schema, "the table")
    table = table.select(schema.names).cast(schema)
    file = PlainFile(
        "", "the table", schema.names, len(table), provenance, lambda n: iter([table.select(n)])
    )
    return PlainData(file.uri, [file])


@contextmanager
def fetch_files(source: Store, keys: Sequence[str]) -> Iterator[list[Path]]:
    """Yield a local path per key. Remote files are downloaded once, for all passes over them."""
    if isinstance(source, LocalStore):
        yield [source.root / key for key in keys]
        return
    with TemporaryDirectory() as directory:
        paths = [Path(directory, str(index)) for index in range(len(keys))]
        for key, path in zip(keys, paths, strict=True):
            with translate_read_errors(f"{source.uri}/{key}"):
                source.download(key, path)  # type: ignore[attr-defined]
        yield paths


def open_files(source: Store, keys: Sequence[str], paths: Sequence[Path]) -> PlainData:
    """Open the local `paths` of `keys`, with promoted column types and Hive partition columns."""
    uris, fragments, schemas = [f"{source.uri}/{key}" for key in keys], [], []
    for uri, path in zip(uris, paths, strict=True):
        with translate_read_errors(uri):
            fragments.append(ds.ParquetFileFormat().make_fragment(str(path), LocalFileSystem()))
            schemas.append(_normalize_schema(fragments[-1].physical_schema, uri))
    promoted = _promote_schemas(schemas, uris)
    files = []
    for key, uri, fragment, schema, partition in zip(
        keys, uris, fragments, schemas, _parse_partitions(keys), strict=True
    ):
        constants = {name: value for name, value in partition.items() if name not in schema.names}
        files.append(
            PlainFile(
                key,
                uri,
                [name for name in promoted.names if name in schema.names] + list(constants),
                fragment.metadata.num_rows,
                read_provenance(fragment.physical_schema) or _read_parent_provenance(uri),
                partial(_iter_fragment_batches, fragment, uri, promoted, constants),
            )
        )
    return PlainData(uris[0] if len(uris) == 1 else source.uri, files)


@contextmanager
def translate_read_errors(uri: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"The Parquet file {uri} is missing.") from None
    except PermissionError:
        raise InputError(f"Cannot read {uri}: permission denied.") from None
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"{uri} is truncated, or is not Parquet like the others ({error}). Write it again."
        ) from error


def _normalize_schema(schema: pa.Schema, uri: str) -> pa.Schema:
    """Drop metadata and pandas' unnamed index, and replace view types, which lack kernels."""
    if duplicates := [name for name in schema.names if len(schema.get_all_field_indices(name)) > 1]:
        raise InputError(f"{uri} has more than one column {duplicates[0]!r}. Rename one.")
    return pa.schema(
        (field.name, _replace_view_type(field.type))
        for field in schema
        if not _PANDAS_INDEX.fullmatch(field.name)
    )


def _replace_view_type(dtype: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(dtype):  # an int8 index overflows when dictionaries are merged
        return pa.dictionary(pa.int32(), _replace_view_type(dtype.value_type))
    return dtype if isinstance(dtype, pa.BaseExtensionType) else _VIEW_TYPES.get(dtype, dtype)


def _promote_schemas(schemas: Sequence[pa.Schema], uris: Sequence[str]) -> pa.Schema:
    promoted = schemas[0]
    for schema, uri in zip(schemas, uris, strict=True):
        if schema == promoted:
            continue
        try:
            decoded = [_decode_dictionaries(promoted), _decode_dictionaries(schema)]
            promoted = pa.unify_schemas(decoded, promote_options="permissive")
        except pa.ArrowException as error:
            raise InputError(
                f"{uri} has a column type that conflicts with {uris[0]} or another file "
                f"({error}). Write the column with one type."
            ) from error
    return promoted


def _decode_dictionaries(schema: pa.Schema) -> pa.Schema:
    return pa.schema(
        field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field
        for field in schema
    )


def _parse_partitions(keys: Sequence[str]) -> list[dict[str, pa.Scalar]]:
    """Return each file's Hive partition values: int32 where all parse as such, as Arrow infers."""
    # Arrow's own discovery needs the original paths, and ignores `group_id=7.parquet`.
    stems = [key.rpartition(".")[0] for key in keys]
    names = [[unquote(name) for name in re.findall(r"(?:^|/)([^/=]+)=", stem)] for stem in stems]
    schema = pa.schema({name: pa.string() for file_names in names for name in file_names})
    partitioning = ds.HivePartitioning(schema)
    values = [ds.get_partition_keys(partitioning.parse(f"{stem}/file")) for stem in stems]
    columns = {name: pa.array([v.get(name) for v in values], pa.string()) for name in schema.names}
    for name, column in columns.items():
        try:
            columns[name] = column.cast(pa.int32())
        except pa.ArrowInvalid:
            continue
    return [{name: columns[name][index] for name in row} for index, row in enumerate(names)]


def _read_parent_provenance(uri: str) -> Provenance | None:
    """Shards that 0.2.0 wrote have no provenance, but may still be in their dataset's directory."""
    match = re.fullmatch(r"(.+)/shards-[^/]+/[^/]+", uri)
    if match and (store := open_store(match[1])).exists(MANIFEST):
        dataset = read_manifest(store)
        return Provenance(dataset.model, dataset.info)
    return None


def _iter_fragment_batches(
    fragment: ds.ParquetFileFragment,
    uri: str,
    schema: pa.Schema,
    constants: dict[str, pa.Scalar],
    column_names: Sequence[str],
) -> Iterator[pa.Table]:
    metadata = fragment.metadata
    size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    batch_rows = min(_MAX_BATCH_ROWS, max(1, _BATCH_BYTES * metadata.num_rows // (size or 1)))
    stored = pa.schema(schema.field(name) for name in column_names if name not in constants)
    # `fragment.to_batches` decodes ahead of a slow consumer without a limit, whatever its options.
    with (
        translate_read_errors(uri),
        pq.ParquetFile(fragment.path, buffer_size=2**16, pre_buffer=False) as file,
    ):
        for batch in file.iter_batches(batch_rows, columns=stored.names, use_threads=False):
            yield pa.table(
                {
                    name: pa.repeat(constants[name], batch.num_rows)
                    if name in constants
                    else batch[name].cast(stored.field(name).type)
                    for name in column_names
                }
            )
