"""Read water levels from USGS, NOAA CO-OPS and European records, in meters and UTC."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from tidetune.core.errors import InputError
from tidetune.maritime.io.cells import normalize_text, to_mask
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.headers import ColumnSchema, normalize_column_name, tokenize_column_name
from tidetune.maritime.io.tables import CsvTable, read_csv_tables
from tidetune.maritime.io.timestamps.resolver import TimeOptions
from tidetune.maritime.io.timestamps.time_zones import parse_zone, to_utc

METERS_PER_UNIT = {
    **dict.fromkeys(("m", "metre", "metres", "meter", "meters"), 1.0),
    **dict.fromkeys(("cm", "centimetres", "centimeters", "zentimeter"), 0.01),
    **dict.fromkeys(("mm", "millimetres", "millimeters"), 0.001),
    **dict.fromkeys(("ft", "feet", "foot"), 0.3048),
}
_USGS_PARAMETERS = {"00072": "m", **dict.fromkeys(("00065", "62614", "62615", "62620"), "ft")}
# Each abbreviation is a fixed offset in any season. CST is accepted only in USGS files.
_ZONES = {
    **dict.fromkeys(("UTC", "GMT"), "UTC"),
    **dict.fromkeys(("MEZ", "CET", "MET"), "+01"),
    **dict.fromkeys(("MESZ", "CEST"), "+02"),
}
_USGS_ZONES = {
    "AST": "-04", "EST": "-05", "EDT": "-04", "CST": "-06", "CDT": "-05", "MST": "-07",
    "MDT": "-06", "PST": "-08", "PDT": "-07", "AKST": "-09", "AKDT": "-08", "HST": "-10",
}  # fmt: skip
_MAX_LEVEL_METERS = 500
_MISSING_SENTINELS = (-99999, -9999, -999.999, -999.99, -999, -777, 9999, 99999, 999999999, -999999)

_ALIASES = "waterlevel gageheight gaugeheight stage level wasserstand pegelstand pegel hauteur"
_TIME_UNITS = dict.fromkeys(("", "utc", "gmt", "local", "lst", "lstldt", "mez", "cet"), 1.0)
_LEVEL_UNITS = {"": 1.0, **METERS_PER_UNIT}
_GAUGE_SCHEMA = ColumnSchema(
    aliases={
        "time": "datetime timestamp time zeitpunkt zeitstempel datumzeit datumuhrzeit uhrzeit "
        "zeit dateheure dateobs heure tijd waarnemingtijd t",
        "date": "date datum day waarnemingdatum",
        "level": f"verified {_ALIASES} waterstand waterhoogte niveau nivel preliminary height wl",
        "preliminary": "preliminary",
        "zone": "tzcd timezone tz zeitzone",
        "unit": "unit units einheit eenheid eenheidcode unite",
        "station": "siteno station stationid messstelle codestation locatie",
    },
    required=("time", "level"),
    units={
        **dict.fromkeys(("time", "date"), _TIME_UNITS),
        **dict.fromkeys(("level", "preliminary"), _LEVEL_UNITS),
    },
    keywords={
        "time": {"time", "timestamp", "datetime"},
        "level": {*_ALIASES.split(), *_USGS_PARAMETERS},
    },
    excluded_keywords={"cd", "zone", "quality", "flag", "status", "predicted", "forecast"},
    fallback_aliases={
        "level": "value wert messwert meting valeur numeriekewaarde resultatobs w h v"
    },
)


@dataclass(frozen=True)
class GaugeLog:
    times: np.ndarray
    """UTC epoch seconds, ascending."""
    levels: np.ndarray
    """Meters above the gauge datum."""
    diagnostics: Diagnostics

    def summarize(self) -> dict[str, Any]:
        return {
            "readings": len(self.times),
            "start": datetime.fromtimestamp(self.times[0], UTC).isoformat(),
            "end": datetime.fromtimestamp(self.times[-1], UTC).isoformat(),
            "min_m": round(float(self.levels.min()), 6),
            "max_m": round(float(self.levels.max()), 6),
            "dropped": dict(self.diagnostics.dropped.most_common()),
            "notes": self.diagnostics.notes,
        }

    def get_levels(self, times: np.ndarray, max_age: float) -> np.ndarray:
        """Return the latest level at or before each of `times`, NaN if older than `max_age`."""
        latest = self.times.searchsorted(times, "right") - 1
        is_fresh = (latest >= 0) & (times - self.times[latest] <= max_age)
        return np.where(is_fresh, self.levels[latest], np.nan)


def read_gauge(
    paths: str | Path | Iterable[str | Path],
    *,
    unit: str | None = None,
    timezone: str | None = None,
    columns: Mapping[str, str] | None = None,
    date_order: str | None = None,
) -> GaugeLog:
    """Read one gauge's files. `unit` and `timezone` apply to files that declare none."""
    if unit is not None and unit.lower() not in METERS_PER_UNIT:
        raise InputError(f"--unit {unit} is invalid. Give m, cm, mm or ft.")
    options, diagnostics = TimeOptions.from_strings(timezone, date_order), Diagnostics()
    chunks, stations = [], set()
    for path in [paths] if isinstance(paths, str | Path) else paths:
        for table in read_csv_tables(path, _GAUGE_SCHEMA, columns or {}, diagnostics):
            # Skip the RDB row below the header, which gives column widths and types (15s, 20d).
            table = table.filter_rows(
                ~to_mask(pc.match_substring_regex(table.get_cells("time"), r"^\d+[ds]$"))
            )
            times, levels = _parse_readings(table, unit, options, diagnostics)
            stations |= set(_get_distinct_values(table.filter_rows(np.isfinite(times)), "station"))
            if len(stations) > 1:
                raise InputError(
                    f"With {table.name}, the readings are of several gauges: "
                    f"{', '.join(sorted(stations)[:5])}. Give readings from one gauge."
                )
            chunks.append((times, levels))
    times, levels = np.concatenate(chunks, axis=1)
    diagnostics.count_dropped("rows without a level", (np.isfinite(times) & np.isnan(levels)).sum())
    is_valid = np.isfinite(times + levels)
    times, first_indices = np.unique(times[is_valid], return_index=True)
    diagnostics.count_dropped("repeats", is_valid.sum() - len(times))
    if not len(times):
        raise InputError(
            f"There is no water level in {table.name} ({diagnostics.format_dropped()}). "
            "Give a file with water levels, or select their column with --column level=NAME."
        )
    return GaugeLog(times, levels[is_valid][first_indices], diagnostics)


