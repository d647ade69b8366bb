"""Read the GeoJSON file that locates the fairway, bridges and shore sensors."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tidetune.core.errors import InputError
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.files import wrap_read_errors

MAX_BYTES = 32 * 2**20
_GEOMETRY_TYPES = {
    "fairway": ("Polygon", "LineString"),
    "water": ("Polygon",),
    "bridge": ("LineString",),
    "lidar": ("Point",),
    "camera": ("Point",),
}
_KIND_PROPERTIES = ("kind", "type", "role", "feature", "layer", "class", "seamark:type", "name")


@dataclass(frozen=True)
class Feature:
    kind: str
    name: str
    source: Path
    geometry_type: str
    parts: list[np.ndarray]
    """[vertex, (longitude, latitude)]: a point, a line, or a polygon's outline and holes."""
    properties: Mapping[str, Any]

    def get_number(self, name: str, description: str, default: float | None = None) -> float:
        value = self.properties.get(name)
        if value is None and default is not None:
            return default
        try:
            number = math.nan if isinstance(value, bool) else float(value or 0)
        except TypeError, ValueError:
            number = math.nan
        if value in (None, "") or not math.isfinite(number):
            raise self.build_error(f'needs the property "{name}" as a number: {description}')
        return number

    def get_positive(self, name: str, description: str, default: float | None = None) -> float:
        if (number := self.get_number(name, description, default)) <= 0:
            raise self.build_error(f'needs the property "{name}" to be positive: {description}')
        return number

    def build_error(self, problem: str) -> InputError:
        return InputError(f"The {self.kind} {self.name} in {self.source} {problem}.")


@dataclass(frozen=True)
class Site:
    features: Sequence[Feature] = ()

    def get_features(self, kind: str) -> list[Feature]:
        return [feature for feature in self.features if feature.kind == kind]

    def find_station(self, kind: str, file: Path) -> Feature:
        """Return the only `kind` station, or the one matching `file` or a parent directory."""
        stations = self.get_features(kind)
        if not stations:
            raise InputError(
                f'No position is defined for the {kind} of {file}. Add a Point with "kind": '
                f'"{kind}" to the GeoJSON file that --waterway names.'
            )
        matches = [
            station
            for station in stations
            if station.name in file.parent.parts
            or re.match(rf"{re.escape(station.name)}[_.]", file.name)
        ]
        if len(stations) > 1 and len(matches) != 1:
            names = ", ".join(station.name for station in stations[:5])
            raise InputError(
                f"{file} could be from any of the {kind}s {names}. "
                "Move it to a directory named after its station."
            )
        return (matches or stations)[0]


def read_site(path: Path, diagnostics: Diagnostics) -> Site:
    with wrap_read_errors(str(path)):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(
                f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB. "
                "Clip it to the area that the logs cover."
            )
        content = path.read_bytes()
    try:
        document = json.loads(content)
        entries = [document] if document["type"] == "Feature" else document["features"]
        feature_lists = [
            list(_parse_features(entry, feature_number, path))
            for feature_number, entry in enumerate(entries, 1)
        ]
    except (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError) as error:
        raise InputError(
            f"{path} is not a GeoJSON FeatureCollection ({type(error).__name__}: {error}). "
            "Correct it, or export it again."
        ) from error
    if not any(feature_lists):
        raise InputError(
            f'No feature of {path} has a known kind. Give each a property "kind": one of '
            f"{', '.join(_GEOMETRY_TYPES)}."
        )
    if unused_count := feature_lists.count([]):
        diagnostics.add_note(
            f'{unused_count:,} features of {path} have no known "kind", and are not used.'
        )
    return Site([feature for features in feature_lists for feature in features])


def _parse_features(entry: Mapping[str, Any], feature_number: int, path: Path) -> Iterator[Feature]:
    properties = {name.lower(): value for name, value in (entry.get("properties") or {}).items()}
    texts = (str(properties.get(name, "")).lower() for name in _KIND_PROPERTIES)
    kind = next(
        (w for text in texts for w in re.findall("[a-z]+", text) if w in _GEOMETRY_TYPES), None
    )
    if kind is None:
        return
    geometry_type, coordinates = entry["geometry"]["type"], entry["geometry"]["coordinates"]
    name = str(properties.get("name") or f"number {feature_number}")
    for geometry in coordinates if geometry_type.startswith("Multi") else [coordinates]:
        base_type = geometry_type.removeprefix("Multi")
        lines = {"Point": [[geometry]], "LineString": [geometry]}.get(base_type, geometry)
        parts = [np.array([vertex[:2] for vertex in line], float) for line in lines]
        feature = Feature(kind, name, path, base_type, parts, properties)
        if base_type not in _GEOMETRY_TYPES[kind]:
            raise feature.build_error(
                f"is a {geometry_type}. Draw it as a {' or '.join(_GEOMETRY_TYPES[kind])}"
            )
        if (
            min(len(part) for part in parts)
            < {"Point": 1, "LineString": 2, "Polygon": 4}[base_type]
        ):
            raise feature.build_error(f"has too few vertices for a {base_type}. Draw it again")
        if not all((np.abs(part) <= (180, 90)).all() for part in parts):
            raise feature.build_error("is not in degrees. Give longitude, then latitude, in WGS 84")
        yield feature
