"""Fairway and bridge geometry in map coordinates, and vessel clearance queries."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from tidetune.core.utils.optional_imports import import_optional
from tidetune.maritime.sensors.waterway.projection import LocalProjection
from tidetune.maritime.sensors.waterway.site import Feature, Site

MAX_BRIDGE_DISTANCE = 600.0
_MAX_DISTANCE_BEHIND, _MAX_LATERAL_OFFSET = 100.0, 100.0
"""Meters past a bridge, and lateral to a span, beyond which the span is ignored."""
_OFF_CHART_DISTANCE = 200.0
_MAX_CLEARANCE = 1000.0
_SEGMENT_LENGTH = 10.0
_MAX_SEGMENTS = 200_000
_PIER_WIDTH = 10.0
_DECK_MARGIN = 0.3
_NEIGHBOR_COUNT, _MAX_TRAFFIC_SAMPLES = 64, 100_000


def _import_shapely() -> Any:
    return import_optional("shapely", "waterway", "Reading a fairway")


def _to_xy(points: np.ndarray) -> np.ndarray:
    return np.column_stack([points.real, points.imag])


class Area:
    """Union of polygon features and of line features buffered to their `width`."""

    def __init__(self, features: list[Feature], projection: LocalProjection) -> None:
        shapely, polygons = _import_shapely(), []
        for feature in features:
            outline, *holes = (_to_xy(projection.project_points(*part.T)) for part in feature.parts)
            if feature.geometry_type == "LineString":
                half_width = feature.get_positive("width", "meters between its buoys") / 2
                polygons.append(shapely.LineString(outline).buffer(half_width, cap_style="flat"))
            elif (polygon := shapely.Polygon(outline, holes)).is_valid:
                polygons.append(polygon)
            else:
                raise feature.build_error("self-intersects. List its vertices in boundary order")
        self.shape = shapely.union_all(polygons)
        if self.shape.is_empty:
            raise features[0].build_error("has no area. Draw it again")
        shapely.prepare(self.shape)

    def contains_points(self, points: np.ndarray) -> np.ndarray:
        return _import_shapely().contains_xy(self.shape, points.real, points.imag)

    def segment_boundary(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the boundary as short segments: start points and start-to-end vectors."""
        shapely = _import_shapely()
        outline = self.shape.boundary.segmentize(
            max(_SEGMENT_LENGTH, self.shape.length / _MAX_SEGMENTS)
        )
        rings = [shapely.get_coordinates(ring) @ [1, 1j] for ring in shapely.get_parts(outline)]
        starts = np.concatenate([ring[:-1] for ring in rings])
        vectors = np.concatenate([np.diff(ring) for ring in rings])
        return starts[vectors != 0], vectors[vectors != 0]


