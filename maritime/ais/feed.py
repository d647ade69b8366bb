"""Convert a live or recorded NMEA stream to position tables, each complete up to a watermark."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from cachetools import LRUCache

from tidetune.core.errors import InputError
from tidetune.maritime.ais import nmea
from tidetune.maritime.ais.reports import NO_POSITION, NUMERIC_FIELDS, STATIC_FIELDS, ReportBatch
from tidetune.maritime.ais.tracks import build_tracks, mask_out_of_range
from tidetune.maritime.io.cells import to_mask
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.files import MAX_LINE_LENGTH
from tidetune.maritime.io.streams import Stream
from tidetune.maritime.io.timestamps.reorder_buffer import OrderedBatch, ReorderBuffer
from tidetune.maritime.io.timestamps.resolver import TimeOptions
from tidetune.maritime.io.timestamps.stream_resolver import StreamTimestampResolver

_STATIC_CACHE_SIZE = 50_000
_FIELDS = ("vessel", "time", *NUMERIC_FIELDS)
_VESSEL, _TIME, _STATIC_FIELDS = 0, 1, slice(-len(STATIC_FIELDS), None)
_SENTINEL_TIME = -1.0
_RATE_WINDOW_SECONDS, _MAX_POSITIONS_PER_WINDOW = 10, 60
"""A vessel reports at most every 2 s, so this tolerates a live feed's backlog of 2 minutes."""
_STARTUP_SECONDS = 1.0
"""Lines read this soon may have queued during start-up, so their arrival times are unknown."""
Report = list[float]
"""One value per entry of `_FIELDS`; `vessel` is the MMSI."""


@dataclass(frozen=True)
class FeedUpdate:
    watermark: float
    """See `OrderedBatch.watermark`."""
    positions: pa.Table
    """Positions since the previous update, with the schema of `AisLog.positions`."""


class _RecordingDetector:
    """Rejects untimestamped positions that arrive faster than a transponder can send them."""

    def __init__(self, stream_name: str) -> None:
        self._stream_name = stream_name
        self._positions: defaultdict[float, set[tuple[float, float]]] = defaultdict(set)
        self._window_end, self._window_count = 0.0, 0

    def add_positions(self, positions: np.ndarray, arrival_time: float) -> None:
        """`positions` has the columns vessel, lat and lon. Duplicate reports count once."""
        if len(positions) and arrival_time >= self._window_end:
            self._positions.clear()
            self._window_end = arrival_time + _RATE_WINDOW_SECONDS
            self._window_count += 1
        for vessel, lat, lon in positions.tolist():
            self._positions[vessel].add((lat, lon))
            if len(self._positions[vessel]) > _MAX_POSITIONS_PER_WINDOW:
                raise self._build_error()

    def finish_stream(self) -> None:
        """Reject a short recording: its tracks arrive, and it ends, within the first window."""
        if self._window_count == 1 and any(len(track) > 1 for track in self._positions.values()):
            raise self._build_error()

    def _build_error(self) -> InputError:
        return InputError(
            f"The sentences in {self._stream_name} have no timestamps and arrive faster than real "
            "time, as from a recording, so their arrival times would be wrong. Record a timestamp "
            "with each sentence, or pipe in the live feed."
        )


