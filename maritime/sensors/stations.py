"""Process LiDAR and camera files into ship detections matched to AIS tracks."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
from pyproj import Transformer

from tidetune.core.errors import InputError
from tidetune.core.utils.progress import ProgressCallback
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.files import find_files
from tidetune.maritime.io.timestamps.file_names import parse_file_timestamps
from tidetune.maritime.io.timestamps.resolver import TimeOptions
from tidetune.maritime.sensors import boxes, point_clouds, video
from tidetune.maritime.sensors.camera import Camera, compute_pose
from tidetune.maritime.sensors.lidar import LidarFilters, detect_ships
from tidetune.maritime.sensors.matching import (
    UNMATCHED,
    AisCandidates,
    Detection,
    match_boxes,
    match_hulls,
    project_waterlines,
)
from tidetune.maritime.sensors.waterway.chart import Chart
from tidetune.maritime.sensors.waterway.projection import LocalProjection
from tidetune.maritime.sensors.waterway.site import Feature, Site

_MIN_DEFAULT_STALENESS, MAX_STALENESS = 0.1, 30.0
_CAMERA_RANGE = 2500.0
_MAX_HALF_LENGTH = 200.0
_MAX_SCANNER_RANGE = 2000.0
_MAX_LOCAL_COORDINATE = 10_000.0


@dataclass(frozen=True)
class SensorContext:
    """Waterway state that a sensor reader queries, and the callback that receives detections."""

    projection: LocalProjection
    chart: Chart | None
    get_level: Callable[[np.ndarray], np.ndarray]
    get_candidates: Callable[[complex, float, float], AisCandidates]
    """Returns the AIS candidates for (position, radius in meters, time)."""
    on_detections: Callable[[float, complex, AisCandidates, list[Detection]], None]
    diagnostics: Diagnostics

    def get_scene(
        self, label: str, position: complex, radius: float, time: float
    ) -> tuple[AisCandidates, float] | None:
        """Return the AIS candidates and water level, or None if either is unavailable."""
        candidates, level = (
            self.get_candidates(position, radius, time),
            float(self.get_level(np.array(time))),
        )
        if not len(candidates.vessel) or math.isnan(level):
            cause = "no water level" if len(candidates.vessel) else "no AIS ship in range"
            self.diagnostics.count_dropped(f"{label} with {cause}", 1)
            return None
        return candidates, level

    def report_detections(
        self,
        label: str,
        time: float,
        position: complex,
        candidates: AisCandidates,
        detections: list[Detection],
    ) -> None:
        self.diagnostics.count_dropped(
            f"{label} of no AIS ship",
            sum(detection.ship_index == UNMATCHED for detection in detections),
        )
        self.on_detections(time, position, candidates, detections)


class SensorReader(Protocol):
    sensor: str
    staleness: float

    def read_detections(self, context: SensorContext, on_progress: ProgressCallback) -> None: ...


def select_fresh_readings(
    times: np.ndarray, staleness: float, label: str, diagnostics: Diagnostics
) -> np.ndarray:
    """Return indices of each second's last fresh reading; graphs sample only integer seconds."""
    times = times.round(3)
    order = np.argsort(times, kind="stable")
    latest = order[np.diff(np.ceil(times[order]), append=np.inf) > 0]
    fresh = latest[(np.ceil(times[latest]) - times[latest]).round(3) <= staleness]
    diagnostics.count_dropped(
        f"{label} that are not the last of their second", len(times) - len(latest)
    )
    diagnostics.count_dropped(
        f"{label} over {staleness:g} s before a whole second", len(latest) - len(fresh)
    )
    return fresh


def _measure_period(times: np.ndarray) -> float:
    """Return the median gap between distinct `times`, or 0 if there is no gap."""
    gaps = np.diff(np.unique(times))
    return float(np.median(gaps)) if len(gaps) else 0.0


def _derive_staleness(periods: Iterable[float]) -> float:
    """Return the limit at which the slowest sensor's reading stays fresh until its next one."""
    return min(round(max([_MIN_DEFAULT_STALENESS, *periods]), 3), MAX_STALENESS)


