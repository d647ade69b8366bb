"""Shore-based sensors (gauge, LiDAR and cameras) and the waterway chart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tidetune.core.errors import InputError
from tidetune.core.utils.progress import ProgressCallback
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.mfgcn.data.nodes import WATER_READINGS
from tidetune.maritime.mfgcn.data.segments import DURATION, HISTORY, Ragged
from tidetune.maritime.mfgcn.data.sensors import AIS_CHANNELS, STALENESS, describe_sensors
from tidetune.maritime.mfgcn.data.series import Series
from tidetune.maritime.mfgcn.data.tracks import Timeline, Tracks
from tidetune.maritime.mfgcn.features import detections as sightings
from tidetune.maritime.mfgcn.labels.chart_rules import compute_chart_values, list_chart_channels
from tidetune.maritime.sensors.gauge import GaugeLog
from tidetune.maritime.sensors.stations import SensorContext, SensorReader
from tidetune.maritime.sensors.waterway.chart import Chart
from tidetune.maritime.sensors.waterway.projection import LocalProjection
from tidetune.maritime.sensors.waterway.site import Site

_MAX_LEVEL_AGE = 86_400


@dataclass(frozen=True)
class SensorInputs:
    """Validated non-AIS sensor inputs, before projection to map coordinates."""

    site: Site = field(default_factory=Site)
    gauge: GaugeLog | None = None
    stations: Sequence[SensorReader] = ()


class ShoreSensors:
    def __init__(
        self, instruments: SensorInputs, center: tuple[float, float], tracks: Tracks
    ) -> None:
        self._gauge, self._stations = instruments.gauge, instruments.stations
        self._projection, self.chart = LocalProjection(*center), None
        if instruments.site.features:
            moving = tracks.moving
            self.chart = Chart(
                instruments.site, self._projection, tracks.position[moving], tracks.velocity[moving]
            )
        if self._gauge:
            levels = self._gauge.levels[:, None]
            self._levels = Series(np.zeros(len(levels)), self._gauge.times, levels)

    def describe_sensors(self) -> dict[str, dict[str, object]]:
        """Return the `sensors` entry of the dataset's `info`."""
        extra = list_chart_channels(self.chart)
        channels = {"ais": AIS_CHANNELS + extra}
        channels |= {station.sensor: sightings.CHANNELS + extra for station in self._stations}
        sensor_info = describe_sensors(channels | ({"water": ("level",)} if self._gauge else {}))
        for station in self._stations:
            sensor_info[station.sensor]["staleness"] = station.staleness
        return sensor_info

    def get_level(self, times: np.ndarray) -> np.ndarray:
        """Return water levels at `times`: 0 without a gauge, so heights are relative to water."""
        return (
            self._gauge.get_levels(times, _MAX_LEVEL_AGE)
            if self._gauge
            else np.zeros(np.shape(times))
        )

    def compute_chart_values(self, tracks: Tracks) -> np.ndarray:
        return compute_chart_values(self.chart, tracks.position, tracks.velocity, tracks.beam)

    def detect_ships(
        self, timeline: Timeline, option: str, notes: list[str], on_progress: ProgressCallback
    ) -> dict[str, Series]:
        """Return each shore sensor's detections of the ships in `timeline`. Appends to `notes`."""
        if (
            self._gauge
            and np.isnan(
                self._gauge.get_levels((timeline.list_slots() + 1) * DURATION, STALENESS["water"])
            ).all()
        ):
            span = "from {start} to {end}".format(**self._gauge.summarize())
            raise InputError(
                f"--gauge runs {span}, and has no reading in the time of {option}. "
                "Use a gauge log of the same days, and check the time zones."
            )
        detections = {}
        for station in self._stations:
            collector, diagnostics = sightings.DetectionCollector(), Diagnostics()
            expected = partial(sightings.predict_nearby_ships, timeline)
            station.read_detections(
                SensorContext(
                    self._projection,
                    self.chart,
                    self.get_level,
                    expected,
                    collector.add_detections,
                    diagnostics,
                ),
                on_progress,
            )
            series = detections[station.sensor] = collector.build_series(self.chart)
            dropped = f"Dropped: {diagnostics.format_dropped() or 'nothing'}."
            if not len(series.time):
                raise InputError(
                    f"--{station.sensor} detected no ship of {option}. {dropped} Check its times "
                    "and time zone, and its position, bearing and height in --waterway. If its "
                    "clock is not aligned to whole UTC seconds, raise --staleness."
                )
            notes.append(
                f"--{station.sensor}: {len(series.time):,} detections of "
                f"{len(np.unique(series.vessel)):,} vessels of {option}. {dropped}"
            )
        return detections

    def slice_streams(
        self, detections: Mapping[str, Series], vessel: np.ndarray, start: np.ndarray
    ) -> dict[str, tuple[Ragged, Ragged]]:
        streams = {
            station.sensor: detections[station.sensor].slice_segments(
                vessel, start, start - HISTORY - station.staleness
            )
            for station in self._stations
        }
        if self._gauge:
            # The trend at a segment's first step needs `WATER_READINGS` earlier readings.
            times = self._gauge.times
            oldest = times[(times.searchsorted(start - HISTORY, "right") - WATER_READINGS).clip(0)]
            since = oldest.clip(start - _MAX_LEVEL_AGE, start)
            streams["water"] = self._levels.slice_segments(np.zeros(len(start)), start, since)
        return streams


def extract_lidar_heights(detections: Mapping[str, Series]) -> Series | None:
    """Use LiDAR only: camera heights are too imprecise for bridge clearance labels."""
    if "lidar" not in detections:
        return None
    series = detections["lidar"]
    heights = series.values[:, sightings.CHANNELS.index("height")]
    known = np.isfinite(heights)
    return Series(series.vessel[known], series.time[known], heights[known])