class Fairway:
    """Boundary segments are sides or ends. Crossing an end leaves the chart and is no violation.

    GeoJSON does not distinguish them, so a segment is an end if nearby traffic mostly crosses it.
    """

    def __init__(self, area: Area, position: np.ndarray, velocity: np.ndarray) -> None:
        self.contains_points = area.contains_points
        self._starts, self._vectors = area.segment_boundary()
        inside = np.flatnonzero(area.contains_points(position))
        self.has_traffic = len(inside) > 0
        inside = inside[:: 1 + len(inside) // _MAX_TRAFFIC_SAMPLES]
        midpoints = _to_xy(self._starts + self._vectors / 2)
        _, neighbors = KDTree(_to_xy(position[inside])).query(midpoints, _NEIGHBOR_COUNT)
        courses = np.append(np.exp(2j * np.angle(velocity[inside])), 0)[neighbors].sum(axis=1)
        self._is_side = (courses * np.exp(-2j * np.angle(self._vectors))).real >= 0
        self._boundary_tree, self._side_tree = KDTree(midpoints), KDTree(midpoints[self._is_side])

    def compute_clearance(self, position: np.ndarray) -> np.ndarray:
        """Return meters to the nearest side: negative outside the fairway, NaN off the chart."""
        inside, clearance = self.contains_points(position), np.full(len(position), np.nan)
        outside = np.flatnonzero(~inside)
        _, segment = self._boundary_tree.query(
            _to_xy(position[outside]), distance_upper_bound=_OFF_CHART_DISTANCE
        )
        beside = outside[np.append(self._is_side, False)[segment]]
        clearance[beside] = -self._compute_side_distance(position[beside])
        clearance[inside] = self._compute_side_distance(position[inside])
        return clearance

    def _compute_side_distance(self, position: np.ndarray) -> np.ndarray:
        nearest_distance, segment = self._side_tree.query(
            _to_xy(position), distance_upper_bound=_MAX_CLEARANCE
        )
        in_range = np.isfinite(nearest_distance)
        start, vector = (
            part[self._is_side][segment[in_range]] for part in (self._starts, self._vectors)
        )
        local = (position[in_range] - start) / vector
        distance = np.full(len(position), _MAX_CLEARANCE)
        distance[in_range] = np.abs((local - local.real.clip(0, 1)) * vector)
        return distance


@dataclass(frozen=True)
class Span:
    """The opening between two piers."""

    center: complex
    half_vector: complex
    """Vector from `center` to one pier."""
    deck_elevation: float
    """Elevation of the deck's underside above the gauge datum, or NaN."""
    width: float

    @classmethod
    def from_feature(cls, feature: Feature, projection: LocalProjection) -> Span:
        first, *_, last = projection.project_points(*feature.parts[0].T)
        if abs(last - first) < 1:
            raise feature.build_error(
                "has no length. Draw it across the opening, from pier to pier"
            )
        deck = feature.get_number("deck", "meters from the gauge datum to its underside", np.nan)
        width = feature.get_positive(
            "width", "meters from one face of the bridge to the other", 12.0
        )
        return cls((first + last) / 2, (last - first) / 2, deck, width)

    def to_local_frame(self, vectors: np.ndarray) -> np.ndarray:
        """Rotate `vectors` to the span frame: real along the bridge, imaginary through it."""
        return vectors * abs(self.half_vector) / self.half_vector


class BridgeApproach(NamedTuple):
    """Per-vessel values, NaN if no bridge is in range."""

    distance: np.ndarray
    pier_clearance: np.ndarray
    deck_elevation: np.ndarray


class Chart:
    def __init__(
        self, site: Site, projection: LocalProjection, position: np.ndarray, velocity: np.ndarray
    ) -> None:
        """`position` and `velocity` are samples of moving vessels."""
        self._site, self._projection = site, projection
        self.spans = [
            Span.from_feature(feature, projection) for feature in site.get_features("bridge")
        ]
        fairways = site.get_features("fairway")
        self.fairway = Fairway(Area(fairways, projection), position, velocity) if fairways else None
        if self.fairway and not self.fairway.has_traffic:
            raise fairways[0].build_error(
                "contains no moving ship from the AIS logs. Check that the waterway matches, and "
                "that its coordinates are longitude, then latitude"
            )

    def compute_bridge_approach(
        self, position: np.ndarray, direction: np.ndarray
    ) -> BridgeApproach:
        """Return the approach to the best-aligned span for each `position` and `direction`."""
        result, best_cost = np.full((3, len(position)), np.nan), np.full(len(position), np.inf)
        for span in self.spans:
            local = span.to_local_frame(position - span.center)
            distance = np.where(span.to_local_frame(direction).imag < 0, local.imag, -local.imag)
            pier_clearance = abs(span.half_vector) - np.abs(local.real)
            in_range = (
                (distance > -_MAX_DISTANCE_BEHIND)
                & (distance < MAX_BRIDGE_DISTANCE)
                & (pier_clearance > -_MAX_LATERAL_OFFSET)
            )
            cost = np.abs(distance) - pier_clearance.clip(max=0)
            rows = in_range & (cost < best_cost)
            best_cost[rows] = cost[rows]
            result[:2, rows], result[2, rows] = (
                (distance[rows], pier_clearance[rows]),
                span.deck_elevation,
            )
        return BridgeApproach(*result)

    def is_open_water(self, position: np.ndarray, elevation: np.ndarray) -> np.ndarray:
        """Return a mask of returns that may be ships; `elevation` is above the gauge datum."""
        is_open_water = (
            self._water.contains_points(position) if self._water else np.ones(len(position), bool)
        )
        for span in self.spans:
            if not len(position) or abs(position[0] - span.center) > 3 * MAX_BRIDGE_DISTANCE:
                continue
            local = span.to_local_frame(position - span.center)
            overhang = np.abs(local.real) - abs(span.half_vector)
            is_pier = (overhang > -1) & (overhang < _PIER_WIDTH)
            is_deck = ~(elevation < span.deck_elevation - _DECK_MARGIN)
            is_open_water &= ~((np.abs(local.imag) < span.width / 2 + 1) & (is_pier | is_deck))
        return is_open_water

    @cached_property
    def _water(self) -> Area | None:
        return (
            Area(self._site.get_features("water"), self._projection)
            if self._site.get_features("water")
            else None
        )