class AisFeed:
    def __init__(
        self,
        stream: Stream,
        options: TimeOptions,
        step: int,
        allowed_lateness: float,
        diagnostics: Diagnostics,
    ) -> None:
        self._stream, self._diagnostics = stream, diagnostics
        self._reader = nmea.SentenceReader(diagnostics)
        self._resolver = StreamTimestampResolver(stream.name, options, stream.is_live)
        self._recording_detector = _RecordingDetector(stream.name)
        self.reorder_buffer: ReorderBuffer[Report] = ReorderBuffer(
            step, allowed_lateness, diagnostics
        )
        self._header, self._declares_utc = "", False
        # Static data is sent only every six minutes, so cache it for vessels that reappear.
        self._static_cache: LRUCache[float, np.ndarray] = LRUCache(_STATIC_CACHE_SIZE)

    def iter_updates(self) -> Iterator[FeedUpdate]:
        return map(self._build_update, self._iter_batches())

    def _iter_batches(self) -> Iterator[OrderedBatch[Report]]:
        has_reports, last_tick, startup_end = False, 0.0, time.time() + _STARTUP_SECONDS
        for block in self._stream.iter_text_blocks(self._diagnostics):
            arrival_time = round(time.time(), 3)
            self._read_header(block)
            if (batch := self._reader.read_block(block)) and len(batch.vessel):
                has_reports = True
                is_backlog = arrival_time < startup_end
                for timestamp, report in self._build_reports(batch, arrival_time, is_backlog):
                    yield from self.reorder_buffer.add_report(timestamp, report)
            elif has_reports and self._resolver.uses_arrival_time and arrival_time >= last_tick + 1:
                last_tick = arrival_time
                yield from self.reorder_buffer.add_report(arrival_time, None)
            yield from self.reorder_buffer.poll_batches()
        self._resolver.finish_stream()
        self._recording_detector.finish_stream()
        yield self.reorder_buffer.flush_pending()

    def _read_header(self, block: str) -> None:
        if (
            block
            and len(self._header) < MAX_LINE_LENGTH
            and not nmea.contains_sentences(self._header)
        ):
            self._header = f"{self._header}{block}\n"[:MAX_LINE_LENGTH]
            self._declares_utc = nmea.declares_utc(self._header)

    def _build_reports(
        self, batch: ReportBatch, arrival_time: float, is_backlog: bool
    ) -> list[tuple[float, Report | None]]:
        """Return (timestamp, report) pairs; report is None without a position or static data."""
        columns = batch.fields | {
            "vessel": batch.vessel.cast(pa.int64()).to_numpy(),
            "time": self._resolver.resolve_utc(batch.time, arrival_time, self._declares_utc),
        }
        if self._resolver.has_used_arrival_time:
            self._diagnostics.add_note(
                "The sentences have no times, so their arrival times are used."
            )
        mask_out_of_range(columns)
        has_fix, has_time = np.isfinite(columns["lat"]), np.isfinite(columns["time"])
        self._diagnostics.count_dropped(NO_POSITION, (batch.is_position & ~has_fix).sum())
        self._diagnostics.count_dropped(
            "positions without a readable time", (has_fix & ~has_time).sum()
        )
        positions = np.column_stack([columns[name] for name in ("vessel", "lat", "lon")])
        is_untimestamped = has_fix & has_time & to_mask(batch.time.is_null())
        self._recording_detector.add_positions(positions[is_untimestamped], arrival_time)
        if is_backlog:
            self._diagnostics.count_dropped(
                "positions without a timestamp queued at start-up", is_untimestamped.sum()
            )
            columns["lat"][is_untimestamped], has_fix[is_untimestamped] = np.nan, False
        reports = np.column_stack([columns[name] for name in _FIELDS])[has_time]
        has_data = has_fix[has_time] | _has_static_data(reports)
        return [
            (report[_TIME], report if keep else None)
            for report, keep in zip(reports.tolist(), has_data.tolist(), strict=True)
        ]

    def _build_update(self, batch: OrderedBatch[Report]) -> FeedUpdate:
        reports = np.array(batch.reports).reshape(-1, len(_FIELDS))
        vessels = np.unique(reports[:, _VESSEL])
        cached_reports = (
            self._static_cache[mmsi] for mmsi in vessels if mmsi in self._static_cache
        )
        rows = np.vstack([*cached_reports, reports])
        self._cache_static_data(reports)
        columns = dict(zip(_FIELDS, rows.T, strict=True))
        columns["vessel"] = vessels.searchsorted(columns["vessel"])
        names = [str(int(mmsi)) for mmsi in vessels]
        return FeedUpdate(batch.watermark, build_tracks([columns], names, self._diagnostics))

    def _cache_static_data(self, reports: np.ndarray) -> None:
        """Cache each vessel's static data as one report that sorts before all later reports."""
        static_reports = reports[_has_static_data(reports)]
        for report in static_reports[np.argsort(static_reports[:, _TIME], kind="stable")]:
            empty_report = np.array(
                [report[_VESSEL], _SENTINEL_TIME, *[np.nan] * len(NUMERIC_FIELDS)]
            )
            cached, received = (
                self._static_cache.setdefault(report[_VESSEL], empty_report),
                report[_STATIC_FIELDS],
            )
            np.copyto(cached[_STATIC_FIELDS], received, where=np.isfinite(received))


def _has_static_data(reports: np.ndarray) -> np.ndarray:
    return np.isfinite(reports[:, _STATIC_FIELDS]).any(axis=1)
