"""In-memory CSV tables: gauge records, manifests, labels and bounding boxes."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tidetune.core.errors import InputError
from tidetune.maritime.io.cells import normalize_text, parse_numbers, to_mask, trim_cells
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.files import Source, list_files, open_sources, wrap_read_errors
from tidetune.maritime.io.headers import ColumnMapping, ColumnSchema, find_header
from tidetune.maritime.io.timestamps.parser import join_date_and_time
from tidetune.maritime.io.timestamps.resolver import (
    SourceConventions,
    TimeOptions,
    TimestampResolver,
)

MAX_CHARACTERS = 256 * 2**20
# "none" and "unknown" are valid class and vessel names, so they are not null here.
_NULL_NAMES = pa.array(["", "-", "--", "?", "na", "n/a", "#n/a", "nan", "null", "\\n"])
_THOUSANDS_PATTERN = r"^[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+{fraction}$"


@dataclass(frozen=True)
class CsvTable:
    name: str
    preamble: list[str]
    """Lines before the header."""
    mapping: ColumnMapping
    columns: list[pa.Array]
    line_numbers: np.ndarray
    """Line number in the file at which each row starts."""

    def __len__(self) -> int:
        return len(self.line_numbers)

    def __contains__(self, field: str) -> bool:
        return field in self.mapping.indices

    def filter_rows(self, mask: np.ndarray) -> CsvTable:
        columns = [column.filter(mask) for column in self.columns]
        return CsvTable(self.name, self.preamble, self.mapping, columns, self.line_numbers[mask])

    def get_cells(self, field: str) -> pa.Array:
        """Return the column mapped to `field`, or all nulls if there is none."""
        if field not in self:
            return pa.nulls(len(self), pa.string())
        return self.columns[self.mapping.indices[field]]

    def parse_names(self, field: str) -> list[str | None]:
        """Return identifiers such as labels, groups and paths; raise if any is not UTF-8."""
        text = pc.replace_substring_regex(
            trim_cells(self.get_cells(field)), r"^(\d+)[.,]0{1,2}$", r"\1"
        )
        if (is_undecodable := to_mask(pc.match_substring(text, "\ufffd"))).any():
            row = int(is_undecodable.argmax())
            raise self.build_error(row, f"{text[row]} is not UTF-8", "Save the file as UTF-8")
        return pc.if_else(pc.is_in(pc.utf8_lower(text), _NULL_NAMES), None, text).to_pylist()

    def parse_numbers(self, index: int, max_value: float = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return the values of column `index`, and a mask of its non-blank, non-numeric cells.

        "1,234" is ambiguous. Raise if no other cell disambiguates it and either the larger value is
        below `max_value` or the column also contains three-digit integers.
        """
        text = pc.replace_substring_regex(
            normalize_text(self.columns[index]), r"(\d)['\x{2019}\p{Zs}](\d{3})", r"\1\2"
        )
        for separator, decimal_mark in (",.", ".,"):
            has_separator = to_mask(pc.match_substring(text, separator))
            pattern = _THOUSANDS_PATTERN.format(mark=separator, fraction=rf"(\{decimal_mark}\d+)?")
            is_grouped = to_mask(pc.match_substring_regex(text, pattern))
            if (
                not is_grouped.any()
                or (has_separator & ~is_grouped & np.isfinite(parse_numbers(text))).any()
            ):
                continue
            if to_mask(
                pc.match_substring_regex(text, rf"\d\{decimal_mark}\d|\{separator}\d+\{separator}")
            ).any():
                text = pc.replace_substring(text, separator, "")
            elif (1000 * np.abs(parse_numbers(text)[is_grouped]) < max_value).all() or to_mask(
                pc.match_substring_regex(text, r"^\d{3}$")
            ).any():
                row = int(is_grouped.argmax())
                problem = f"{text[row]} could have a decimal or a thousands separator"
                raise self.build_error(row, problem, "Remove thousands separators")
        values = parse_numbers(text)
        values[np.isinf(values)] = np.nan
        return values, np.isnan(values) & to_mask(text.is_valid())

    def parse_timestamps(
        self,
        columns: Sequence[str],
        options: TimeOptions,
        diagnostics: Diagnostics,
        row_label: str,
        is_sorted: bool = True,
        require_dates: bool = True,
    ) -> np.ndarray:
        """Return UTC epoch seconds with shape [column, row], NaN where parsing fails.

        Resolving a repeated daylight saving hour requires chronological rows (`is_sorted`). Unless
        `require_dates` is set, small numbers are relative seconds, as in an AIS log.
        """
        conventions = SourceConventions(
            utc=self.mapping.declares_utc("date", *columns), dated=require_dates
        )
        resolver = TimestampResolver(self.name, options, conventions, row_label, columns[0])
        for field in columns:
            resolver.add_cells(
                join_date_and_time(
                    self.get_cells(field), self.get_cells("date") if "date" in self else None
                )
            )
        count = len(columns) * len(self)
        series = np.zeros(count, int) if is_sorted else None
        return resolver.resolve_utc(series, np.ones(count, bool), diagnostics).reshape(
            len(columns), -1
        )

    def build_error(self, row: int, problem: str, fix: str) -> InputError:
        return InputError(f"On line {self.line_numbers[row]:,} of {self.name}, {problem}. {fix}.")


