"""Summarize one LiDAR scan without site metadata."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from tidetune.core.errors import InputError
from tidetune.maritime.io.timestamps.file_names import parse_file_timestamps
from tidetune.maritime.io.timestamps.resolver import TimeOptions
from tidetune.maritime.sensors.lidar import LidarFilters, detect_ships
from tidetune.maritime.sensors.point_clouds import read_point_cloud

_MAX_LOCAL_COORDINATE = 10_000


def summarize_scan(path: Path, height: float | None, timezone: str | None) -> dict[str, Any]:
    """Summarize the scan at `path`. `height` is the scanner's height above the water."""
    cloud, options = read_point_cloud(path), TimeOptions.from_strings(timezone, None)
    points, notes = cloud.to_meters(), []
    if not len(points):
        raise InputError(f"{path} contains no points. Give a non-empty scan.")
    origin = np.median(points, axis=0)
    if cloud.crs or np.abs(origin[:2]).max() > _MAX_LOCAL_COORDINATE:
        notes.append("The scan is georeferenced, so ranges are from the median point.")
    else:
        origin = np.zeros(3)
    if height is None:
        height = float(origin[2] - np.percentile(points[:, 2], 1))
        notes.append(
            f"The water level is estimated at z = {origin[2] - height:.2f} m, the lowest points."
        )
    if cloud.intensity is None:
        notes.append("The scan has no intensities, so weak echoes cannot be filtered.")
    ships, dropped = detect_ships(points - origin, cloud.intensity, -height, LidarFilters())
    dropped["beams with no return"] = cloud.invalid_count
    try:
        time = datetime.fromtimestamp(parse_file_timestamps([path], options)[0], UTC).isoformat()
        notes.append(f"The timestamp in the file name is {time}.")
    except InputError as error:
        time = None
        notes.append(f"Before an import: {error}")
    return {
        "points": len(points),
        "time": time,
        "crs": cloud.crs.name if cloud.crs else None,
        "min_m": points.min(axis=0).tolist(),
        "max_m": points.max(axis=0).tolist(),
        "ships": [
            {
                "x_m": round(ship.center.real + origin[0], 2),
                "y_m": round(ship.center.imag + origin[1], 2),
                **{
                    f"{size}_m": round(getattr(ship, size), 2)
                    for size in ("length", "beam", "height")
                },
                "points": ship.point_count,
            }
            for ship in ships
        ],
        "dropped": dict((+dropped).most_common()),
        "notes": notes,
    }