def _parse_readings(
    table: CsvTable, unit: str | None, options: TimeOptions, diagnostics: Diagnostics
) -> tuple[np.ndarray, np.ndarray]:
    try:
        times = _parse_times(table, options, diagnostics)
    except InputError as error:
        if unit or _detect_unit(table):
            raise
        raise InputError(
            f"{error} It also declares no unit: add --unit m, cm, mm or ft."
        ) from error
    return times, _parse_levels(table, unit, diagnostics)


def _get_distinct_values(table: CsvTable, field: str) -> list[str]:
    return normalize_text(table.get_cells(field)).drop_null().unique().to_pylist()


def _parse_levels(
    table: CsvTable, requested_unit: str | None, diagnostics: Diagnostics
) -> np.ndarray:
    declared = _detect_unit(table)
    if (
        declared
        and requested_unit
        and METERS_PER_UNIT[declared] != METERS_PER_UNIT[requested_unit.lower()]
    ):
        raise InputError(
            f"{table.name} declares its levels in {declared}, which contradicts "
            f"--unit {requested_unit}. Omit the option."
        )
    if not (unit := declared or requested_unit):
        raise InputError(
            f"{table.name} declares no unit for {table.mapping.get_column_name('level')}. "
            "Give --unit m, cm, mm or ft."
        )
    scale = METERS_PER_UNIT[unit.lower()]
    max_value = _MAX_LEVEL_METERS / scale if scale < 0.1 else 0
    levels, is_non_numeric = table.parse_numbers(table.mapping.indices["level"], max_value)
    if is_non_numeric.sum() > np.isfinite(levels).sum():
        row = int(is_non_numeric.argmax())
        problem = f"the level {table.get_cells('level')[row]} is not a number"
        raise table.build_error(row, problem, "Use numeric values, or give --column level=NAME")
    if "preliminary" in table:  # CO-OPS verifies readings about a month later
        preliminary, _ = table.parse_numbers(table.mapping.indices["preliminary"])
        levels = np.where(np.isnan(levels), preliminary, levels)
    diagnostics.add_note(
        f"Levels are the column {table.mapping.get_column_name('level')}, read in {unit}."
    )
    return np.where(np.isin(levels, _MISSING_SENTINELS), np.nan, levels) * scale


