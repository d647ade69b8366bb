"""Read AIS reports from CSV and Parquet."""

import io
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from tidetune.core.errors import InputError
from tidetune.maritime.ais.cells import normalize_vessel_ids, parse_numeric_field
from tidetune.maritime.ais.columns import AIS_SCHEMA, REQUIRED_FIELDS
from tidetune.maritime.ais.reports import NOT_A_VESSEL, NUMERIC_FIELDS, ReportBatch
from tidetune.maritime.io import cells
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.files import Source
from tidetune.maritime.io.headers import ColumnMapping, find_header, split_line
from tidetune.maritime.io.timestamps.parser import join_date_and_time

_PARQUET_BATCH_SIZE = 200_000

Chunk = dict[str, pa.Array]


@dataclass
class ChunkedTable:
    name: str
    mapping: ColumnMapping
    chunks: Iterator[Chunk]


def open_parquet(source: Source, overrides: Mapping[str, str], max_rows: int) -> ChunkedTable:
    def build_corrupt_error(error: Exception) -> InputError:
        return InputError(
            f"{source.name} is not a readable Parquet file ({str(error)[:120]}). Copy it again."
        )

    def iter_chunks() -> Iterator[Chunk]:
        columns = {field: mapping.header[index] for field, index in mapping.indices.items()}
        try:
            for rows in file.iter_batches(
                _PARQUET_BATCH_SIZE, columns=sorted(set(columns.values()))
            ):
                yield {field: _normalize_column_type(rows[name]) for field, name in columns.items()}
        except (pa.ArrowException, OSError) as error:
            raise build_corrupt_error(error) from error

    content = source.open_seekable()
    try:
        file = pyarrow.parquet.ParquetFile(content)
    except (pa.ArrowException, OSError) as error:
        raise build_corrupt_error(error) from error
    if file.metadata.num_rows > max_rows:
        raise InputError(f"{source.name} has more rows than the limit of {max_rows:,}. Split it.")
    mapping = AIS_SCHEMA.match_header(file.schema_arrow.names, overrides)
    mapping.validate_columns(source.name)
    return ChunkedTable(source.name, mapping, iter_chunks())