def _group_by_station(
    kind: str, paths: Sequence[Path], suffixes: Collection[str], site: Site, options: TimeOptions
) -> list[tuple[Feature, list[Path], np.ndarray]]:
    """Return (station, files, file name timestamps) for each station that has files."""
    groups: defaultdict[int, list[Path]] = defaultdict(list)
    for path in paths:
        files = [path] if path.is_file() else find_files(path, suffixes)
        if not files:
            raise InputError(
                f"{path} contains no {kind} file ({', '.join(suffixes)}). Check the path."
            )
        for file in files:
            groups[id(site.find_station(kind, file))].append(file)
    stations = [station for station in site.get_features(kind) if id(station) in groups]
    return [
        (feature, groups[id(feature)], parse_file_timestamps(groups[id(feature)], options))
        for feature in stations
    ]


class LidarReader:
    sensor = "lidar"

    def __init__(
        self, paths: Sequence[Path], site: Site, options: TimeOptions, staleness: float | None
    ) -> None:
        self._stations = _group_by_station("lidar", paths, point_clouds.SUFFIXES, site, options)
        self.staleness = staleness or _derive_staleness(
            _measure_period(times) for _, _, times in self._stations
        )

    def read_detections(self, context: SensorContext, on_progress: ProgressCallback) -> None:
        scans = [
            (station, files[index], float(times[index].round(3)))
            for station, files, times in self._stations
            for index in select_fresh_readings(times, self.staleness, "scans", context.diagnostics)
        ]
        for completed, scan in enumerate(scans, 1):
            _process_scan(context, *scan)
            on_progress("Reading --lidar", completed, len(scans))


def _process_scan(context: SensorContext, station: Feature, file: Path, time: float) -> None:
    position, _, elevation = compute_pose(station, context.projection)
    filters = LidarFilters(
        max_range=min(
            station.get_positive("range", "meters", LidarFilters.max_range), _MAX_SCANNER_RANGE
        ),
        min_intensity=station.get_number(
            "intensity", "a fraction of peak intensity", LidarFilters.min_intensity
        ),
    )
    if not (
        scene := context.get_scene("scans", position, filters.max_range + _MAX_HALF_LENGTH, time)
    ):
        return
    (candidates, level), cloud, chart = scene, point_clouds.read_point_cloud(file), context.chart

    def is_open_water(points: np.ndarray, heights: np.ndarray) -> np.ndarray:
        return (
            chart.is_open_water(points + position, heights + level)
            if chart
            else np.ones(len(points), bool)
        )

    points = _to_scanner_frame(cloud, file, station, context.projection)
    hulls, _ = detect_ships(points, cloud.intensity, level - elevation, filters, is_open_water)
    context.diagnostics.count_dropped("scans with no hull in them", not hulls)
    context.report_detections(
        "hulls", time, position, candidates, match_hulls(hulls, position, candidates)
    )


def _to_scanner_frame(
    cloud: point_clouds.PointCloud, file: Path, station: Feature, projection: LocalProjection
) -> np.ndarray:
    """Return the points of `cloud` in meters east, north and up from the scanner."""
    position, heading, elevation = compute_pose(station, projection)
    x, y, z = cloud.to_meters().T
    if cloud.crs:
        degrees = Transformer.from_crs(cloud.crs, "EPSG:4326", always_xy=True).transform(
            *cloud.points.T[:2]
        )
        datum = station.get_number(
            "gauge_zero", f"the z in {file.name}, in meters, of the gauge datum"
        )
        horizontal, z = projection.project_points(*degrees) - position, z - datum - elevation
    elif len(x) and np.hypot(x, y).min() > _MAX_LOCAL_COORDINATE:
        raise InputError(
            f"{file} is georeferenced but declares no coordinate system. Export it in the "
            "scanner's own frame, or as LAS with its coordinate system."
        )
    else:
        horizontal = (x + 1j * y) * heading
    return np.column_stack([horizontal.real, horizontal.imag, z])


