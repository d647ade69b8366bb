"""Write scenes as an AIS log, gauge readings, LiDAR scans, MOT boxes, labels and a chart."""

import json
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from pyproj import Geod

from tidetune.core.errors import InputError
from tidetune.core.utils.progress import ProgressCallback, ignore_progress
from tidetune.maritime.mfgcn.simulator.hazards import TASKS, compute_clearance
from tidetune.maritime.mfgcn.simulator.raw_files import renderer as rendering
from tidetune.maritime.mfgcn.simulator.raw_files.renderer import SceneRenderer
from tidetune.maritime.mfgcn.simulator.scenarios import sample_scenes
from tidetune.maritime.mfgcn.simulator.traffic import OWN, TIMES, simulate_motion
from tidetune.maritime.sensors.waterway.projection import LocalProjection

MAP = LocalProjection(lat=52.0, lon=5.0)
FRAME_RATE = 2
SENSOR_LEAD_SECONDS = 0.04
"""Shore sensors sample this many seconds before the UTC second."""
_FIRST_START = 1_709_539_200
_SCENES_PER_ROW, _SCENE_SPACING = 8, 9000.0
_CHART_GRID = np.arange(-800.0, 2100.0, 20.0)
_AIS_PERIOD, _SCAN_PERIOD = 5, 10
_FOOT, _KNOT = 0.3048, 1852 / 3600


def build_scenes(scene_count: int, rng: np.random.Generator) -> list[SceneRenderer]:
    """Build scenes with separate fairways and start hours, cycling through the target classes."""
    targets = [*TASKS, "normal"]
    waterway, fleet = sample_scenes(
        rng, [targets[index % len(targets)] for index in range(scene_count)]
    )
    motion = simulate_motion(rng, waterway, fleet)
    clearance = compute_clearance(waterway, fleet, motion)
    return [
        SceneRenderer(
            f"reach{index:03d}",
            _FIRST_START + 3600 * index,
            _SCENE_SPACING * complex(*divmod(index, _SCENES_PER_ROW)),
            (waterway.get_scene(index), fleet.get_scene(index), motion.get_scene(index)),
            clearance[index],
        )
        for index in range(scene_count)
    ]


def write_raw_files(
    output_directory: str | Path,
    scene_count: int = 24,
    seed: int = 0,
    on_progress: ProgressCallback = ignore_progress,
) -> list[SceneRenderer]:
    """Write the raw files into the new `output_directory`, and return the ground-truth scenes."""
    output_directory, rng = Path(output_directory), np.random.default_rng(seed)
    try:
        output_directory.mkdir(parents=True)
    except OSError as error:
        raise InputError(
            f"Cannot create the directory {output_directory}: {error.strerror}. Name a new one."
        ) from error
    renderers = build_scenes(scene_count, rng)
    tables = {
        "ais.csv": ("MMSI,BaseDateTime,LAT,LON,SOG,COG,Length,Width", _generate_ais_lines),
        "gauge.csv": ("Date Time (GMT),Water Level (ft)", _generate_gauge_lines),
        "labels.csv": ("mmsi,start,end,label", _generate_event_lines),
    }
    for name, (header, lines) in tables.items():
        _write_lines(
            output_directory / name,
            [header, *(line for scene in renderers for line in lines(scene, rng))],
        )
    features = [feature for scene in renderers for feature in _build_features(scene)]
    _write_lines(
        output_directory / "waterway.geojson",
        [json.dumps({"type": "FeatureCollection", "features": features})],
    )
    for written_count, scene in enumerate(renderers, 1):
        _write_scans(output_directory / "lidar" / scene.name, scene, rng)
        name = f"{scene.name}_{_format_file_time(scene.start + TIMES[0] - SENSOR_LEAD_SECONDS)}.txt"
        _write_lines(output_directory / "video" / name, _generate_box_lines(scene, rng))
        on_progress("Recording", written_count, scene_count)
    return renderers


def get_mmsi(scene: SceneRenderer, ship: int) -> str:
    return f"244{scene.name[-3:]}{ship:03d}"


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def _format_time(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%dT%H:%M:%S}"


def _format_file_time(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y%m%dT%H%M%S.%f}"[:-3] + "Z"


def _compute_bearing(origin: complex, direction: complex) -> float:
    return (
        Geod(ellps="WGS84").inv(
            *MAP.unproject_points(origin), *MAP.unproject_points(origin + direction)
        )[0]
        % 360
    )


