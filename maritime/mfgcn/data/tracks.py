"""Track projection and cleaning. Causal: no fix's retention or values depend on a later fix."""

from collections import Counter
from dataclasses import dataclass, fields

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tidetune.core.utils.progress import ProgressCallback, ignore_progress
from tidetune.maritime.io.parallel import map_parallel, split_sorted
from tidetune.maritime.mfgcn.data.segments import DURATION
from tidetune.maritime.mfgcn.data.sensors import STALENESS
from tidetune.maritime.sensors.waterway.projection import LocalProjection

KNOT = 1852 / 3600
MIN_MOVING_SPEED = 1 * KNOT
MAP_RADIUS = 1_000_000.0
"""Within this many meters of the center, the projection's scale error is at most 0.7%."""
OUT_OF_RANGE_REASON = f"over {MAP_RADIUS / 1000:,.0f} km from the median position"

_MAX_SPEED = 60 * KNOT
_VOTING_FIXES = 4
_FIX_BATCH_SIZE = 100_000
REFERENCE_AGE = (20.0, 180.0)
"""Rates of change are measured from the latest fix whose age in seconds is in this range."""
MAX_LOOKBACK = 3 * REFERENCE_AGE[1]
"""Seconds of history that can affect a fix. Three lookbacks chain: its reference fix, that fix's
derived motion, and the outlier vote on the fix from which that motion was derived."""


