import struct
import sys

import laspy
import numpy as np
import pypcd4
import pytest

from tests.maritime.commands import run_data_command
from tidetune.core.errors import InputError
from tidetune.maritime.mfgcn.simulator.raw_files.writer import build_scenes
from tidetune.maritime.sensors.point_clouds import read_point_cloud


@pytest.fixture(scope="module")
def scene():
    """A scan of a ship approaching the scanner, the ground-truth ship and the water level."""
    rng = np.random.default_rng(0)
    stage = build_scenes(4, rng)[-1]
    time = min(range(-150, 350), key=lambda t: abs(stage.get_ships(t)[0].position - stage.mast))
    return (
        stage.render_scan(time - 15, rng),
        stage.get_ships(time - 15)[0],
        stage.get_water_level(time),
    )


def save_points(points, path):
    if path.suffix == ".pcd":
        cloud = pypcd4.PointCloud.from_xyzi_points(points.astype(np.float32))
        cloud.save(path, pypcd4.Encoding(path.stem))
    else:
        las = laspy.create(point_format=0)
        las.x, las.y, las.z = points[:, :3].T
        las.intensity = points[:, 3].astype(int)
        las.write(path)
    return path


FORMATS = ["scan.las", "scan.laz", "ascii.pcd", "binary.pcd", "binary_compressed.pcd"]


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_detects_ship_and_rejects_truncation(tmp_path, scene, name):
    points, ship, level = scene
    path = save_points(points[::3], tmp_path / name)
    summary = run_data_command("inspect", "lidar", path, "--height", 8 - level, "--json")
    closest = min(summary["ships"], key=lambda hull: abs(hull["length_m"] - ship.length))
    assert len(summary["ships"]) == 2  # the bridge is not detected as a ship
    assert closest["length_m"] == pytest.approx(ship.length, abs=2)
    assert closest["height_m"] == pytest.approx(ship.height, abs=0.3)
    total_count = sum(summary["dropped"].values()) + sum(
        hull["points"] for hull in summary["ships"]
    )
    assert summary["points"] == total_count == len(points[::3])
    assert summary["dropped"]["weak echoes"] > 0

    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match="corrupt or truncated"):
        read_point_cloud(path)


def test_real_scans_match_headers_and_each_other(shared_data):
    directory = shared_data / "lidar"
    for name in ("autzen_trim.laz", "autzen-utm.las"):
        (count,) = struct.unpack_from("<I", (directory / name).read_bytes(), 107)
        summary = run_data_command("inspect", "lidar", directory / name, "--json")
        assert (summary["points"], summary["ships"]) == (count, [])
    las, pcd = (read_point_cloud(directory / f"autzen-utm.{suffix}") for suffix in ("las", "pcd"))
    np.testing.assert_allclose(las.points, pcd.points, atol=1e-6, rtol=0)
    np.testing.assert_array_equal(las.intensity, pcd.intensity)
    ascii_points = read_point_cloud(directory / "utm17_space.pcd").points
    assert (len(ascii_points), ascii_points[0].tolist()) == (10, [289814.15, 4320978.61, 170.76])
    feet_cloud = read_point_cloud(directory / "autzen_trim.laz")
    np.testing.assert_allclose(feet_cloud.to_meters(), feet_cloud.points * 0.3048)


def test_rejects_declared_point_count_over_limit(write):
    header = ["FIELDS x y z", "SIZE 4 4 4", "TYPE F F F", "COUNT 1 1 1", "WIDTH 900000000"]
    with pytest.raises(InputError, match="limit of 20,000,000 points"):
        read_point_cloud(write([*header, "HEIGHT 1", "POINTS 900000000", "DATA binary"], "big.pcd"))


def test_missing_dependency_error_has_install_command(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "laspy", None)
    with pytest.raises(InputError, match=r'pip install "\.\[lidar\]"'):
        read_point_cloud(write(b"LASF", "scan.las"))