def _detect_unit(table: CsvTable) -> str | None:
    words = tokenize_column_name(table.mapping.get_column_name("level"))
    matches = [
        re.search(r"(?i)^\W*(?:units?|einheit|unité)\W+(\w+)", line) for line in table.preamble
    ]
    units = {
        *(_USGS_PARAMETERS.get(word, word) for word in words[1:]),
        table.mapping.get_unit("level") or "",
        *(match[1].lower() for match in matches if match),
    } & METERS_PER_UNIT.keys()
    units |= set(map(normalize_column_name, _get_distinct_values(table, "unit")))
    if not units <= METERS_PER_UNIT.keys() or len({METERS_PER_UNIT[unit] for unit in units}) > 1:
        raise InputError(
            f"{table.name} gives its values in {' and '.join(sorted(units))}. "
            "Keep only its water levels, all in one of m, cm, mm and ft."
        )
    return min(units, default=None)


def _parse_times(table: CsvTable, options: TimeOptions, diagnostics: Diagnostics) -> np.ndarray:
    if not (zones := _get_distinct_values(table, "zone")):
        declared = _detect_zone(table)
        options = replace(options, zone=parse_zone(declared)) if declared else options
        return table.parse_timestamps(["time"], options, diagnostics, "readings")[0]
    zone_offsets = _ZONES | (_USGS_ZONES if table.mapping.get_column_key("zone") == "tzcd" else {})
    times, cells = np.full(len(table), np.nan), normalize_text(table.get_cells("zone"))
    diagnostics.count_dropped("readings without a time zone", cells.null_count)
    # Infer the date order from the entire file, not from the rows of one time zone.
    (local,) = table.parse_timestamps(["time"], replace(options, zone=UTC), diagnostics, "readings")
    for name in zones:
        rows = to_mask(pc.equal(cells, name)) & np.isfinite(local)
        if rows.any():
            times[rows] = _convert_to_utc(
                table, rows, local, zone_offsets.get(name.upper(), name), options
            )
    return times


def _convert_to_utc(
    table: CsvTable, rows: np.ndarray, local: np.ndarray, name: str, options: TimeOptions
) -> np.ndarray:
    try:
        zone = parse_zone(name)
    except InputError:
        if not options.zone:
            problem = f"the time zone {name} is unknown or ambiguous"
            raise table.build_error(
                int(rows.argmax()), problem, "Give it with --timezone"
            ) from None
        zone = options.zone
    has_offset = to_mask(
        pc.match_substring_regex(table.get_cells("time"), r"^\d{10}|:\d\d\S*[-+Z]")
    )
    utc = to_utc(local[rows], np.zeros(rows.sum(), int), zone)
    return np.where(has_offset[rows], local[rows], utc)


def _detect_zone(table: CsvTable) -> str | None:
    """Return the zone in the time column's name or a preamble line such as `Zeitbezug:;MEZ`."""
    column_names = [
        table.mapping.get_column_name(field) for field in ("date", "time") if field in table
    ]
    zone_lines = [
        line for line in table.preamble if re.search(r"(?i)zeitbezug|zeitzone|time ?zone", line)
    ]
    text = " ".join(column_names + zone_lines).upper()
    if offset := re.search(r"(?:UTC|GMT) ?([-+]\d\d?(?::\d\d)?)", text):
        return None if re.search(r"MESZ|CEST|DT\b", text) else offset[1]
    zones = {_ZONES[word] for word in re.findall(r"[A-Z]+", text) if word in _ZONES}
    if zones == {"+01", "+02"}:
        return "Europe/Berlin"
    return zones.pop() if len(zones) == 1 else None
