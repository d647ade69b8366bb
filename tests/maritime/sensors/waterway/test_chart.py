import json

import numpy as np
import pytest

from tidetune.core.errors import InputError
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.sensors.waterway.chart import Chart
from tidetune.maritime.sensors.waterway.projection import LocalProjection
from tidetune.maritime.sensors.waterway.site import read_site

PROJECTION = LocalProjection(49.0, 1.5)
RECTANGLE = [-1000 - 50j, 1000 - 50j, 1000 + 50j, -1000 + 50j, -1000 - 50j]


def build_feature(geometry_type, points, **properties):
    line = np.column_stack(PROJECTION.unproject_points(np.array(points))).tolist()
    geometry = {
        "type": geometry_type,
        "coordinates": [line] if geometry_type == "Polygon" else line,
    }
    return {"type": "Feature", "properties": properties, "geometry": geometry}


@pytest.fixture
def chart_factory(write):
    def build_chart(*features):
        path = write([json.dumps({"type": "FeatureCollection", "features": features})])
        eastbound = np.arange(-1200, 1200, 10) - 20j
        return Chart(
            read_site(path, Diagnostics()), PROJECTION, eastbound, np.full(len(eastbound), 4 + 0j)
        )

    return build_chart


@pytest.mark.parametrize(
    "fairway",
    [
        build_feature("Polygon", RECTANGLE, kind="fairway"),
        build_feature("LineString", [-1000, 0j, 1000], name="Main fairway", width="100"),
    ],
)
def test_clearance_distinguishes_fairway_sides_from_ends(chart_factory, fairway):
    clearance = chart_factory(fairway).fairway.compute_clearance(
        np.array([0j, 30j, -62j, 995 + 10j, 1020 + 0j, 400j])
    )
    np.testing.assert_allclose(clearance, [50, 20, -12, 40, np.nan, np.nan], atol=0.01)


def test_bridge_approach_selects_aligned_span(chart_factory):
    spans = [
        build_feature("LineString", [-50j, -5j], kind="bridge", deck=9),
        build_feature("LineString", [5j, 50j], kind="bridge", deck=7),
    ]
    positions = np.array([-200 - 20j, 200 + 40j, 50 + 2j, 300 - 20j])
    approach = chart_factory(*spans).compute_bridge_approach(
        positions, np.array([1, -1, 1, 1], complex)
    )
    expected = [[200, 200, -50, np.nan], [15, 10, -3, np.nan], [9, 7, 7, np.nan]]
    np.testing.assert_allclose(approach, expected, atol=0.01)


@pytest.mark.parametrize(
    ("invalid_feature", "cause"),
    [
        (build_feature("Polygon", RECTANGLE), 'property "kind"'),
        (build_feature("LineString", [0j, 1000], kind="fairway"), 'property "width"'),
        (build_feature("Polygon", RECTANGLE, kind="bridge"), "Draw it as a LineString"),
        (
            build_feature("Polygon", np.array(RECTANGLE)[[0, 2, 1, 3, 0]], kind="fairway"),
            "self-intersects",
        ),
        (
            build_feature("Polygon", np.add(RECTANGLE, 9000j), kind="fairway"),
            "longitude, then latitude",
        ),
        (
            {
                "properties": {"kind": "lidar"},
                "geometry": {"type": "Point", "coordinates": [5e5, 5e6]},
            },
            "not in degrees",
        ),
        ({"properties": {"kind": "lidar"}, "geometry": None}, "not a GeoJSON"),
    ],
)
def test_rejects_invalid_chart(chart_factory, invalid_feature, cause):
    with pytest.raises(InputError, match=cause):
        chart_factory(invalid_feature)
