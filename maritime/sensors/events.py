"""Read user-supplied event labels: vessel, event type and time interval."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tidetune.core.errors import InputError
from tidetune.maritime.ais.cells import normalize_vessel_ids
from tidetune.maritime.ais.columns import AIS_SCHEMA
from tidetune.maritime.io.cells import normalize_text, to_mask
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.headers import ColumnSchema, tokenize_column_name
from tidetune.maritime.io.tables import CsvTable, read_csv_tables
from tidetune.maritime.io.timestamps.resolver import TimeOptions

MAX_EVENT_TYPES = 20
DEFAULT_EVENT_TYPE = "event"
_NEGATIVE_LABELS = {"normal", "none", "ok", "0", "false", "no", "negative"}
_POSITIVE_LABELS = {"1", "true", "yes", "positive"}
_TIME_UNITS = dict.fromkeys(("", "utc", "gmt", "local", "s", "ms"), 1.0)
EVENT_SCHEMA = ColumnSchema(
    aliases={
        "vessel": AIS_SCHEMA.aliases["vessel"],
        "start": "start starttime begin from starts startedat onset tstart timestamp datetime time",
        "end": "end endtime stop to until ends endedat finish tend",
        "date": "date day",
        "label": "label event eventtype type task kind class category anomaly anomalytype",
    },
    required=("vessel", "start"),
    units=dict.fromkeys(("start", "end", "date"), _TIME_UNITS),
    keywords={"vessel": {"mmsi"}, "start": {"start", "begin"}, "end": {"end"}, "label": {"label"}},
    excluded_keywords={"lat", "lon", "latitude", "longitude", "id"},
    fallback_aliases={"vessel": "vesselname shipname name"},
)


@dataclass(frozen=True)
class Event:
    kind: str
    vessel: str
    start: float
    end: float
    """UTC epoch seconds."""


def read_events(
    path: Path, options: TimeOptions, overrides: Mapping[str, str], diagnostics: Diagnostics
) -> list[Event]:
    """Read the events in `path`. Invalid rows raise: dropping one would label it as normal."""
    events = []
    for table in read_csv_tables(path, EVENT_SCHEMA, overrides):
        event_types = _parse_event_types(table)
        is_event = np.array([event_type not in _NEGATIVE_LABELS for event_type in event_types])
        starts, ends = _parse_intervals(table, options)
        is_mmsi = "mmsi" in table.mapping.get_column_key("vessel")
        vessels = normalize_vessel_ids(table.get_cells("vessel"), table.name, is_mmsi).to_pylist()
        diagnostics.count_dropped("labels that say nothing happened", (~is_event).sum())
        for row in np.flatnonzero(is_event).tolist():
            for is_invalid, problem in (
                (not event_types[row], "no label"),
                (not vessels[row], "no vessel"),
                (np.isnan(starts[row] + ends[row]), "no valid time in its time zone"),
                (ends[row] < starts[row], "an end before its start"),
            ):
                if is_invalid:
                    raise table.build_error(
                        row, f"the event has {problem}", "Correct or remove the line"
                    )
            events.append(Event(event_types[row], vessels[row], starts[row], ends[row]))
    if not 0 < len(unique_types := {event.kind for event in events}) <= MAX_EVENT_TYPES:
        raise InputError(
            f"{path} has {len(unique_types)} event types; expected 1 to {MAX_EVENT_TYPES}. "
            "List the events, or select the event type column with --column label=NAME."
        )
    return events


def _parse_event_types(table: CsvTable) -> list[str]:
    if "label" not in table:
        return [DEFAULT_EVENT_TYPE] * len(table)
    names = [(name or "").casefold() for name in table.parse_names("label")]
    return [
        DEFAULT_EVENT_TYPE if name in _POSITIVE_LABELS else "_".join(tokenize_column_name(name))
        for name in names
    ]


def _parse_intervals(table: CsvTable, options: TimeOptions) -> tuple[np.ndarray, np.ndarray]:
    """Return start and end times. A missing end time defaults to the start time."""
    has_end = to_mask(normalize_text(table.get_cells("end")).is_valid())
    columns = ("start", "end") if has_end.any() else ("start",)
    times = table.parse_timestamps(
        columns, options, Diagnostics(), "events", is_sorted=False, require_dates=False
    )
    return times[0], np.where(has_end, times[-1], times[0])
