import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.maritime.mfgcn.helpers import CENTER, MIDNIGHT, build_fixes, build_log
from tidetune.maritime.mfgcn.data.segments import LABEL_TIMES
from tidetune.maritime.mfgcn.data.sensors import PATH_TIMES
from tidetune.maritime.mfgcn.data.tracks import (
    KNOT,
    Timeline,
    Tracks,
    clean_tracks,
    compute_map_center,
)
from tidetune.maritime.mfgcn.features.lanes import LaneChart
from tidetune.maritime.mfgcn.labels.close_quarters import HORIZON, build_close_quarters_rule
from tidetune.maritime.mfgcn.labels.rules import label_slot


def build_clean_tracks(*vessel_fixes):
    tracks, _, dropped = clean_tracks(build_log(*vessel_fixes).positions, CENTER)
    return tracks, dropped


@pytest.mark.parametrize(
    ("outliers", "expected_drops"), [([9], [9]), ([9, 10], [9, 10]), ([0], [1])]
)
def test_position_outliers_are_dropped(outliers, expected_drops):
    fixes = build_fixes("a", range(0, 200, 10), 0j, 4 + 0j)
    fixes["lat"][outliers] += 0.01
    tracks, dropped = build_clean_tracks(fixes)
    assert dropped == {"position drift": len(expected_drops)}
    assert tracks.time.tolist() == np.delete(fixes["time"], expected_drops).tolist()


def test_unusable_fixes_are_counted_by_reason():
    fixes = build_fixes("a", range(0, 200, 10), 0j, 4j)
    fixes["lat"][5] = fixes["lon"][5] = 0
    fixes["sog"][8] = 95
    fixes["cog"][[0, 12]] = fixes["sog"][15] = np.nan
    tracks, dropped = build_clean_tracks(fixes)
    assert dropped == {
        "over 1,000 km from the median position": 1,
        "impossible speed": 1,
        "no speed or course, nor a recent fix": 1,
    }
    np.testing.assert_allclose(tracks.velocity, 4j, atol=0.01)


def test_projection_handles_antimeridian():
    fixes = build_fixes("a", range(0, 400, 10), -800 + 0j, 4 + 0j)
    fixes["lon"] = (fixes["lon"] - CENTER[1] + 360) % 360 - 180
    positions = build_log(fixes).positions
    tracks, _, dropped = clean_tracks(positions, compute_map_center(positions))
    assert not dropped
    np.testing.assert_allclose(np.diff(tracks.position), 40, atol=0.1)


@settings(max_examples=15)
@given(st.integers(0, 1000))
def test_close_quarters_labels_match_brute_force(seed):
    rng = np.random.default_rng(seed)
    vessel_fixes = []
    for name in "abcd":
        times = np.cumsum(rng.choice([3, 10, 30, 45], 20, p=[0.3, 0.5, 0.1, 0.1]))
        velocity = rng.choice([0.3, 2, 4]) * np.exp(2j * np.pi * rng.random())
        vessel_fixes.append(build_fixes(name, times, rng.normal(0, 30) - 130 * velocity, velocity))
    tracks, _ = build_clean_tracks(*vessel_fixes)

    def get_state(vessel, time):
        fresh = (tracks.vessel == vessel) & (tracks.time <= time) & (tracks.time >= time - 30)
        if not fresh.any():
            return np.nan, np.nan
        fix = np.flatnonzero(fresh)[-1]
        displacement = tracks.velocity[fix] * (time - tracks.time[fix])
        return tracks.position[fix] + displacement, tracks.speed[fix]

    times = range(MIDNIGHT, MIDNIGHT + 800, 10)
    states = {(vessel, time): get_state(vessel, time) for vessel in range(4) for time in times}
    expected = {
        (vessel, time): any(
            abs(states[vessel, future_time][0] - states[other, future_time][0]) < 60
            for other in set(range(4)) - {vessel}
            for future_time in range(time + 30, time + 121, 10)
        )
        for (vessel, time), (_, speed) in states.items()
        if speed > KNOT
    }
    timeline, actual = Timeline(tracks), {}
    for slot in timeline.list_slots():
        labels = label_slot(timeline, slot, [build_close_quarters_rule(HORIZON)], HORIZON)
        ship, instant = (indices[labels.scored] for indices in labels.labeled.nonzero())
        keys = zip(labels.vessels[ship], slot * 300 + LABEL_TIMES[instant], strict=True)
        actual.update(zip(keys, labels.margins[labels.scored, 0] < 0, strict=True))
    assert actual == expected


def compute_arc_state(radius, seconds):
    rotation = np.exp(4j * seconds / radius)
    return radius * rotation, 4j * rotation


def test_lane_chart_predicts_curved_path():
    seconds = np.tile(np.arange(0.0, 700, 5), 5)
    vessel = np.repeat(np.arange(5), 140)
    position, velocity = compute_arc_state(780 + 10 * vessel, seconds)
    constant = np.full(len(vessel), 4.0)
    tracks = Tracks(vessel, seconds, position, velocity, constant, constant, constant)
    chart = LaneChart.from_text(LaneChart.fit(tracks, constant > 0).to_text())

    start, heading = compute_arc_state(805, np.array([200.0]))
    lane, path, _ = chart.predict_path(start, heading)
    expected_path, _ = compute_arc_state(805, 200 + PATH_TIMES)
    assert lane.offset == pytest.approx([-5], abs=3)
    assert np.abs(start + path - expected_path).max() < 10
    assert np.abs(start + heading * PATH_TIMES - expected_path).max() > 200

    for unmatched_chart in (chart, LaneChart.fit(tracks, constant < 0)):
        lane, path, spread = unmatched_chart.predict_path(start, -heading)
        assert not lane.known.any() and np.isnan(spread).all()
        np.testing.assert_allclose(path[0], -heading * PATH_TIMES)
