"""Loading and validation of an import's auxiliary (non-AIS) inputs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tidetune.core.errors import InputError
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.timestamps.resolver import TimeOptions
from tidetune.maritime.mfgcn.data.segments import GRID, HORIZON
from tidetune.maritime.mfgcn.features.shore_sensors import SensorInputs
from tidetune.maritime.mfgcn.labels import close_quarters
from tidetune.maritime.mfgcn.labels.rules import Horizon
from tidetune.maritime.sensors.events import Event, read_events
from tidetune.maritime.sensors.gauge import read_gauge
from tidetune.maritime.sensors.stations import (
    MAX_STALENESS,
    CameraReader,
    LidarReader,
    SensorReader,
)
from tidetune.maritime.sensors.video import DEFAULT_DETECTOR
from tidetune.maritime.sensors.waterway.site import Site, read_site

_TABLE_PREFIXES = ("gauge", "labels")


@dataclass(frozen=True)
class AuxiliaryOptions:
    """Each field holds the `data import mfgcn` option of the same name."""

    waterway: Path | None = None
    labels: Path | None = None
    gauge: Sequence[Path] = ()
    lidar: Sequence[Path] = ()
    video: Sequence[Path] = ()
    unit: str | None = None
    gauge_timezone: str | None = None
    horizon: Horizon | None = None
    staleness: float | None = None
    detector: str = DEFAULT_DETECTOR
    detect_every: int = 5


@dataclass(frozen=True)
class AuxiliaryInputs:
    instruments: SensorInputs = field(default_factory=SensorInputs)
    events: Sequence[Event] = ()
    horizon: Horizon = close_quarters.HORIZON
    notes: Sequence[str] = ()


def select_column_mapping(table: str, columns: Mapping[str, str]) -> dict[str, str]:
    """Return the `--column` mappings prefixed with `table`. An empty `table` selects AIS."""
    prefixes = {
        key: prefix if (prefix := key.partition(".")[0]) in _TABLE_PREFIXES else ""
        for key in columns
    }
    return {
        key.removeprefix(f"{table}."): columns[key] for key in columns if prefixes[key] == table
    }


def load_auxiliary_inputs(
    files: AuxiliaryOptions,
    timezone: str | None,
    date_order: str | None,
    columns: Mapping[str, str],
    model_sensors: Mapping[str, Mapping[str, Any]],
) -> AuxiliaryInputs:
    """`model_sensors` is the `sensors` info of the model of `--for`, or empty without one."""

    def get_staleness(sensor: str) -> float | None:
        return files.staleness or model_sensors.get(sensor, {}).get("staleness")

    options, diagnostics = TimeOptions.from_strings(timezone, date_order), Diagnostics()
    horizon = _resolve_horizon(files)
    if files.staleness is not None and not 0 < files.staleness <= MAX_STALENESS:
        raise InputError(
            f"--staleness {files.staleness} is out of range. Use up to {MAX_STALENESS:.0f} s."
        )
    site = read_site(files.waterway, diagnostics) if files.waterway else Site()
    gauge, events = None, []
    if files.gauge:
        with _qualify_error_options("gauge"):
            gauge = read_gauge(
                files.gauge,
                unit=files.unit,
                timezone=files.gauge_timezone or timezone,
                columns=select_column_mapping("gauge", columns),
                date_order=date_order,
            )
        span = "{readings:,} readings from {start} to {end}".format(**gauge.summarize())
        dropped = gauge.diagnostics.format_dropped() or "nothing"
        diagnostics.add_note(
            f"--gauge: {span}. {' '.join(gauge.diagnostics.notes)} Dropped: {dropped}."
        )
    if files.labels:
        with _qualify_error_options("labels"):
            events = read_events(
                files.labels, options, select_column_mapping("labels", columns), diagnostics
            )
        diagnostics.add_note(
            f"--labels: {len(events):,} events. "
            f"Dropped: {diagnostics.format_dropped() or 'nothing'}."
        )
    stations: list[SensorReader] = []
    if files.video:
        stations.append(
            CameraReader(
                files.video,
                site,
                options,
                get_staleness("video"),
                files.detector,
                files.detect_every,
            )
        )
    if files.lidar:
        stations.append(LidarReader(files.lidar, site, options, get_staleness("lidar")))
    return AuxiliaryInputs(SensorInputs(site, gauge, stations), events, horizon, diagnostics.notes)


def _resolve_horizon(files: AuxiliaryOptions) -> Horizon:
    """With `labels` or `waterway` the default is shorter: deviations are less predictable."""
    default = HORIZON if files.labels or files.waterway else close_quarters.HORIZON
    first, last = files.horizon or default
    if not 0 <= first < last <= close_quarters.HORIZON[1] or first % GRID or last % GRID:
        raise InputError(
            f"--horizon {first} {last} is invalid. Use two multiples of {GRID} from 0 to "
            f"{close_quarters.HORIZON[1]}, the smaller first."
        )
    return first, last


@contextmanager
def _qualify_error_options(table: str) -> Iterator[None]:
    """Rewrite `--column` and `--timezone` in reader errors to the import's flags for `table`."""
    try:
        yield
    except InputError as error:
        message = str(error).replace("--column ", f"--column {table}.")
        timezone_flag = "--gauge-timezone" if table == "gauge" else "--timezone"
        raise InputError(message.replace("--timezone", timezone_flag)) from error