def read_texts(path: str | Path) -> Iterator[tuple[str, str]]:
    """Yield the name and text of the file `path`, or of each file in an archive or directory."""
    for file in list_files([path]):
        for source in open_sources(file):
            with wrap_read_errors(source.name):
                text = _read_text(source)
            if not text.strip():
                raise InputError(f"{source.name} is empty. Check the path.")
            yield source.name, text


def _read_text(source: Source) -> str:
    text = io.StringIO()
    for block in source.iter_text_blocks():
        text.write(block)
        if text.tell() > MAX_CHARACTERS:
            raise InputError(
                f"{source.name} is larger than the limit of {MAX_CHARACTERS >> 20} MiB. Split it."
            )
    return text.getvalue()


def read_csv_tables(
    path: str | Path,
    schema: ColumnSchema,
    overrides: Mapping[str, str],
    diagnostics: Diagnostics | None = None,
) -> Iterator[CsvTable]:
    """Yield the tables in `path`. Malformed lines raise, or count in `diagnostics` if given."""
    schema.validate_overrides(overrides)
    for name, text in read_texts(path):
        preamble, delimiter, mapping, body = find_header(name, text, schema, overrides)
        for field in overrides.keys() - set(mapping.overridden):
            raise InputError(
                f"No column of {name} is named {overrides[field]}. Correct --column {field}."
            )
        rows = dict(_iter_rows(name, body, len(preamble) + 2, delimiter, mapping, diagnostics))
        if not rows:
            raise InputError(f"{name} has no rows that match its header. Check the file.")
        columns = [
            pa.array([cell or None for cell in column], pa.string())
            for column in zip(*rows.values(), strict=True)
        ]
        yield CsvTable(name, preamble, mapping, columns, np.array(list(rows)))


def _iter_rows(
    name: str,
    text: str,
    first_line: int,
    delimiter: str,
    mapping: ColumnMapping,
    diagnostics: Diagnostics | None,
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    width, last_line, line = len(mapping.header), first_line + text.count("\n"), first_line
    try:
        for row in reader:
            start, line = line, first_line + reader.line_num
            if not any(map(str.strip, row)) or row == mapping.header or _is_comment(row):
                continue
            if line - start > 1 and max(cell.count(delimiter) for cell in row) >= width - 1:
                raise csv.Error("a quotation mark is not closed")
            is_truncated = start == last_line and 1 < len(row) < width
            if not is_truncated and not any(map(str.strip, row[width:])):
                yield start, row[:width] + [""] * (width - len(row))
            elif diagnostics:
                diagnostics.count_dropped("lines that do not fit the header", 1)
            else:
                raise InputError(
                    f"Line {start:,} of {name} has {len(row)} cells, and its header has {width}. "
                    f"Complete the line, or quote cells that contain {delimiter!r}."
                )
    except csv.Error as error:
        raise InputError(
            f"{name} cannot be read as CSV before line {line:,}: {error}. Correct it."
        ) from error


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith("# ") or (row[0].startswith("#") and not any(row[1:]))