@dataclass(frozen=True)
class Tracks:
    """Fixes in order of vessel and then time. Points and vectors are complex: east + i north."""

    vessel: np.ndarray
    time: np.ndarray
    position: np.ndarray
    velocity: np.ndarray
    speed: np.ndarray
    length: np.ndarray
    beam: np.ndarray

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, rows: np.ndarray | slice) -> Tracks:
        return Tracks(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __add__(self, other: Tracks) -> Tracks:
        """Concatenate. The result is unsorted, so the caller must sort it."""
        names = (field.name for field in fields(self))
        return Tracks(*(np.append(getattr(self, name), getattr(other, name)) for name in names))

    @property
    def moving(self) -> np.ndarray:
        return self.speed > MIN_MOVING_SPEED

    def compute_report_gaps(self) -> np.ndarray:
        """Seconds since the vessel's previous fix; infinite for its first."""
        same_vessel = np.diff(self.vessel, prepend=-1) == 0
        return np.where(same_vessel, np.diff(self.time, prepend=0), np.inf)

    def pack_keys(self, time: np.ndarray, vessel: np.ndarray) -> np.ndarray:
        """Pack `vessel` and `time` into int64 keys with the same order as the fixes."""
        return (vessel.astype(np.int64) << 43) + np.round(time * 1000).astype(np.int64)

    def find_references(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each fix's reference fix index and that fix's age, NaN if there is none."""
        query_keys = self.pack_keys(self.time - REFERENCE_AGE[0], self.vessel)
        reference = (
            np.searchsorted(self.pack_keys(self.time, self.vessel), query_keys, side="right") - 1
        )
        age = self.time - self.time[reference]
        usable = (
            (reference >= 0) & (self.vessel[reference] == self.vessel) & (age <= REFERENCE_AGE[1])
        )
        return reference, np.where(usable, age, np.nan)


class Timeline:
    """A time index over `Tracks`, for range queries."""

    def __init__(self, tracks: Tracks) -> None:
        self.tracks = tracks
        self._order = np.argsort(tracks.time).astype(np.int32)
        self._time = tracks.time[self._order]

    def slice_time(self, start: float, end: float) -> Tracks:
        """Return the fixes in [`start`, `end`), sorted by vessel and then time."""
        first, last = self._time.searchsorted([start, end])
        return self.tracks[np.sort(self._order[first:last])]

    def list_slots(self) -> np.ndarray:
        """Return the slots in which some moving ship has a fresh fix."""
        time = self.tracks.time[self.tracks.moving]
        fresh_slots = (np.unique((time + age) // DURATION) for age in (0, STALENESS["ais"]))
        return np.union1d(*fresh_slots).astype(np.int64)


def compute_map_center(positions: pa.Table) -> tuple[float, float]:
    """Return the median latitude and longitude, handling the antimeridian."""
    unit_vectors = np.exp(1j * np.radians(positions["lon"].to_numpy()))
    longitude = np.degrees(np.arctan2(np.median(unit_vectors.imag), np.median(unit_vectors.real)))
    return round(float(np.median(positions["lat"].to_numpy())), 2), round(float(longitude), 2)


def clean_tracks(
    positions: pa.Table,
    center: tuple[float, float],
    on_progress: ProgressCallback = ignore_progress,
) -> tuple[Tracks, list[str], Counter[str]]:
    """Return the valid fixes, the vessel names by index, and drop counts by reason."""
    vessels = pc.dictionary_encode(positions["vessel"].combine_chunks())
    index = vessels.indices.to_numpy()
    template = project_positions(positions[:0], index[:0], center)
    columns = [
        np.empty(len(index), getattr(template, field.name).dtype) for field in fields(template)
    ]
    dropped: Counter[str] = Counter()
    row_count = 0

    def clean_chunk(rows: slice) -> tuple[Tracks, Counter[str]]:
        return clean_fixes(project_positions(positions[rows], index[rows], center))

    # Process vessels in chunks, to avoid a full copy of a large log.
    for chunk, drops in map_parallel(
        clean_chunk, split_sorted(index, _FIX_BATCH_SIZE), "Cleaning", on_progress
    ):
        for column, field in zip(columns, fields(chunk), strict=True):
            column[row_count : row_count + len(chunk)] = getattr(chunk, field.name)
        row_count += len(chunk)
        dropped.update(drops)
    return Tracks(*columns)[:row_count], vessels.dictionary.to_pylist(), +dropped


def clean_fixes(tracks: Tracks, is_new: np.ndarray | None = None) -> tuple[Tracks, Counter[str]]:
    """Drop invalid fixes; may mutate `tracks`. `is_new` restricts which drops are counted."""
    dropped: Counter[str] = Counter()
    count_mask = np.ones(len(tracks), bool) if is_new is None else is_new

    def filter_fixes(tracks: Tracks, mask: np.ndarray, reason: str) -> Tracks:
        nonlocal count_mask
        dropped[reason] += int(count_mask[~mask].sum())
        count_mask = count_mask[mask]
        return tracks if mask.all() else tracks[mask]

    on_map = np.abs(tracks.position) <= MAP_RADIUS
    tracks = filter_fixes(tracks, on_map, OUT_OF_RANGE_REASON)
    tracks = filter_fixes(tracks, ~(tracks.speed > _MAX_SPEED), "impossible speed")
    tracks = filter_fixes(tracks, ~_detect_outliers(tracks), "position drift")
    _derive_motion(tracks)
    tracks = filter_fixes(
        tracks, np.isfinite(tracks.velocity), "no speed or course, nor a recent fix"
    )
    return tracks, dropped


def project_positions(
    positions: pa.Table, vessel: np.ndarray, center: tuple[float, float]
) -> Tracks:
    time, lat, lon, sog, cog, length, beam = (
        positions[name].to_numpy().astype(float)
        for name in ("time", "lat", "lon", "sog", "cog", "length", "width")
    )
    projection = LocalProjection(*center)
    position = projection.project_points(lon, lat)
    course = np.where(
        np.isnan(cog), np.nan, projection.project_bearings(lon, lat, np.nan_to_num(cog), position)
    )
    speed = sog * KNOT
    velocity = speed * (np.cos(course) + 1j * np.sin(course))
    return Tracks(vessel, time, position, velocity, speed, length, beam)


def _detect_outliers(tracks: Tracks) -> np.ndarray:
    """Mask the fixes that are unreachable from a majority of the previous `_VOTING_FIXES`.

    Unlike comparison with the last retained fix, a vote recovers when that fix is the outlier.
    """
    votes = np.zeros(len(tracks), int)
    speed = np.nan_to_num(tracks.speed, nan=_MAX_SPEED)
    for lag in range(1, _VOTING_FIXES + 1):
        elapsed = tracks.time[lag:] - tracks.time[:-lag]
        can_vote = (tracks.vessel[lag:] == tracks.vessel[:-lag]) & (elapsed <= REFERENCE_AGE[1])
        # Timestamps come from the receiver and may differ from the fix time by several seconds.
        max_distance = 50 + (1.5 * np.maximum(speed[lag:], speed[:-lag]) + 2) * (elapsed + 3)
        reachable = np.abs(tracks.position[lag:] - tracks.position[:-lag]) <= max_distance
        votes[lag:] += can_vote * np.where(reachable, 1, -1)
    return votes < 0


def _derive_motion(tracks: Tracks) -> None:
    """Impute missing speed or course, in place, from the displacement since the reference fix."""
    reference, age = tracks.find_references()
    velocity = (tracks.position - tracks.position[reference]) * (1 / age)
    unknown = np.isnan(tracks.speed)
    tracks.speed[unknown] = np.abs(velocity[unknown])
    derived = np.where(
        tracks.speed <= MIN_MOVING_SPEED, 0, tracks.speed * np.exp(1j * np.angle(velocity))
    )
    np.copyto(tracks.velocity, derived, where=np.isnan(tracks.velocity))
