"""Five-minute segments of one ship, as Parquet rows and as flat arrays."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tidetune.core.errors import InputError
from tidetune.maritime.mfgcn.data.sensors import AIS_CHANNELS, GEOMETRY

Arrays = dict[str, np.ndarray]

DURATION = 300
HISTORY = 120
"""Maximum seconds between a graph's first and last steps."""
GRID = 10
"""Seconds between the instants at which every trial is scored."""
LABEL_GRID = 5
"""Seconds between stored labels: finer than `GRID`, so that short intervals can train on them."""
LABEL_TIMES = np.arange(0, DURATION, LABEL_GRID)
HORIZON = (10, 60)
"""Default range of seconds after an instant in which a hazard makes that instant abnormal."""
LATERAL_UNIT, VERTICAL_UNIT, LONGITUDINAL_UNIT = 4.0, 0.2, 10.0
"""Near-miss distances in meters. Margins are stored in multiples of these."""
MAX_CLEARANCE = 20.0
MIN_MARGIN, MAX_MARGIN = -4.0, 10.0
"""The loss clamps regression targets to this range: larger magnitudes do not affect a warning."""
NORMAL = "normal"
_ID_COLUMNS = ("group", "label", "vessel", "start")
_LABEL_DTYPES = {"instants": np.int32, "margins": np.float32, "waits": np.float32}
LABEL_COLUMNS = ("vessel", "start", *_LABEL_DTYPES)


@dataclass(frozen=True)
class Readings:
    times: np.ndarray
    """Ascending seconds from the segment's start, negative for earlier readings."""
    values: np.ndarray
    """[reading, channel], NaN where a channel is unknown."""


@dataclass(frozen=True)
class Segment:
    group: str
    label: str
    vessel: str
    start: int
    """UTC epoch seconds."""
    sensors: Mapping[str, Readings]
    traffic: Sequence[Readings]
    """The AIS readings of each other ship."""
    instants: np.ndarray
    """Labeled times in seconds from `start`: multiples of `LABEL_GRID`."""
    margins: np.ndarray
    """[instant, task]: minimum scaled clearance within the horizon. Negative is abnormal."""
    waits: np.ndarray
    """[instant, task]: seconds to the first abnormal time within the horizon, or NaN."""


@dataclass(frozen=True)
class Ragged:
    """A ragged array: all rows' `entries` concatenated, with each row's length in `counts`."""

    entries: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[np.ndarray]]) -> Ragged:
        flat = np.concatenate([np.empty(0), *(part.ravel() for row in rows for part in row)])
        return cls(flat, np.array([sum(part.size for part in row) for row in rows]))

    def to_arrow(self, dtype: type) -> pa.Array:
        width = int(np.prod(self.entries.shape[1:]))
        offsets = np.append(0, self.counts.cumsum() * width)
        return pa.ListArray.from_arrays(offsets, self.entries.ravel().astype(dtype, copy=False))


def to_table(segments: Sequence[Segment]) -> pa.Table:
    streams = {name: [[item.sensors[name]] for item in segments] for name in segments[0].sensors}
    streams["traffic"] = [list(segment.traffic) for segment in segments]
    return assemble_table(
        {name: [getattr(segment, name) for segment in segments] for name in _ID_COLUMNS},
        [
            Ragged.from_rows([[getattr(segment, name)] for segment in segments])
            for name in _LABEL_DTYPES
        ],
        {
            name: (
                Ragged.from_rows([[track.times for track in row] for row in rows]),
                Ragged.from_rows([[track.values for track in row] for row in rows]),
            )
            for name, rows in streams.items()
        },
        Ragged.from_rows(
            [[np.array([len(track.times) for track in row])] for row in streams["traffic"]]
        ),
    )


def assemble_table(
    identity: Mapping[str, Any],
    labels: Sequence[Ragged],
    streams: Mapping[str, tuple[Ragged, Ragged]],
    traffic_counts: Ragged,
) -> pa.Table:
    """Build a table of `Segment` fields from columns. Each of `streams` is (times, values)."""
    columns = {name: identity[name] for name in _ID_COLUMNS}
    for (name, dtype), entries in zip(_LABEL_DTYPES.items(), labels, strict=True):
        columns[name] = entries.to_arrow(dtype)
    for name, (times, values) in streams.items():
        milliseconds = to_milliseconds(times.entries)
        columns[f"{name}_ms"] = Ragged(milliseconds, times.counts).to_arrow(np.int32)
        columns[f"{name}_values"] = values.to_arrow(np.float32)
    return pa.table({**columns, "traffic_counts": traffic_counts.to_arrow(np.int32)})