def _get_frame_rate(station: Feature, file: Path) -> float:
    return station.get_positive("fps", f"the frame rate of {file.name}")


class CameraReader:
    sensor = "video"

    def __init__(
        self,
        paths: Sequence[Path],
        site: Site,
        options: TimeOptions,
        staleness: float | None,
        detector: str,
        interval: int,
    ) -> None:
        self._detector_name, self._interval = detector, interval
        stations = _group_by_station(
            "camera", paths, video.SUFFIXES + boxes.SUFFIXES, site, options
        )
        self._recordings = [
            (station, file, float(start))
            for station, files, starts in stations
            for file, start in zip(files, starts, strict=True)
            # A MOT file with the same stem replaces its video.
            if file.suffix.lower() in boxes.SUFFIXES
            or not any(file.with_suffix(suffix) in files for suffix in boxes.SUFFIXES)
        ]
        self.staleness = staleness or _derive_staleness(
            self._measure_frame_period(station, file) for station, file, _ in self._recordings
        )

    def _measure_frame_period(self, station: Feature, file: Path) -> float:
        if file.suffix.lower() not in boxes.SUFFIXES:
            return self._interval
        # A MOT file omits frames without boxes, so only the smallest gap shows its frame stride.
        gaps = np.diff(sorted(boxes.read_boxes(file, Diagnostics())))
        return float(min(gaps, default=1) / _get_frame_rate(station, file))

    @cached_property
    def _detector(self) -> video.Detector:
        return video.Detector(self._detector_name)

    def read_detections(self, context: SensorContext, on_progress: ProgressCallback) -> None:
        for completed, (station, file, start) in enumerate(self._recordings):
            camera = Camera.from_feature(station, context.projection)
            read_frames = (
                self._read_annotated_frames
                if file.suffix.lower() in boxes.SUFFIXES
                else self._detect_in_frames
            )
            for time, (candidates, level), frame_boxes in read_frames(
                context, station, camera, file, start
            ):
                detections = match_boxes(frame_boxes, camera, level, candidates)
                context.diagnostics.count_dropped(
                    "boxes cut by the frame or too near the horizon", detections.count(None)
                )
                context.report_detections(
                    "boxes", time, camera.position, candidates, list(filter(None, detections))
                )
                on_progress("Reading --video", completed, len(self._recordings))

    def _read_annotated_frames(
        self, context: SensorContext, station: Feature, camera: Camera, file: Path, start: float
    ) -> _Frames:
        boxes_by_frame = boxes.read_boxes(file, context.diagnostics)
        first_frame = station.get_number(
            "first_frame", "the frame number at the file name's timestamp", 1
        )
        frame_numbers = list(boxes_by_frame)
        times = start + (np.array(frame_numbers) - first_frame) / _get_frame_rate(station, file)
        for index in select_fresh_readings(times, self.staleness, "frames", context.diagnostics):
            time = float(times[index].round(3))
            if scene := context.get_scene("frames", camera.position, _CAMERA_RANGE, time):
                yield time, scene, boxes_by_frame[frame_numbers[index]]

    def _detect_in_frames(
        self, context: SensorContext, station: Feature, camera: Camera, file: Path, start: float
    ) -> _Frames:
        for time, image in video.sample_frames(file, start, self._interval, self.staleness):
            if not np.isclose(image.width / image.height, np.divide(*camera.image_size), rtol=0.02):
                raise station.build_error(
                    f"has a different aspect ratio from {file}, which is "
                    f"{image.width} x {image.height}. Correct its size"
                )
            if not (scene := context.get_scene("frames", camera.position, _CAMERA_RANGE, time)):
                continue
            if np.isnan(project_waterlines(camera, scene[1], scene[0])).all():
                context.diagnostics.count_dropped("frames with no AIS ship in view", 1)
            else:
                yield time, scene, self._detector(image) * camera.image_size[0] / image.width


_Frames = Iterator[tuple[float, tuple[AisCandidates, float], np.ndarray]]
