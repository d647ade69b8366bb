"""Write CSV and Parquet files atomically, escaping CSV cells against formula injection."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from tidetune.core.errors import InputError, StorageError
from tidetune.core.utils.atomic_write import reserve_temporary_path
from tidetune.core.utils.output_files import check_output_file
from tidetune.storage.stores import LocalStore, check_writable

# Some locales use semicolons or tabs as delimiters, so a cell can also start after either.
_FORMULA_START = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[=+\-@])""")


def escape_formula(value: Any) -> Any:
    """Prefix formula-like text in `value` with an apostrophe, so that it is not evaluated."""
    return _FORMULA_START.sub(r"\1'", value) if isinstance(value, str) else value


_WRITERS = {".csv": pyarrow.csv.CSVWriter, ".parquet": pq.ParquetWriter}


def check_table_file(path: Path, overwrite: bool, inputs: Iterable[str | Path] = ()) -> None:
    if path.suffix.lower() not in _WRITERS or os.path.isdir(path):
        raise InputError(f"Cannot write a table to {path}. Name a .csv or .parquet file.")
    check_output_file(path, overwrite, inputs=inputs)
    check_writable(LocalStore(path.parent))


def write_tables(path: Path, tables: Iterable[pa.Table]) -> None:
    """`tables` must yield at least one table, and all must have the same schema."""
    suffix = path.suffix.lower()
    try:
        with reserve_temporary_path(path) as temporary:
            with ExitStack() as stack:
                writer = None
                for table in map(_escape_table, tables) if suffix == ".csv" else tables:
                    if writer is None:
                        path.parent.mkdir(parents=True, exist_ok=True)
                        writer = stack.enter_context(_WRITERS[suffix](str(temporary), table.schema))
                    writer.write_table(table)
            temporary.replace(path)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error}. Choose another path.") from error


def _escape_table(table: pa.Table) -> pa.Table:
    return pa.table(
        list(_escape_columns(table)), names=list(map(escape_formula, table.column_names))
    )


def _escape_columns(table: pa.Table) -> Iterator[pa.Array]:
    for column in table.columns:
        if column.type == pa.string():
            encoded = column.combine_chunks().dictionary_encode()  # escape distinct values only
            texts = map(escape_formula, encoded.dictionary.to_pylist())
            column = pa.array(texts, pa.string()).take(encoded.indices)
        yield column
