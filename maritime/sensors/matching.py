"""Associate LiDAR hulls and camera bounding boxes with AIS tracks."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from tidetune.maritime.sensors.camera import Camera
from tidetune.maritime.sensors.lidar import Hull

UNMATCHED = -1
DEFAULT_LENGTH, DEFAULT_BEAM = 50.0, 9.0
_AIS_ERROR = 25.0
"""Meters. The antenna may also be anywhere along the ship."""
_BEARING_ERROR = np.radians(2.0)
_SIZE_ERROR = np.log(3.0)
_MIN_DEPRESSION_SLOPE = np.tan(np.radians(1.0))
"""Below this depression angle one pixel spans many meters, so the AIS range is more accurate."""
_MIN_VISIBLE_FRACTION = 0.8
_EDGE_MARGIN = 2
_CORNERS = np.array([1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j]) / 2


@dataclass(frozen=True)
class AisCandidates:
    """AIS vessels near a sensor at one time. `length` and `beam` are NaN if unknown."""

    vessel: np.ndarray
    position: np.ndarray
    direction: np.ndarray
    length: np.ndarray
    beam: np.ndarray

    def get_sizes(self) -> tuple[np.ndarray, np.ndarray]:
        return np.nan_to_num(self.length, nan=DEFAULT_LENGTH), np.nan_to_num(
            self.beam, nan=DEFAULT_BEAM
        )


@dataclass(frozen=True)
class Detection:
    ship_index: int
    """Index into `AisCandidates`, or `UNMATCHED` for a ship without AIS."""
    position: complex
    length: float
    height: float


def match_hulls(hulls: list[Hull], scanner: complex, candidates: AisCandidates) -> list[Detection]:
    """Match `hulls`, given in map axes relative to the position `scanner`, to `candidates`."""
    sizes = list(
        zip(candidates.length, candidates.beam, candidates.position - scanner, strict=True)
    )
    centers = np.array([[hull.extend_to_size(*size).center for size in sizes] for hull in hulls])
    local = (
        centers.reshape(len(hulls), len(sizes)) + scanner - candidates.position
    ) / candidates.direction
    length, beam = candidates.get_sizes()
    ships = _solve_assignment(
        local.real / (_AIS_ERROR + length / 2), local.imag / (_AIS_ERROR + beam / 2)
    )
    full_hulls = [
        h if s == UNMATCHED else h.extend_to_size(*sizes[s])
        for h, s in zip(hulls, ships, strict=True)
    ]
    matched = [hull for hull, ship in zip(full_hulls, ships, strict=True) if ship != UNMATCHED]
    return [
        Detection(
            int(ship),
            full_hull.center + scanner,
            hull.length,
            _get_reliable_height(hull, full_hull),
        )
        for hull, full_hull, ship in zip(hulls, full_hulls, ships, strict=True)
        # A pier's occlusion can split a hull, so discard unmatched fragments of a matched one.
        if ship != UNMATCHED or not any(_is_fragment(hull, other) for other in matched)
    ]


def _get_reliable_height(observed: Hull, full_hull: Hull) -> float:
    """Return NaN for a mostly occluded hull: a hidden wheelhouse would overstate clearance."""
    return (
        observed.height if observed.length >= _MIN_VISIBLE_FRACTION * full_hull.length else np.nan
    )


def _is_fragment(fragment: Hull, full_hull: Hull) -> bool:
    local = (fragment.center - full_hull.center) / full_hull.keel
    return abs(local.real) < full_hull.length and abs(local.imag) < full_hull.beam


def project_waterlines(camera: Camera, level: float, candidates: AisCandidates) -> np.ndarray:
    """Return waterline extents as [ship, (left, right, bottom)], NaN for a ship out of view."""
    length, beam = (size[:, None] for size in candidates.get_sizes())
    outline = length * _CORNERS.real + 1j * beam * _CORNERS.imag
    columns, rows = camera.project_points(
        candidates.position[:, None] + candidates.direction[:, None] * outline, level
    )
    boxes = np.column_stack([columns.min(axis=1), columns.max(axis=1), rows.max(axis=1)])
    boxes[:, :2] = boxes[:, :2].clip(0, camera.image_size[0])
    return np.where((boxes[:, 1] > boxes[:, 0])[:, None], boxes, np.nan)


def match_boxes(
    boxes: np.ndarray, camera: Camera, level: float, candidates: AisCandidates
) -> list[Detection | None]:
    """Match `boxes` [box, (left, top, right, bottom)]; None if a box cannot be localized."""
    projected = project_waterlines(camera, level, candidates)
    ships = _solve_assignment(*_compute_box_errors(boxes, projected, camera, level, candidates))
    detections: list[Detection | None] = []
    for box, ship in zip(boxes, ships, strict=True):
        # The center of a box truncated by the frame is not the center of its ship.
        if box[0] < _EDGE_MARGIN or (box[2:] > np.subtract(camera.image_size, _EDGE_MARGIN)).any():
            detections.append(None)
        elif ship == UNMATCHED:
            location = _intersect_water(camera, level, box[[0, 2, 3]])
            detections.append(
                None if location is None else _measure_box(camera, level, box, location)
            )
        else:
            location = _correct_position(
                camera, level, box[[0, 2, 3]], projected[ship], candidates.position[ship]
            )
            detections.append(
                replace(_measure_box(camera, level, box, location), ship_index=int(ship))
            )
    return detections


def _compute_box_errors(
    boxes: np.ndarray,
    projected: np.ndarray,
    camera: Camera,
    level: float,
    candidates: AisCandidates,
) -> list[np.ndarray]:
    """Return normalized bearing, range and size errors. Tolerances grow as range decreases."""
    left, right, bottom = projected.T
    widths = boxes[:, [2]] - boxes[:, [0]]
    distance = np.abs(candidates.position - camera.position).clip(1)
    bearing_tolerance, angular_error = (
        _BEARING_ERROR * camera.focal_length[0],
        _AIS_ERROR / distance,
    )
    lateral_tolerance = (
        bearing_tolerance
        + angular_error * camera.focal_length[0]
        + np.maximum(widths, right - left) / 2
    )
    below_horizon = (camera.elevation - level) / distance * camera.focal_length[1]
    return [
        (boxes[:, [0]] + boxes[:, [2]] - left - right) / 2 / lateral_tolerance,
        (boxes[:, [3]] - bottom)
        / (bearing_tolerance / 2 + below_horizon * (0.2 + 2 * angular_error)),
        np.log(widths / (right - left)) / _SIZE_ERROR / np.where(np.isnan(candidates.length), 2, 1),
    ]


def _intersect_water(camera: Camera, level: float, waterline: np.ndarray) -> complex | None:
    direction, slope = camera.cast_ray(waterline[:2].mean(), waterline[2])
    if slope > -_MIN_DEPRESSION_SLOPE:
        return None
    return camera.position + direction * (level - camera.elevation) / slope


def _correct_position(
    camera: Camera, level: float, observed: np.ndarray, projected: np.ndarray, position: complex
) -> complex:
    """Shift `position` by observed minus projected waterline, as each marks the nearest corner."""
    actual, predicted = (
        _intersect_water(camera, level, observed),
        _intersect_water(camera, level, projected),
    )
    if actual is not None and predicted is not None:
        return position + actual - predicted
    (observed_ray, _), (projected_ray, _) = (
        camera.cast_ray(line[:2].mean(), line[2]) for line in (observed, projected)
    )
    return camera.position + (position - camera.position) * observed_ray / projected_ray


def _measure_box(camera: Camera, level: float, box: np.ndarray, location: complex) -> Detection:
    distance = abs(location - camera.position)
    _, slope = camera.cast_ray((box[0] + box[2]) / 2, box[1])
    (left_ray, _), (right_ray, _) = (camera.cast_ray(column, box[3]) for column in box[[0, 2]])
    return Detection(
        UNMATCHED,
        location,
        distance * abs(right_ray - left_ray),
        camera.elevation + slope * distance - level,
    )


def _solve_assignment(*errors: np.ndarray) -> np.ndarray:
    """Return each detection's ship index. `errors` are [detection, ship], with tolerance 1."""
    is_feasible = np.all([np.abs(error) <= 1 for error in errors], axis=0)
    cost = np.where(is_feasible, sum(error**2 for error in errors), len(errors) + 1)
    detections, ships = linear_sum_assignment(cost)
    assignment = np.full(len(cost), UNMATCHED)
    assignment[detections] = np.where(is_feasible[detections, ships], ships, UNMATCHED)
    return assignment
