"""Fixed camera model: projection between map coordinates and pixels."""

from dataclasses import dataclass

import numpy as np

from tidetune.maritime.sensors.waterway.projection import LocalProjection
from tidetune.maritime.sensors.waterway.site import Feature


def compute_pose(station: Feature, projection: LocalProjection) -> tuple[complex, complex, float]:
    """Return the position, unit heading and elevation above the gauge datum of `station`."""
    lon, lat = station.parts[0][0]
    bearing = station.get_number("bearing", "heading in degrees clockwise from north")
    height = station.get_number("height", "meters above the gauge datum, or the water if no gauge")
    position = complex(projection.project_points(lon, lat))
    return (
        position,
        complex(np.exp(1j * projection.project_bearings(lon, lat, bearing, position))),
        height,
    )


@dataclass(frozen=True)
class Camera:
    """Pinhole camera with zero roll. Elevations are relative to the gauge datum."""

    position: complex
    heading: complex
    elevation: float
    tilt: float
    """Radians above the horizontal."""
    image_size: tuple[float, float]
    focal_length: tuple[float, float]
    principal_point: tuple[float, float]

    @classmethod
    def from_feature(cls, station: Feature, projection: LocalProjection) -> Camera:
        width, height = (
            station.get_positive(f"image_{side}", "pixels") for side in ("width", "height")
        )
        if "fx" in station.properties:
            focal = station.get_positive("fx", "the focal length in pixels")
        elif (fov := station.get_positive("fov", "horizontal field of view in degrees")) < 180:
            focal = width / 2 / np.tan(np.radians(fov) / 2)
        else:
            raise station.build_error('has a "fov" of 180 degrees or more. Give a value below 180')
        return cls(
            *compute_pose(station, projection),
            tilt=np.radians(
                station.get_number("tilt", "degrees above the horizontal; down is < 0")
            ),
            image_size=(width, height),
            focal_length=(focal, station.get_positive("fy", "pixels", focal)),
            principal_point=(
                station.get_number("cx", "pixels", width / 2),
                station.get_number("cy", "pixels", height / 2),
            ),
        )

    def project_points(
        self, points: np.ndarray, elevation: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixel columns and rows of `points`, NaN for points behind the camera."""
        local = (points - self.position) / self.heading
        tilted = (local.real + 1j * (elevation - self.elevation)) * np.exp(-1j * self.tilt)
        depth = np.where(tilted.real > 1, tilted.real, np.nan)
        return (
            self.principal_point[0] - self.focal_length[0] * local.imag / depth,
            self.principal_point[1] - self.focal_length[1] * tilted.imag / depth,
        )

    def cast_ray(self, column: float, row: float) -> tuple[complex, float]:
        """Return the unit map direction of a pixel's ray, and its slope (rise over run)."""
        tilted = complex(1, (self.principal_point[1] - row) / self.focal_length[1]) * np.exp(
            1j * self.tilt
        )
        horizontal = complex(tilted.real, (self.principal_point[0] - column) / self.focal_length[0])
        return horizontal / abs(horizontal) * self.heading, tilted.imag / abs(horizontal)
