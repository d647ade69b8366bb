"""Read point clouds from LAS, LAZ and PCD files."""

import io
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pyproj import CRS

from tidetune.core.errors import InputError
from tidetune.core.utils.optional_imports import import_optional
from tidetune.maritime.io.files import wrap_read_errors

SUFFIXES = (".las", ".laz", ".pcd")
MAX_POINTS = 20_000_000
MAX_BYTES = 2 * 2**30
_HEADER_BYTES = 4096


@dataclass(frozen=True)
class PointCloud:
    points: np.ndarray
    """Shape [point, 3], in the file's coordinate frame and unit."""
    intensity: np.ndarray | None
    crs: CRS | None = None
    invalid_count: int = 0
    """Number of beams with no return, which an organized point cloud stores as NaN."""

    def to_meters(self) -> np.ndarray:
        """Return `points` in meters, converted if `crs` declares another linear unit."""
        if self.crs is None or self.crs.is_geographic:
            return self.points
        factors = [axis.unit_conversion_factor for axis in self.crs.axis_info]
        return self.points * [factors[0], factors[0], factors[-1]]


def read_point_cloud(path: str | Path) -> PointCloud:
    path = Path(path)
    with wrap_read_errors(str(path)), path.open("rb") as file:
        if path.stat().st_size > MAX_BYTES:
            raise _build_size_error(path, f"{MAX_BYTES >> 30} GiB")
        prefix = file.read(_HEADER_BYTES)
    is_las = prefix.startswith(b"LASF")
    if not is_las and b"FIELDS" not in prefix:
        raise InputError(f"{path} is not a LAS, LAZ or PCD file. Convert it to one of those.")
    try:
        points, intensity, crs = _read_las(path) if is_las else _read_pcd(path, prefix)
    except InputError:
        raise
    except Exception as error:  # laspy and pypcd4 propagate arbitrary parser errors
        raise InputError(
            f"{path} is corrupt or truncated ({str(error).partition(chr(10))[0][:120]}). "
            "Copy or export it again."
        ) from error
    is_valid = np.isfinite(points).all(axis=1)
    # A scanner without intensity measurement writes zeros.
    valid_intensity = (
        intensity[is_valid].astype(float) if intensity is not None and intensity.any() else None
    )
    return PointCloud(points[is_valid], valid_intensity, crs, int((~is_valid).sum()))


def _read_las(path: Path) -> tuple[np.ndarray, np.ndarray, CRS | None]:
    laspy = import_optional("laspy", "lidar", "Reading LAS and LAZ")
    with laspy.open(path) as file:
        if file.header.are_points_compressed:
            import_optional("lazrs", "lidar", "Reading LAZ")
        _check_point_limit(path, declared_count := file.header.point_count)
        record = file.read_points(declared_count)
        _check_complete(len(record), declared_count)
        points = np.column_stack([record.x, record.y, record.z])
        return points, np.asarray(record.intensity), file.header.parse_crs()


def _read_pcd(path: Path, prefix: bytes) -> tuple[np.ndarray, np.ndarray | None, None]:
    pypcd4 = import_optional("pypcd4", "lidar", "Reading PCD")
    header_end = prefix.index(b"\n", prefix.index(b"\nDATA ") + 1) + 1
    header = pypcd4.MetaData.parse_header(prefix[:header_end].decode().splitlines())
    _check_point_limit(path, header.points)
    if header.data.value == "ascii":
        # Parse as float64: writers usually declare float32, which rounds UTM coordinates to 0.5 m.
        table = np.loadtxt(path, skiprows=prefix[:header_end].count(b"\n"), ndmin=2)
        offsets = np.cumsum([0, *header.count])
        fields = {
            name: table[:, offset] for name, offset in zip(header.fields, offsets, strict=False)
        }
    else:
        fields = _read_binary_fields(path, pypcd4, header, prefix[header_end:])
    fields = {name.lower(): values for name, values in fields.items()}
    if not fields.keys() >= {"x", "y", "z"}:
        raise InputError(f"{path} has no fields x, y and z. Export it again with them.")
    _check_complete(len(fields["x"]), header.points)
    points = np.column_stack([fields[axis].astype(float) for axis in "xyz"])
    return points, fields.get("intensity", fields.get("reflectivity")), None


def _read_binary_fields(path: Path, pypcd4: Any, header: Any, body: bytes) -> dict[str, np.ndarray]:
    decompressed_size = header.points * int(np.dot(header.size, header.count))
    if header.data.value != "binary" and header.points:
        decompressed_size = max(decompressed_size, struct.unpack_from("<II", body)[1])
    if decompressed_size > MAX_BYTES:
        raise _build_size_error(path, f"{MAX_BYTES >> 30} GiB, decompressed")
    data = pypcd4.PointCloud.from_fileobj(io.BytesIO(path.read_bytes())).pc_data
    return {name: data[name] for name in data.dtype.names}


def _check_point_limit(path: Path, point_count: int) -> None:
    if point_count > MAX_POINTS:
        raise _build_size_error(path, f"{MAX_POINTS:,} points")


def _check_complete(actual_count: int, declared_count: int) -> None:
    if actual_count != declared_count:
        raise EOFError(f"expected {declared_count:,} points, found {actual_count:,}")


def _build_size_error(path: Path, limit: str) -> InputError:
    return InputError(f"{path} is larger than the limit of {limit}. Give one scan in each file.")