def _normalize_column_type(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if cells.is_numeric(column) or pa.types.is_timestamp(column.type):
        return column
    return column.cast(pa.string())


def open_csv(
    name: str,
    first_block: str,
    remaining_blocks: Iterator[str],
    overrides: Mapping[str, str],
    diagnostics: Diagnostics,
) -> ChunkedTable:
    _, delimiter, mapping, body = find_header(name, first_block, AIS_SCHEMA, overrides)

    def iter_chunks() -> Iterator[Chunk]:
        yield _parse_block(body, delimiter, mapping, diagnostics)
        for block in remaining_blocks:
            yield _parse_block(block, delimiter, mapping, diagnostics)

    return ChunkedTable(name, mapping, iter_chunks())


def _parse_block(
    block: str, delimiter: str, mapping: ColumnMapping, diagnostics: Diagnostics
) -> Chunk:
    names = [str(index) for index in range(len(mapping.header))]
    included_columns = sorted({str(index) for index in mapping.indices.values()})
    content = block.encode()
    try:
        table = pyarrow.csv.read_csv(
            io.BytesIO(content),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(content) + 1),
            pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                include_columns=included_columns,
                column_types=dict.fromkeys(included_columns, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowInvalid:
        return _parse_ragged_block(block, delimiter, mapping, diagnostics)
    if len(table) < block.count("\n"):  # an unbalanced quote merged the following lines
        return _parse_ragged_block(block, delimiter, mapping, diagnostics)
    return {field: table[str(index)].combine_chunks() for field, index in mapping.indices.items()}


def _parse_ragged_block(
    block: str, delimiter: str, mapping: ColumnMapping, diagnostics: Diagnostics
) -> Chunk:
    """Parse `block` line by line, so that a malformed line drops only that line."""
    width = len(mapping.header)
    min_width = 1 + max(
        mapping.indices[field] for field in REQUIRED_FIELDS
    )  # trailing blanks are optional
    lines = deque(block.split("\n"))
    rows = []
    while lines:
        line = lines.popleft()
        row = split_line(line, delimiter)
        if line.count('"') % 2 and lines and lines[0].count('"') % 2:
            joined = split_line(f"{line} {lines[0]}", delimiter)
            if len(joined) == width and len(split_line(lines[0], delimiter)) < width:
                row = joined  # a quoted cell that contains a newline
                lines.popleft()
        if not any(map(str.strip, row)) or line.startswith("#"):
            continue
        is_truncated = len(row) < (min_width if lines else width)
        if is_truncated or any(map(str.strip, row[width:])):
            diagnostics.count_dropped("lines that do not fit the header", 1)
        else:
            rows.append(row + [""] * (width - len(row)))
    return {
        field: pa.array([row[index] or None for row in rows], pa.string())
        for field, index in mapping.indices.items()
    }


def iter_table_batches(table: ChunkedTable, diagnostics: Diagnostics) -> Iterator[ReportBatch]:
    invalid_counts: Counter[str] = Counter()
    valid_counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    normalize_ids = partial(
        normalize_vessel_ids,
        name=table.name,
        is_mmsi="mmsi" in table.mapping.get_column_key("vessel"),
    )
    for chunk in _filter_vessel_rows(table.chunks, table.mapping, diagnostics):
        fields = {}
        for field in chunk.keys() & set(NUMERIC_FIELDS):
            values, invalid_cells = parse_numeric_field(chunk[field], field)
            fields[field] = values * table.mapping.get_scale(field)
            valid_counts[field] += int(np.isfinite(values).sum())
            if len(invalid_cells):
                invalid_counts[field] += len(invalid_cells)
                examples.setdefault(field, invalid_cells[0].as_py()[:40])
        vessels = cells.map_distinct(chunk["vessel"], normalize_ids)
        times = join_date_and_time(chunk["time"], chunk.get("date"))
        recording = chunk["recording"].cast(pa.string()) if "recording" in chunk else None
        yield ReportBatch(vessels, times, fields, np.ones(len(vessels), bool), recording)
    for field, count in sorted(invalid_counts.items()):
        column_name = table.mapping.header[table.mapping.indices[field]]
        problem = f"{count:,} values of {column_name} are not numbers, such as {examples[field]!r}"
        if count > valid_counts[field]:
            raise InputError(
                f"In {table.name}, {problem}. Use numeric values, "
                f"or select the column with --column {field}=NAME."
            )
        diagnostics.add_note(f"In {table.name}, {problem}. They are read as unknown.")


def _filter_vessel_rows(
    chunks: Iterable[Chunk], mapping: ColumnMapping, diagnostics: Diagnostics
) -> Iterator[Chunk]:
    """Filter out empty rows, repeated headers of concatenated files, and non-vessel stations."""
    for chunk in chunks:
        keep = np.any(
            [cells.to_mask(chunk[field].is_valid()) for field in ("vessel", "lat")], axis=0
        )
        if pa.types.is_string(chunk["lat"].type):
            keep &= ~cells.to_mask(pc.equal(chunk["lat"], mapping.header[mapping.indices["lat"]]))
        if "station" in chunk:
            match_non_vessel = partial(
                pc.match_substring_regex, pattern="(?i)base|aton|sar|rescue|overboard|beacon"
            )
            is_non_vessel = keep & cells.to_mask(
                cells.map_distinct(chunk["station"], match_non_vessel)
            )
            diagnostics.count_dropped(NOT_A_VESSEL, is_non_vessel.sum())
            keep &= ~is_non_vessel
        if keep.any():
            yield (chunk if keep.all() else {field: chunk[field].filter(keep) for field in chunk})
