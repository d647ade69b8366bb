"""Check detections against the simulator, whose rendering shares no geometry code with them."""

import numpy as np
import pytest

from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.mfgcn.simulator.raw_files.renderer import SCANNER_ELEVATION
from tidetune.maritime.mfgcn.simulator.raw_files.writer import MAP, write_raw_files
from tidetune.maritime.sensors.camera import Camera
from tidetune.maritime.sensors.lidar import LidarFilters, detect_ships
from tidetune.maritime.sensors.matching import UNMATCHED, AisCandidates, match_boxes, match_hulls
from tidetune.maritime.sensors.waterway.chart import Chart
from tidetune.maritime.sensors.waterway.site import read_site

AIS_DRIFT = 3.5


def simulate_ais(ships, rng):
    drift = rng.normal(0, AIS_DRIFT, (len(ships), 2)) @ [1, 1j]
    fields = ("position", "heading", "length", "beam")
    position, *rest = (np.array([getattr(ship, name) for ship in ships]) for name in fields)
    return AisCandidates(np.arange(len(ships)), position + drift, *rest)


def detect_in_scan(stage, chart, time, candidates, rng):
    points, level = stage.render_scan(time, rng), stage.get_water_level(time)
    horizontal = (points[:, 0] + 1j * points[:, 1]) * stage.view_direction
    hulls, _ = detect_ships(
        np.column_stack([horizontal.real, horizontal.imag, points[:, 2]]),
        points[:, 3],
        level - SCANNER_ELEVATION,
        LidarFilters(),
        lambda positions, heights: chart.is_open_water(positions + stage.mast, heights + level),
    )
    return match_hulls(hulls, stage.mast, candidates)


def compute_errors(directory, scene_count):
    """Return per-sensor errors as [ship in range, (position, length, height)]; inf for a miss."""
    stages, rng = write_raw_files(directory, scene_count, seed=1), np.random.default_rng(0)
    site = read_site(directory / "waterway.geojson", Diagnostics())
    chart = Chart(site, MAP, np.array([stages[0].get_ships(0)[0].position]), np.ones(1, complex))
    errors_by_sensor = {"lidar": [], "video": []}

    def record_error(sensor, ship, detected):
        residuals = detected and (
            detected.position - ship.position,
            detected.length - ship.length,
            detected.height - ship.height,
        )
        errors_by_sensor[sensor].append(np.abs(residuals) if detected else [np.inf] * 3)

    for stage, station in zip(stages, site.get_features("camera"), strict=True):
        for time in range(-150, 350, 25):
            ships = stage.get_ships(time)
            ranges, candidates = (
                [abs(ship.position - stage.mast) for ship in ships],
                simulate_ais(ships, rng),
            )
            if in_range := [index for index, distance in enumerate(ranges) if distance < 260]:
                detected = {
                    detection.ship_index: detection
                    for detection in detect_in_scan(stage, chart, time, candidates, rng)
                }
                assert UNMATCHED not in detected
                for index in in_range:
                    record_error("lidar", ships[index], detected.get(index))
            boxes = {
                index: stage.get_bounding_box(ship, time)
                for index, ship in enumerate(ships)
                if ranges[index] < 700
            }
            if boxes := {index: box for index, box in boxes.items() if box is not None}:
                noisy_boxes, camera = (
                    rng.normal(list(boxes.values()), 0.5),
                    Camera.from_feature(station, MAP),
                )
                for index, detected in zip(
                    boxes,
                    match_boxes(noisy_boxes, camera, stage.get_water_level(time), candidates),
                    strict=True,
                ):
                    if detected:
                        record_error(
                            "video",
                            ships[index],
                            detected if detected.ship_index == index else None,
                        )
    return {sensor: np.array(rows) for sensor, rows in errors_by_sensor.items()}


@pytest.mark.parametrize("scene_count", [4, pytest.param(24, marks=pytest.mark.slow)])
def test_detections_match_simulated_ground_truth(tmp_path, scene_count):
    errors_by_sensor = compute_errors(tmp_path / "raw", scene_count)
    for sensor, rows in errors_by_sensor.items():
        matched = rows[np.isfinite(rows[:, 0])]
        print(
            sensor,
            len(matched),
            "of",
            len(rows),
            np.nanpercentile(matched, [50, 90], axis=0).round(2),
        )
        assert len(matched) > max(20, 0.9 * len(rows))
    assert (np.nanmedian(errors_by_sensor["lidar"], axis=0) < [0.5, 2, 0.2]).all()
    position, _, height = np.median(errors_by_sensor["video"], axis=0)
    assert position < AIS_DRIFT and height < 1.5


def test_ship_without_ais_is_detected_as_unmatched(tmp_path):
    (_, stage), rng = write_raw_files(tmp_path / "raw", 2), np.random.default_rng(0)
    site = read_site(tmp_path / "raw" / "waterway.geojson", Diagnostics())
    time = (
        min(range(-150, 350), key=lambda t: abs(stage.get_ships(t)[0].position - stage.mast)) - 40
    )
    ship = stage.get_ships(time)[0]
    chart = Chart(site, MAP, np.array([ship.position]), np.ones(1, complex))
    distant_candidates = simulate_ais(stage.get_ships(time - 100)[:1], rng)
    detected = detect_in_scan(stage, chart, time, distant_candidates, rng)
    assert {detection.ship_index for detection in detected} == {UNMATCHED}
    assert min(abs(detection.position - ship.position) for detection in detected) < 5