def _generate_ais_lines(scene: SceneRenderer, rng: np.random.Generator) -> Iterator[str]:
    drift = rng.normal(0, 1.5, (len(scene.fleet.present), 2)) @ [1, 1j]
    for time in range(TIMES[0] + 1, TIMES[-1], _AIS_PERIOD):
        for ship in scene.get_ships(time):
            lon, lat = MAP.unproject_points(
                ship.position + drift[ship.number] + rng.normal(0, 0.5, 2) @ [1, 1j]
            )
            course = (
                round(_compute_bearing(ship.position, ship.heading) + rng.normal(0, 0.5), 1) % 360
            )
            yield (
                f"{get_mmsi(scene, ship.number)},{_format_time(scene.start + time)},"
                f"{lat:.6f},{lon:.6f},"
                f"{ship.speed / _KNOT:.1f},{course:.1f},{ship.length:.0f},{ship.beam:.0f}"
            )


def _generate_gauge_lines(scene: SceneRenderer, rng: np.random.Generator) -> Iterator[str]:
    for time in range(-2520, 720, 360):
        level = rng.normal(scene.get_water_level(time), 0.01)
        yield f"{_format_time(scene.start + time)},{level / _FOOT:.3f}"


def _generate_event_lines(scene: SceneRenderer, rng: np.random.Generator) -> Iterator[str]:
    for task, is_hazard in zip(TASKS, scene.clearance.T < 0, strict=True):
        edges = (
            np.flatnonzero(np.diff(is_hazard, prepend=False, append=False)) + scene.start + TIMES[0]
        )
        for start, stop in edges.reshape(-1, 2).tolist():
            yield f"{get_mmsi(scene, OWN)},{_format_time(start)}Z,{_format_time(stop - 1)}Z,{task}"


def _build_features(scene: SceneRenderer) -> list[dict[str, Any]]:
    def build_feature(
        kind: str, shape: str, points: np.ndarray, **properties: float
    ) -> dict[str, Any]:
        line = np.column_stack(MAP.unproject_points(points)).round(7).tolist()
        coordinates = {"Point": line[0], "LineString": line, "Polygon": [line + line[:1]]}[shape]
        return {
            "type": "Feature",
            "properties": {"kind": kind, "name": scene.name, **properties},
            "geometry": {"type": shape, "coordinates": coordinates},
        }

    buoys = [
        scene.to_map(_CHART_GRID, side * scene.waterway.get_half_width(_CHART_GRID))
        for side in (1, -1)
    ]
    mast, bearing = np.array([scene.mast]), _compute_bearing(scene.mast, scene.view_direction)
    width, height = rendering.IMAGE_SIZE
    optics = {"tilt": rendering.TILT, "fov": rendering.FIELD_OF_VIEW, "fps": FRAME_RATE}
    optics |= {"image_width": width, "image_height": height}
    deck = {"deck": scene.waterway.deck.item(), "width": rendering.BRIDGE_WIDTH}
    return [
        build_feature("fairway", "Polygon", np.concatenate([buoys[0], buoys[1][::-1]])),
        build_feature("bridge", "LineString", scene.piers, **deck),
        build_feature("lidar", "Point", mast, bearing=bearing, height=rendering.SCANNER_ELEVATION),
        build_feature(
            "camera", "Point", mast, bearing=bearing, height=rendering.CAMERA_ELEVATION, **optics
        ),
    ]


def _write_scans(directory: Path, scene: SceneRenderer, rng: np.random.Generator) -> None:
    directory.mkdir(parents=True)
    for time in np.arange(TIMES[0], TIMES[-1], _SCAN_PERIOD) - SENSOR_LEAD_SECONDS:
        if abs(scene.get_ships(time)[OWN].position - scene.mast) < 300:
            points = scene.render_scan(time, rng).astype("<f4")
            header = (
                "VERSION 0.7\nFIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\n"
                f"WIDTH {len(points)}\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS {len(points)}\n"
                "DATA binary\n"
            )
            name = f"{_format_file_time(scene.start + time)}.pcd"
            (directory / name).write_bytes(header.encode() + points.tobytes())


def _generate_box_lines(scene: SceneRenderer, rng: np.random.Generator) -> Iterator[str]:
    """Yield MOT lines for one frame every five seconds."""
    for frame in range(0, FRAME_RATE * (len(TIMES) - 1), 5 * FRAME_RATE):
        time = TIMES[0] - SENSOR_LEAD_SECONDS + frame / FRAME_RATE
        for ship in scene.get_ships(time):
            if (box := scene.get_bounding_box(ship, time)) is not None:
                left, top, right, bottom = rng.normal(box, 0.5)
                box_text = f"{left:.1f},{top:.1f},{right - left:.1f},{bottom - top:.1f}"
                yield f"{frame + 1},{ship.number},{box_text},1,-1,-1,-1"
