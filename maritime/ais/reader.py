"""Read AIS files of any supported format into one table of positions."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tidetune.core.errors import InputError
from tidetune.maritime.ais import nmea, tables
from tidetune.maritime.ais.columns import AIS_SCHEMA, infer_conventions
from tidetune.maritime.ais.recordings import RecordingSpans
from tidetune.maritime.ais.reports import NO_POSITION, ReportBatch
from tidetune.maritime.ais.tracks import Columns, build_tracks, mask_unavailable
from tidetune.maritime.io.buffers import ColumnBuffer
from tidetune.maritime.io.cells import to_mask
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.files import (
    MAX_LINE_LENGTH,
    Source,
    list_files,
    open_sources,
    wrap_read_errors,
)
from tidetune.maritime.io.timestamps.resolver import (
    SourceConventions,
    TimeOptions,
    TimestampResolver,
)

MAX_REPORTS = 100_000_000


@dataclass(frozen=True)
class AisLog:
    """`positions` is sorted by `vessel`, then `time` (UTC epoch seconds).

    The other columns are floats, NaN if unknown: `lat`, `lon`, `sog` (knots), `cog` and `heading`
    (degrees), `rot` (degrees per minute), `status`, `length` and `width` (meters) and `ship_type`.
    `dropped` counts discarded records by reason, and `notes` lists the reader's assumptions.
    `overlap` names two recordings whose relative times overlap, if any do.
    """

    positions: pa.Table
    dropped: dict[str, int]
    notes: list[str] = field(default_factory=list)
    overlap: tuple[str, str] | None = None

    def summarize(self) -> dict[str, Any]:
        time_range = pc.min_max(self.positions["time"]).as_py()
        return {
            "positions": len(self.positions),
            "vessels": pc.count_distinct(self.positions["vessel"]).as_py(),
            "start": datetime.fromtimestamp(time_range["min"], UTC).isoformat(),
            "end": datetime.fromtimestamp(time_range["max"], UTC).isoformat(),
            "dropped": self.dropped,
            "notes": self.notes,
        }


def read_ais(
    paths: str | Path | Iterable[str | Path],
    *,
    timezone: str | None = None,
    need_times: bool = True,
    columns: Mapping[str, str] | None = None,
    date_order: str | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> AisLog:
    """Read CSV, Parquet and NMEA files (plain, gzip or zip), or directories of them.

    `timezone` applies to naive timestamps. Without it they raise `InputError`, or are left
    unconverted if `need_times` is false. `columns` maps field names to column names. `date_order`
    ("dmy" or "mdy") resolves ambiguous dates. `on_progress` receives bytes read and total bytes.
    """
    AIS_SCHEMA.validate_overrides(columns or {})
    options = TimeOptions.from_strings(timezone, date_order, need_times)
    files = list_files([paths] if isinstance(paths, str | Path) else paths)
    reader = _LogReader(files, options, columns or {}, on_progress or (lambda done, total: None))
    return reader.read_files()


class _LogReader:
    def __init__(
        self,
        files: list[Path],
        options: TimeOptions,
        overrides: Mapping[str, str],
        on_progress: Callable[[int, int], None],
    ) -> None:
        self._files, self._options, self._overrides = files, options, overrides
        self._on_progress = on_progress
        self._total_bytes = sum(file.stat().st_size for file in files)
        self._bytes_read = self._report_count = 0
        self._diagnostics = Diagnostics()
        self._vessel_indices: dict[str, int] = {}
        self._unused_overrides = dict(overrides)
        self._spans = RecordingSpans()

    def read_files(self) -> AisLog:
        logs = []
        for file in self._files:
            for source in open_sources(file):
                with wrap_read_errors(source.name):
                    logs += self._read_source(source)
            self._bytes_read += file.stat().st_size
        names = ", ".join(map(str, self._files[:3])) + (", …" if len(self._files) > 3 else "")
        for field_name, column_name in self._unused_overrides.items():
            raise InputError(
                f"No column of {names} is named {column_name}. Correct --column {field_name}."
            )
        diagnostics = self._diagnostics
        positions = build_tracks(logs, list(self._vessel_indices), diagnostics) if logs else []
        dropped = dict(diagnostics.dropped.most_common())
        if not len(positions):
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
            raise InputError(
                f"There is no usable position in {names} ({reasons or 'no reports at all'}). "
                "Give a log of ships' position reports."
            )
        self._on_progress(self._total_bytes, self._total_bytes)
        return AisLog(positions, dropped, diagnostics.notes, self._spans.find_overlap())

    def _read_source(self, source: Source) -> list[Columns]:
        """Return a list with the columns of `source`, or an empty list if it has no reports."""
        batches, source_conventions = self._open_batches(source)
        resolver = TimestampResolver(source.name, self._options, source_conventions)
        buffers: defaultdict[str, ColumnBuffer] = defaultdict(ColumnBuffer)
        buffers.update(vessel=ColumnBuffer("i"), is_position=ColumnBuffer("b"))
        recordings = []
        for batch in batches:
            has_vessel_id = to_mask(batch.vessel.is_valid())
            self._diagnostics.count_dropped("rows without a vessel id", (~has_vessel_id).sum())
            buffers["vessel"].extend(self._encode_vessels(batch.vessel.filter(has_vessel_id)))
            buffers["is_position"].extend(batch.is_position[has_vessel_id])
            for field_name, values in batch.fields.items():
                buffers[field_name].extend(values[has_vessel_id])
            if batch.recording is not None:
                recordings.append(batch.recording.filter(has_vessel_id))
            resolver.add_cells(batch.time.filter(has_vessel_id))
            self._record_progress(source, len(has_vessel_id))

        columns = {name: column.to_numpy() for name, column in buffers.items()}
        is_position = columns.pop("is_position").view(bool)
        if not len(is_position):
            self._diagnostics.add_note(f"{source.name} contains no vessel reports.")
            return []
        for field_name, label in {"sog": "speed", "cog": "course"}.items():
            if field_name not in columns or np.isnan(columns[field_name]).all():
                columns.pop(field_name, None)
                self._diagnostics.add_note(
                    f"Where a log has no {label}, it is derived from the positions."
                )
        mask_unavailable(columns, source.name, source_conventions)
        has_fix = np.isfinite(columns["lat"])
        self._diagnostics.count_dropped(NO_POSITION, (is_position & ~has_fix).sum())
        columns["time"] = resolver.resolve_utc(columns["vessel"], has_fix, self._diagnostics)
        if resolver.has_relative_times:
            self._spans.add_source(source.name, columns["time"], recordings)
        return [columns]

    def _open_batches(self, source: Source) -> tuple[Iterator[ReportBatch], SourceConventions]:
        if source.starts_with(b"PAR1"):
            table = tables.open_parquet(source, self._overrides, MAX_REPORTS)
        else:
            blocks = source.iter_text_blocks()
            first_block = next(blocks, "")
            if not first_block.strip():
                return iter(()), SourceConventions()
            if nmea.contains_sentences(prefix := first_block[:MAX_LINE_LENGTH]):
                batches = nmea.iter_nmea_batches(chain([first_block], blocks), self._diagnostics)
                return batches, SourceConventions(utc=nmea.declares_utc(prefix))
            table = tables.open_csv(
                source.name, first_block, blocks, self._overrides, self._diagnostics
            )
        for field_name in table.mapping.overridden:
            self._unused_overrides.pop(field_name, None)
        return tables.iter_table_batches(table, self._diagnostics), infer_conventions(table.mapping)

    def _encode_vessels(self, vessels: pa.Array) -> np.ndarray:
        encoded, index_by_id = vessels.dictionary_encode(), self._vessel_indices
        indices = [
            index_by_id.setdefault(id_, len(index_by_id)) for id_ in encoded.dictionary.to_pylist()
        ]
        return np.array(indices, np.int32)[encoded.indices.to_numpy()]

    def _record_progress(self, source: Source, report_count: int) -> None:
        self._report_count += report_count
        if self._report_count > MAX_REPORTS:
            raise InputError(
                f"With {source.name}, the logs exceed the limit of {MAX_REPORTS:,} reports. "
                "Read fewer days or a smaller area at a time."
            )
        self._on_progress(self._bytes_read + source.stored_file.get_position(), self._total_bytes)
