"""Build sorted, deduplicated tracks from reports, with "not available" sentinels as NaN."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tidetune.core.errors import InputError
from tidetune.maritime.ais.reports import NUMERIC_FIELDS, STATIC_FIELDS
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.timestamps.resolver import SourceConventions

Columns = dict[str, np.ndarray]

# AIS encodes "not available" just outside these ranges: 91, 181, 102.3, 360, 511, 15 or 0.
_VALID_RANGES = {
    "lat": (-90, 90),
    "lon": (-180, 180),
    "sog": (0, 102.25),
    "cog": (0, 359.999),
    "heading": (0, 359.999),
    "rot": (-720.5, 720.5),
    "status": (0, 14),
    "length": (0.1, 1022),
    "width": (0.1, 126),
    "ship_type": (1, 99),
}
_ROT_NOT_AVAILABLE = -128
_COURSE_WRAP = 409.6  # NOAA decodes the 12-bit COG (tenths of a degree) as a signed integer


def mask_unavailable(columns: Columns, name: str, conventions: SourceConventions) -> None:
    """Validate one log's coordinates and set its "not available" values to NaN, in place."""
    _check_degrees(columns["lat"], columns["lon"], name)
    if "cog" in columns:
        _unwrap_courses(columns["cog"], conventions)
    mask_out_of_range(columns)


def mask_out_of_range(columns: Columns) -> None:
    """Set out-of-range values to NaN, in place and per row. An invalid `lon` also masks `lat`."""
    lat, lon = columns["lat"], columns["lon"]
    if "rot" in columns:
        columns["rot"][columns["rot"] == _ROT_NOT_AVAILABLE] = np.nan
    for field in columns.keys() & _VALID_RANGES.keys():
        values, (low, high) = columns[field], _VALID_RANGES[field]
        values[(values < low) | (values > high)] = np.nan
    lat[np.isnan(lon) | ((lat == 0) & (lon == 0))] = np.nan  # receivers without a fix send 0, 0


def _check_degrees(lat: np.ndarray, lon: np.ndarray, name: str) -> None:
    has_fix = (np.abs(lat) != 91) & (np.abs(lon) != 181) & np.isfinite(lat) & np.isfinite(lon)
    out_of_range = has_fix & ((np.abs(lat) > 90) | (np.abs(lon) > 180))
    if 4 * out_of_range.sum() > max(has_fix.sum(), 4) or (
        out_of_range.any() and not (has_fix & ~out_of_range).any()
    ):
        row = out_of_range.argmax()
        raise InputError(
            f"{name} has positions such as latitude {lat[row]:g}, longitude {lon[row]:g}. Give "
            "degrees within ±90 and ±180; if the columns are swapped, name them with --column."
        )


def _unwrap_courses(cog: np.ndarray, conventions: SourceConventions) -> None:
    is_negative = cog < 0
    values = cog[is_negative]
    if conventions.wrapped_courses or ((values < -180) & (values >= -_COURSE_WRAP / 2)).any():
        cog[is_negative] = np.round(values + _COURSE_WRAP, 6)
    elif not (cog > 180).any() and (values != -1).any():  # courses from -180 to 180
        cog[is_negative] += 360


def build_tracks(logs: list[Columns], vessels: list[str], diagnostics: Diagnostics) -> pa.Table:
    """Merge `logs` into one table, popping one column at a time to avoid a second copy."""
    sizes = [len(log["time"]) for log in logs]
    missing_masks = {m: np.repeat([m not in log for log in logs], sizes) for m in ("sog", "cog")}

    def pop_column(column: str, rows: np.ndarray | slice) -> np.ndarray:
        parts = [
            log.pop(column) if column in log else np.full(size, np.nan)
            for log, size in zip(logs, sizes, strict=True)
        ]
        return (parts[0] if len(parts) == 1 else np.concatenate(parts))[rows]

    names = pa.array(vessels, pa.string())
    name_order = pc.sort_indices(names).to_numpy()
    vessel = np.argsort(name_order).astype(np.int32)[pop_column("vessel", slice(None))]
    time = pop_column("time", slice(None))
    order = np.lexsort((time, vessel))
    order = order[np.isfinite(time[order])]
    vessel, time, lat = vessel[order], time[order], pop_column("lat", order)

    fixes = np.flatnonzero(np.isfinite(lat))
    fixes = fixes[compute_unique_mask(vessel[fixes], time[fixes], diagnostics)]

    time, lat, rows = time[fixes], lat[fixes], order[fixes]
    columns = {"time": time, "lat": lat}
    for field in NUMERIC_FIELDS[1:]:
        if field in STATIC_FIELDS:
            columns[field] = _forward_fill(pop_column(field, order), vessel)[fixes]
        else:
            columns[field] = pop_column(field, rows)
    vessel = vessel[fixes]
    _derive_motion(columns, vessel, {field: mask[rows] for field, mask in missing_masks.items()})
    return pa.table({"vessel": names.take(name_order).take(vessel), **columns})


def compute_unique_mask(
    vessel: np.ndarray, time: np.ndarray, diagnostics: Diagnostics
) -> np.ndarray:
    """Return a mask that excludes duplicates from rows sorted by `vessel`, then `time`."""
    is_duplicate = np.zeros(len(time), bool)
    is_duplicate[1:] = (np.diff(vessel) == 0) & (np.diff(time) == 0)
    diagnostics.count_dropped("repeats", is_duplicate.sum())
    return ~is_duplicate


def _forward_fill(values: np.ndarray, vessel: np.ndarray) -> np.ndarray:
    """Forward-fill `values` per vessel. Backfilling would leak future data into predictions."""
    is_source = np.isfinite(values)
    is_source[1:] |= vessel[1:] != vessel[:-1]
    source_indices = np.arange(len(values), dtype=np.int32)
    source_indices[~is_source] = 0
    return values[np.maximum.accumulate(source_indices, out=source_indices)]


def _derive_motion(columns: Columns, vessel: np.ndarray, missing_masks: Columns) -> None:
    """Derive `sog` and `cog` from the previous fix, for rows whose log lacks that column."""
    is_missing = missing_masks["sog"] | missing_masks["cog"]
    rows = 1 + np.flatnonzero(is_missing[1:] & (vessel[1:] == vessel[:-1]))
    if not len(rows):
        return
    from pyproj import Geod

    geod = Geod(ellps="WGS84")
    time, lat, lon = columns["time"], columns["lat"], columns["lon"]
    for indices in np.array_split(rows, 1 + len(rows) // 500_000):
        _, back_azimuth, meters = geod.inv(
            lon[indices - 1], lat[indices - 1], lon[indices], lat[indices]
        )
        derived = {
            "sog": meters / (time[indices] - time[indices - 1]) * 3600 / 1852,
            "cog": np.where(meters > 0, (back_azimuth + 180) % 360, np.nan),
        }
        for field, values in derived.items():
            columns[field][indices] = np.where(
                missing_masks[field][indices], values, columns[field][indices]
            )
