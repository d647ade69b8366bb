"""Segmentation of a log into five-minute segments per moving ship, with candidate neighbors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tidetune.maritime.io.parallel import map_parallel, split_sorted
from tidetune.maritime.mfgcn.data.grid import Grid
from tidetune.maritime.mfgcn.data.segments import (
    DURATION,
    GRID,
    HISTORY,
    LABEL_TIMES,
    NORMAL,
    Ragged,
    assemble_table,
)
from tidetune.maritime.mfgcn.data.sensors import STALENESS
from tidetune.maritime.mfgcn.data.series import Series, concat_ranges
from tidetune.maritime.mfgcn.data.tracks import REFERENCE_AGE, Timeline, Tracks
from tidetune.maritime.mfgcn.features.fixes import compute_fix_values
from tidetune.maritime.mfgcn.features.lanes import LaneChart
from tidetune.maritime.mfgcn.features.neighbors import select_neighbors
from tidetune.maritime.mfgcn.features.shore_sensors import ShoreSensors
from tidetune.maritime.mfgcn.labels.rules import Horizon, SlotLabels

_LOOK_BACK = HISTORY + STALENESS["ais"]
_FIX_BATCH_SIZE = 20_000
_READINGS_PER_TABLE = 500_000


@dataclass(frozen=True)
class LabeledTraffic:
    """The logs of `--ais` or `--test-ais`: cleaned, labeled and matched to shore detections."""

    timeline: Timeline
    names: list[str]
    detections: Mapping[str, Series]
    labels: Mapping[int, SlotLabels]


class Segmenter:
    """Processes one time block at a time, so that memory scales with block size, not log size."""

    def __init__(
        self,
        traffic: LabeledTraffic,
        lanes: LaneChart,
        shore: ShoreSensors,
        tasks: Mapping[str, int],
        horizon: Horizon,
    ) -> None:
        """`tasks` maps each task to its label column.

        A segment stores every ship that is a neighbor at some integer second, because `interval`
        is unknown at import time.
        """
        self._traffic, self._lanes, self._shore = traffic, lanes, shore
        self._tasks, self._horizon = tasks, horizon
        self._names = pa.array(traffic.names, pa.string())

    def iter_tables(self, slots: np.ndarray, group: str) -> Iterator[pa.Table]:
        """Yield segments by vessel and time, so that multi-segment events stay contiguous."""
        first, last = (
            slots[0] * DURATION - _LOOK_BACK - REFERENCE_AGE[1],
            (slots[-1] + 1) * DURATION,
        )
        tracks = self._traffic.timeline.slice_time(first, last)
        chunks = map_parallel(
            lambda rows: self._compute_channels(tracks[rows]),
            split_sorted(tracks.vessel, _FIX_BATCH_SIZE),
        )
        fixes, chart_series = (
            Series(tracks.vessel, tracks.time, np.concatenate(part))
            for part in zip(*chunks, strict=True)
        )
        segments = self._build_segments(tracks, fixes.values, slots)
        pair_starts = np.repeat(segments.start, segments.others.counts)
        sizes = fixes.count_before(segments.others.entries, pair_starts + DURATION)
        sizes -= fixes.count_before(segments.others.entries, pair_starts - _LOOK_BACK)
        offsets = np.append(0, sizes.cumsum())[segments.others.counts.cumsum()]
        offsets += len(LABEL_TIMES) // 2 * np.arange(len(offsets))
        for rows in split_sorted(offsets // _READINGS_PER_TABLE, 1):
            yield self._build_table(
                segments.take(np.arange(rows.start, rows.stop)), chart_series, fixes, group
            )

    def _compute_channels(self, tracks: Tracks) -> tuple[np.ndarray, np.ndarray]:
        """Return each fix's `AIS_CHANNELS`, and the chart channels, stored for the own ship."""
        values = compute_fix_values(tracks, self._lanes).astype(np.float32)
        return values, self._shore.compute_chart_values(tracks).astype(np.float32)

    def _build_segments(self, tracks: Tracks, values: np.ndarray, slots: np.ndarray) -> _Segments:
        def build_slot_segments(slot: int) -> _Segments:
            start, labels = slot * DURATION, self._traffic.labels[slot]
            rows = (tracks.time >= start - STALENESS["ais"]) & (tracks.time < start + DURATION)
            grid = Grid.from_tracks(tracks[rows], start, start + DURATION, 1)
            own, other = select_neighbors(grid, values[rows], labels.vessels, self._horizon).T
            counts, columns = labels.labeled.sum(axis=1), list(self._tasks.values())
            return _Segments(
                labels.vessels,
                np.full(len(counts), start),
                Ragged(LABEL_TIMES[labels.labeled.nonzero()[1]].astype(np.int16), counts),
                Ragged(labels.margins[:, columns], counts),
                Ragged(labels.waits[:, columns], counts),
                Ragged(other, np.bincount(labels.vessels.searchsorted(own), minlength=len(counts))),
            )

        segments = _Segments.concatenate(list(map_parallel(build_slot_segments, slots.tolist())))
        order = np.lexsort((segments.start, segments.vessel))
        return segments.take(order)

    def _build_table(
        self, segments: _Segments, chart_series: Series, fixes: Series, group: str
    ) -> pa.Table:
        vessel, start, others = segments.vessel, segments.start, segments.others
        times, values = fixes.slice_segments(vessel, start, start - _LOOK_BACK)
        _, chart = chart_series.slice_segments(vessel, start, start - _LOOK_BACK)
        streams = {
            "ais": (times, Ragged(np.hstack([values.entries, chart.entries]), values.counts))
        }
        streams |= self._shore.slice_streams(self._traffic.detections, vessel, start)

        pair_starts = np.repeat(start, others.counts)
        times, values = fixes.slice_segments(others.entries, pair_starts, pair_starts - _LOOK_BACK)
        totals = np.diff(np.append(0, times.counts.cumsum())[others.counts.cumsum()], prepend=0)
        streams["traffic"] = Ragged(times.entries, totals), Ragged(values.entries, totals)
        identity = {
            "group": pa.repeat(group, len(start)),
            "label": self._classify_segments(segments),
            "vessel": self._names.take(vessel),
            "start": start,
        }
        labels = segments.instants, segments.margins, segments.waits
        return assemble_table(identity, labels, streams, Ragged(times.counts, others.counts))

    def _classify_segments(self, segments: _Segments) -> pa.Array:
        """Return each segment's class: the first task abnormal at a scored instant, or `NORMAL`."""
        instants = segments.instants
        entry, task = (
            (segments.margins.entries < 0) & (instants.entries % GRID == 0)[:, None]
        ).nonzero()
        abnormal, first = np.unique(
            instants.counts.cumsum().searchsorted(entry, "right"), return_index=True
        )
        classes = np.full(len(instants.counts), len(self._tasks))
        classes[abnormal] = task[first]
        return pa.array([*self._tasks, NORMAL]).take(classes)


@dataclass(frozen=True)
class _Segments:
    vessel: np.ndarray
    start: np.ndarray
    instants: Ragged
    margins: Ragged
    waits: Ragged
    others: Ragged

    def _get_lists(self) -> list[Ragged]:
        return [self.instants, self.margins, self.waits, self.others]

    def take(self, rows: np.ndarray) -> _Segments:
        def take_ragged(ragged: Ragged) -> Ragged:
            counts = ragged.counts[rows]
            return Ragged(
                ragged.entries[concat_ranges(ragged.counts.cumsum()[rows] - counts, counts)], counts
            )

        return _Segments(self.vessel[rows], self.start[rows], *map(take_ragged, self._get_lists()))

    @staticmethod
    def concatenate(chunks: Sequence[_Segments]) -> _Segments:
        lists = (
            Ragged(
                np.concatenate([ragged.entries for ragged in field_chunks]),
                np.concatenate([ragged.counts for ragged in field_chunks]),
            )
            for field_chunks in zip(*(chunk._get_lists() for chunk in chunks), strict=True)
        )
        vessel, start = np.concatenate([[chunk.vessel, chunk.start] for chunk in chunks], axis=1)
        return _Segments(vessel, start, *lists)