def to_milliseconds(seconds: np.ndarray) -> np.ndarray:
    """Round up, so that a reading is never visible before its timestamp."""
    return np.ceil(np.round(seconds * 1000, 3))


def pack_keys(track: np.ndarray, milliseconds: np.ndarray) -> np.ndarray:
    """Pack `track` and `milliseconds` into one sort key, so one search covers all tracks."""
    return (track.astype(np.int64) << 32) + milliseconds.astype(np.int64)


def unpack_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    track = (keys + 2**31) >> 32
    return track, keys - (track << 32)


def decode_segments(rows: pa.Table, info: Mapping[str, Any]) -> Arrays:
    """Decode `rows` to flat arrays. A track is a row index for sensors, a ship for traffic."""
    streams = [*info["sensors"], "traffic"]
    stream_columns = [f"{name}_{part}" for name in streams for part in ("ms", "values")]
    _require_columns(rows, [*LABEL_COLUMNS, *stream_columns, "traffic_counts"])
    instants, segment = _flatten_column(rows, "instants")
    if (instants % LABEL_GRID).any() or ((instants < 0) | (instants >= DURATION)).any():
        raise _build_format_error(f"instants must be multiples of {LABEL_GRID} below {DURATION}")
    arrays = {
        "ship": np.array([hash_vessel(name) for name in rows["vessel"].to_pylist()], np.int64),
        "start": rows["start"].to_numpy(),
        "instants": instants,
        "instant_segment": segment,
        "margins": _read_matrix(rows, "margins", segment, len(info["tasks"])),
        "waits": _read_matrix(rows, "waits", segment, len(info["tasks"])),
    }
    if np.isnan(arrays["margins"]).any():
        raise _build_format_error("margins must not be NaN")
    counts, arrays["traffic_segment"] = _flatten_column(rows, "traffic_counts")
    for name in streams:
        milliseconds, segment = _flatten_column(rows, f"{name}_ms")
        track, channels = segment, AIS_CHANNELS
        if name == "traffic":
            track = np.repeat(np.arange(len(counts)), counts.clip(0))
            if not np.array_equal(arrays["traffic_segment"][track], segment):
                raise _build_format_error("traffic_counts must sum to the length of traffic_ms")
        else:
            channels = info["sensors"][name]["channels"]
        keys = arrays[f"{name}_keys"] = pack_keys(track, milliseconds)
        values = arrays[f"{name}_values"] = _read_matrix(
            rows, f"{name}_values", segment, len(channels)
        )
        if (np.diff(keys) < 0).any():
            raise _build_format_error(f"{name}_ms must be sorted by time")
        if np.isinf(values).any():
            raise _build_format_error(f"{name}_values must be finite, or NaN where unknown")
        if name in ("ais", "traffic") and np.isnan(values[:, : GEOMETRY.index("spread_30s")]).any():
            raise _build_format_error(
                f"{name}_values must give each fix a position, velocity and path"
            )
    return arrays


def _require_columns(rows: pa.Table, columns: Iterable[str]) -> None:
    for name in columns:
        if name not in rows.column_names or rows[name].null_count:
            raise _build_format_error(f"every row must have the column {name}")


def _flatten_column(rows: pa.Table, column: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the flattened entries of a list `column` and each entry's row index."""
    lists = rows[column].combine_chunks()
    row = np.repeat(np.arange(len(lists)), lists.value_lengths().to_numpy())
    return lists.flatten().to_numpy(zero_copy_only=False), row


def _read_matrix(rows: pa.Table, column: str, segment: np.ndarray, width: int) -> np.ndarray:
    lists = rows[column].combine_chunks()
    expected = np.bincount(segment, minlength=len(lists)) * width
    if not np.array_equal(lists.value_lengths().to_numpy(), expected):
        raise _build_format_error(f"{column} must hold {width} values for each time")
    return lists.flatten().to_numpy(zero_copy_only=False).reshape(-1, width)


def hash_vessel(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())


def _build_format_error(rule: str) -> InputError:
    return InputError(
        f"The dataset's MF-GCN segments are malformed: {rule}. "
        "Recreate it with `tidetune data generate mfgcn` or `tidetune data import mfgcn`."
    )
