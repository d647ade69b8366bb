"""Convert local times to UTC across daylight saving time (DST) transitions."""

import re
from datetime import datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pyarrow as pa

from tidetune.core.errors import InputError
from tidetune.maritime.io.timestamps.parser import SECONDS_PER_DAY

_QUARTER_HOUR = 900  # every DST transition falls on a multiple of this
_JITTER = 60  # seconds of reordering tolerated in logs merged from several receivers


def parse_zone(name: str) -> tzinfo:
    if match := re.fullmatch(r"(?i)(?:UTC|GMT)?([-+])(0?\d|1[0-4])(?::?([0-5]\d))?", name):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return timezone(-offset if match[1] == "-" else offset)
    try:
        return ZoneInfo("UTC" if name.upper() in ("UTC", "Z") else name)
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise InputError(
            f"The time zone {name!r} is not known. "
            "Give a name such as Europe/Paris, an offset such as +02:00, or UTC."
        ) from error


def to_utc(local: np.ndarray, vessel: np.ndarray | None, zone: tzinfo) -> np.ndarray:
    """Convert `local`, in log order, to UTC. Nonexistent or ambiguous times become NaN.

    If `vessel` is None, the rows are treated as unordered.
    """
    before, after = _compute_utc_offsets(local, zone)
    utc = np.where(before == after, local - before, np.nan)
    if vessel is None:
        return utc
    is_repeated = before > after
    for day in np.unique(local[is_repeated] // SECONDS_PER_DAY):
        nearby = np.flatnonzero(np.abs(local - (day + 0.5) * SECONDS_PER_DAY) < SECONDS_PER_DAY)
        by_vessel = nearby[np.argsort(vessel[nearby], kind="stable")]
        tracks = np.split(by_vessel, np.flatnonzero(np.diff(vessel[by_vessel])) + 1)
        # A receiver's log is globally chronological; an export may be sorted only per vessel.
        for rows in (nearby, *tracks):
            resolved = _resolve_fold(local[rows], before[rows], after[rows])
            if resolved is not None:
                utc[rows] = resolved
                if rows is nearby:
                    break
    return utc


class LocalTimeConverter:
    """Streaming variant of `to_utc`, which resolves each time without lookahead."""

    def __init__(self, zone: tzinfo) -> None:
        self._zone = zone
        self._latest_repeated, self._in_second_fold = -np.inf, False

    def to_utc(self, local: np.ndarray) -> np.ndarray:
        before, after = _compute_utc_offsets(local, self._zone)
        utc = np.where(before >= after, local - before, np.nan)
        for row in np.flatnonzero(before > after):
            if abs(local[row] - self._latest_repeated) > SECONDS_PER_DAY:
                self._latest_repeated, self._in_second_fold = local[row], False
            self._in_second_fold |= local[row] < self._latest_repeated - _JITTER
            self._latest_repeated = max(self._latest_repeated, local[row])
            if self._in_second_fold:
                utc[row] = local[row] - after[row]
        return utc


def _compute_utc_offsets(local: np.ndarray, zone: tzinfo) -> tuple[np.ndarray, np.ndarray]:
    """Return UTC offsets in seconds for `fold=0` and `fold=1`, which differ in a transition."""
    quarters = pa.array(local // _QUARTER_HOUR).dictionary_encode()
    starts = [
        datetime(1970, 1, 1) + timedelta(seconds=quarter * _QUARTER_HOUR)
        for quarter in quarters.dictionary.to_pylist()
    ]
    before, after = (
        np.array(
            [zone.utcoffset(start.replace(fold=fold)) for start in starts], "timedelta64[s]"
        ).astype(float)[quarters.indices.to_numpy()]
        for fold in (0, 1)
    )
    return before, after


def _resolve_fold(local: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray | None:
    """Convert to UTC if `local` steps back exactly once, in the repeated hour; else None."""
    steps = np.flatnonzero(np.diff(local) < -_JITTER)
    if len(steps) != 1 or not (before > after)[steps[0] : steps[0] + 2].all():
        return None
    return local - np.where(np.arange(len(local)) <= steps[0], before, after)
