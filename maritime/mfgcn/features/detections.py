"""Causal channels from LiDAR and camera detections matched to AIS ships."""

import numpy as np

from tidetune.maritime.mfgcn.data.series import Series
from tidetune.maritime.mfgcn.data.tracks import Timeline
from tidetune.maritime.mfgcn.labels.chart_rules import compute_chart_values
from tidetune.maritime.sensors.matching import UNMATCHED, AisCandidates, Detection
from tidetune.maritime.sensors.waterway.chart import Chart

CHANNELS = (
    "offset",
    "speed",
    "drift",
    "extent",
    "height",
    "other_ahead",
    "other_abeam",
    "other_closing",
)
_MAX_FIX_AGE = 120.0
"""Exceeds the AIS staleness limit, because shore sensors are most useful during AIS gaps."""
_REFERENCE_AGE = (4.0, 30.0)
"""Speeds are measured from the latest detection whose age in seconds is in this range."""


def predict_nearby_ships(
    timeline: Timeline, origin: complex, radius: float, time: float
) -> AisCandidates:
    """Return the ships within `radius` of `origin`, dead-reckoned to `time`."""
    recent = timeline.slice_time(time - _MAX_FIX_AGE, np.nextafter(time, np.inf))
    latest = recent[np.diff(recent.vessel, append=-1) != 0]
    position = latest.position + latest.velocity * (time - latest.time)
    in_range = np.abs(position - origin) < radius
    ships = latest[in_range]
    return AisCandidates(
        ships.vessel,
        position[in_range],
        np.exp(1j * np.angle(ships.velocity)),
        ships.length,
        ships.beam,
    )


class DetectionCollector:
    def __init__(self) -> None:
        self._rows: list[tuple[complex, ...]] = []

    def add_detections(
        self, time: float, sensor: complex, expected: AisCandidates, detections: list[Detection]
    ) -> None:
        """Record matched `detections`. The nearest other ship need not transmit AIS."""
        for own in (detection for detection in detections if detection.ship_index != UNMATCHED):
            others = [other.position - own.position for other in detections if other is not own]
            reported = (
                values[own.ship_index]
                for values in (expected.position, expected.direction, expected.beam)
            )
            self._rows.append(
                (
                    *(expected.vessel[own.ship_index], time, abs(own.position - sensor)),
                    *(own.position, own.length, own.height, min(others, key=abs, default=np.nan)),
                    *reported,
                )
            )

    def build_series(self, chart: Chart | None) -> Series:
        """Return `CHANNELS` plus chart channels, from the nearest sensor per vessel and second."""
        rows = np.array(self._rows, complex).reshape(-1, 10)
        vessel, time, distance = rows[:, :3].real.T
        rows = rows[np.lexsort((distance, np.ceil(time), vessel))]
        seconds = rows[:, 0].real + 1j * np.ceil(rows[:, 1].real)
        rows = rows[np.diff(seconds, prepend=-1) != 0]
        vessel, time, _, _, length, height, _, _, _, beam = rows.real.T
        position, other, reported, course = rows[:, [3, 6, 7, 8]].T

        prior = Series(vessel, time, rows).count_before(vessel, time - _REFERENCE_AGE[0]) - 1
        age = time - time[prior]
        age[(prior < 0) | (vessel[prior] != vessel) | (age > _REFERENCE_AGE[1])] = np.nan
        velocity = (position - position[prior]) * (1 / age)
        offset, local_velocity = other * course.conj(), velocity * course.conj()
        closing = (np.abs(other[prior]) - np.abs(other)) / age
        own_columns = [
            ((position - reported) * course.conj()).imag,
            local_velocity.real,
            local_velocity.imag,
            length,
            height,
        ]
        chart_columns = compute_chart_values(
            chart, position, np.where(np.isnan(velocity), course, velocity), beam
        )
        values = np.column_stack([*own_columns, offset.real, offset.imag, closing, chart_columns])
        return Series(vessel.astype(np.int32), time, values.astype(np.float32))
