"""Incremental graph construction from a live AIS feed, equivalent to the batch import."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from tidetune.maritime.ais.feed import FeedUpdate
from tidetune.maritime.ais.tracks import compute_unique_mask
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.timestamps.reorder_buffer import MAX_CLOCK_SKEW
from tidetune.maritime.mfgcn.data.grid import Grid
from tidetune.maritime.mfgcn.data.nodes import build_windows_and_neighbors
from tidetune.maritime.mfgcn.data.segments import (
    DURATION,
    GRID,
    HISTORY,
    Arrays,
    pack_keys,
    to_milliseconds,
)
from tidetune.maritime.mfgcn.data.sensors import AIS_CHANNELS, STALENESS
from tidetune.maritime.mfgcn.data.series import Series
from tidetune.maritime.mfgcn.data.tracks import (
    MAX_LOOKBACK,
    Timeline,
    Tracks,
    clean_fixes,
    project_positions,
)
from tidetune.maritime.mfgcn.features.fixes import compute_fix_values
from tidetune.maritime.mfgcn.features.lanes import LaneChart
from tidetune.maritime.mfgcn.features.neighbors import select_neighbors

_LANE_OFFSET = AIS_CHANNELS.index("lane_offset")


@dataclass(frozen=True)
class GraphBatch:
    """One graph per moving ship and instant, sorted by time and then vessel."""

    time: np.ndarray
    vessel: np.ndarray
    position: np.ndarray
    on_lane: np.ndarray
    neighbors: np.ndarray
    """[graph, slot]: neighbor vessels by ascending threat distance, or -1 if empty."""
    nodes: np.ndarray


class GraphStream:
    """Caches each fix's features, and evicts fixes older than any graph needs.

    `Tracks.vessel` holds the MMSI here, not a vessel index.
    """

    def __init__(
        self, info: Mapping[str, Any], params: Mapping[str, Any], diagnostics: Diagnostics
    ) -> None:
        self._info, self._params, self._diagnostics = info, params, diagnostics
        self._lanes = LaneChart.from_text(info["lanes"])
        self._look_back = params["interval"] + HISTORY + STALENESS["ais"]
        dtypes = (np.int64, float, complex, complex, float, float, float)
        self._raw_fixes = self._fixes = Tracks(*(np.empty(0, dtype) for dtype in dtypes))
        self._values = np.empty((0, len(AIS_CHANNELS)), np.float32)
        self._scored_until = -np.inf
        self.position_count = 0
        """Number of positions that passed cleaning on arrival."""

    @property
    def ship_count(self) -> int:
        return len(np.unique(self._raw_fixes.vessel))

    def process_update(self, update: FeedUpdate) -> Iterator[GraphBatch]:
        """Yield the graphs of all unscored instants up to `update.until`."""
        if len(update.positions):
            self._add_positions(update.positions)
        for start in (Timeline(self._fixes).list_slots() * DURATION).tolist():
            first, last = (
                max(start, self._scored_until + GRID),
                min(start + DURATION - 1, update.watermark),
            )
            if first <= last and (graphs := self._build_graphs(start, int(first), int(last))):
                yield graphs
        self._scored_until = update.watermark if np.isfinite(update.watermark) else -np.inf
        self._raw_fixes = self._raw_fixes[
            self._raw_fixes.time >= update.watermark - MAX_CLOCK_SKEW - MAX_LOOKBACK
        ]
        retained = self._fixes.time >= update.watermark - self._look_back
        self._fixes, self._values = self._fixes[retained], self._values[retained]

    def _add_positions(self, positions: pa.Table) -> None:
        mmsi = positions["vessel"].cast(pa.int64()).to_numpy()
        raw_fixes = self._raw_fixes + project_positions(
            positions, mmsi, tuple(self._info["map_centre"])
        )
        order = np.lexsort((raw_fixes.time, raw_fixes.vessel))
        order = order[
            compute_unique_mask(raw_fixes.vessel[order], raw_fixes.time[order], self._diagnostics)
        ]
        is_new, self._raw_fixes = order >= len(self._raw_fixes), raw_fixes[order]

        # A late fix affects later ones, so recompute each ship from its earliest new fix.
        vessels, first = np.unique(self._raw_fixes.vessel[is_new], return_index=True)
        if not len(vessels):
            return
        cutoff = self._raw_fixes.time[is_new][first]

        def get_offsets(tracks: Tracks) -> np.ndarray:
            ship = vessels.searchsorted(tracks.vessel).clip(max=len(vessels) - 1)
            return np.where(vessels[ship] == tracks.vessel, tracks.time - cutoff[ship], -np.inf)

        relevant = get_offsets(self._raw_fixes) >= -MAX_LOOKBACK
        history = self._raw_fixes[relevant]
        # `clean_fixes` packs vessel and time into an int64, which an MMSI would overflow.
        indexed = replace(history, vessel=vessels.searchsorted(history.vessel))
        indexed, dropped = clean_fixes(indexed, is_new[relevant])
        self._diagnostics.dropped.update(+dropped)
        self.position_count += int(is_new.sum()) - dropped.total()
        clean = replace(indexed, vessel=vessels[indexed.vessel])
        recomputed, unchanged = (get_offsets(clean) >= 0, get_offsets(self._fixes) < 0)
        values = compute_fix_values(indexed, self._lanes, recomputed).astype(np.float32)
        fixes = self._fixes[unchanged] + clean[recomputed]
        order = np.lexsort((fixes.time, fixes.vessel))
        self._fixes, self._values = (
            fixes[order],
            np.vstack([self._values[unchanged], values])[order],
        )

    def _build_graphs(self, start: int, first: int, last: int) -> GraphBatch | None:
        """Steps are counted from `start`, the segment boundary that the batch import would use."""
        rows = (self._fixes.time >= first - self._look_back) & (self._fixes.time <= last)
        fixes, values = self._fixes[rows], self._values[rows]
        if not len(fixes):
            return None
        grid = Grid.from_tracks(fixes, first, last + 1, GRID)
        instant, ship = grid.moving.T.nonzero()
        if not len(ship):
            return None
        interval = self._params["interval"]
        step = (grid.times[instant] - start) // interval
        own, segment = np.unique(grid.vessels[ship], return_inverse=True)
        steps = Grid.from_tracks(
            fixes, start + step[0] * interval, start + step[-1] * interval + 1, interval
        )
        pair_owners, others = select_neighbors(steps, values, own, tuple(self._info["horizon"])).T
        series = Series(fixes.vessel, fixes.time, values)
        arrays = self._build_arrays(series, start, own, others)
        arrays["traffic_segment"] = np.asarray(own.searchsorted(pair_owners))
        nodes, tracks = build_windows_and_neighbors(arrays, self._info, self._params, segment, step)
        return GraphBatch(
            grid.times[instant],
            grid.vessels[ship],
            grid.predict_positions()[ship, instant],
            np.isfinite(values[grid.fix[ship, instant], _LANE_OFFSET]),
            np.append(others, -1)[tracks],
            nodes,
        )

    def _build_arrays(
        self, fixes: Series, start: int, own: np.ndarray, others: np.ndarray
    ) -> Arrays:
        """Return arrays in the layout of `decode_segments`. Non-AIS sensors are empty."""
        arrays = {"start": np.full(len(own), start)}
        for name, sensor in self._info["sensors"].items():
            arrays[f"{name}_keys"] = np.empty(0, np.int64)
            arrays[f"{name}_values"] = np.empty((0, len(sensor["channels"])), np.float32)
        for name, vessels in {"ais": own, "traffic": others}.items():
            starts = np.full(len(vessels), start)
            times, values = fixes.slice_segments(vessels, starts, starts - self._look_back)
            track = np.repeat(np.arange(len(vessels)), times.counts)
            arrays[f"{name}_keys"] = pack_keys(track, to_milliseconds(times.entries))
            arrays[f"{name}_values"] = values.entries
        return arrays
