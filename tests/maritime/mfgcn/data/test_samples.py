from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from tests.maritime.mfgcn.helpers import (
    build_model,
    build_params,
    decode_table,
    load_samples,
    to_batch,
)
from tidetune.core.errors import InputError
from tidetune.maritime.mfgcn.data.nodes import build_node_kinds
from tidetune.maritime.mfgcn.data.segments import Readings, Segment, to_table, unpack_keys
from tidetune.maritime.mfgcn.data.sensors import (
    AIS_CHANNELS,
    AIS_FEATURES,
    PATH_TIMES,
    describe_sensors,
    stack_ais_channels,
)
from tidetune.maritime.mfgcn.task import MfgcnTask

CHANNELS = {"ais": AIS_CHANNELS, "lidar": ["height"], "water": ["level"]}
TASK = MfgcnTask({"tasks": ["risk"], "horizon": [30, 120], "sensors": describe_sensors(CHANNELS)})


def build_track(times, position, velocity):
    times = np.array(times, float)
    velocity = np.full(len(times), velocity)
    path = velocity[:, None] * PATH_TIMES
    traits = dict.fromkeys(AIS_FEATURES, np.zeros(len(times))) | {"speed": np.abs(velocity)}
    values = stack_ais_channels(
        position + velocity * times, velocity, path, path.real * np.nan, traits
    )
    return Readings(times, values)


def build_readings(readings):
    return Readings(np.array(list(readings), float), np.array(list(readings.values()))[:, None])


def build_segment(traffic=(), **sensors):
    defaults = {
        "ais": build_track(range(-150, 300, 5), 0j, 4 + 0j),
        "lidar": build_readings({}),
        "water": build_readings({}),
    }
    instants = np.arange(0, 300, 5)
    labels = instants, instants[:, None] / 100, np.full((60, 1), np.nan)
    return Segment("g", "normal", "ship", 0, defaults | sensors, traffic, *labels)


def get_feature(segments, kind_name, name, **overrides):
    """[instant, step, slot] of one feature."""
    params = build_params(**overrides)
    nodes = TASK.view(decode_table(TASK, to_table(segments)), params, False)["nodes"]
    kind = next(kind for kind in build_node_kinds(TASK.info, params) if kind.name == kind_name)
    return nodes[:, :, kind.columns][:, :, kind.features.index(name) :: len(kind.features)]


@hypothesis_settings(max_examples=20)
@given(st.integers(1, 60), st.integers(1, 8), st.integers(0, 28), st.booleans())
def test_future_readings_do_not_affect_predictions(
    simulated_dataset, task, interval, window, cutoff_step, remove
):
    params = build_params(interval=interval, window=window, width=8, graphs=2, water="gru")
    before = decode_table(task, next(simulated_dataset.iter_tables("test")).slice(0, 6))
    after, rng = dict(before), np.random.default_rng(cutoff_step)
    for name in (*task.info["sensors"], "traffic"):
        keys, values = before[f"{name}_keys"], before[f"{name}_values"]
        is_future = unpack_keys(keys)[1] > cutoff_step * 10_000
        if remove:
            after[f"{name}_keys"], after[f"{name}_values"] = keys[~is_future], values[~is_future]
        else:
            noise = rng.normal(0, 50, values.shape).astype(np.float32)
            after[f"{name}_values"] = np.where(is_future[:, None], noise, values)
    first, second = (task.view(arrays, params, False) for arrays in (before, after))
    model = build_model(task, first, params)
    same = (model(to_batch(first)) == model(to_batch(second))).all(dim=1).numpy()
    seconds = first["time"] % 3600
    assert same[seconds <= cutoff_step * 10].all()
    is_future = seconds // interval * interval > cutoff_step * 10
    assert not is_future.any() or not same[is_future].all()


@pytest.mark.parametrize("interval", [5, 7, 20, 30])
def test_scored_instants_are_independent_of_interval(simulated_dataset, interval):
    default = load_samples(simulated_dataset, "test")
    other = load_samples(simulated_dataset, "test", interval=interval, calm_share=0.1)
    for name in ("time", "ship", "margins", "group", "weight"):
        assert np.array_equal(default[name], other[name])
    assert len(default["time"]) == 30 * simulated_dataset.count_rows("test")


def test_instant_uses_latest_step():
    lidar = build_readings({second: second for second in range(-200, 300)})
    heights = get_feature([build_segment(lidar=lidar)], "lidar", "height", interval=30, window=6)[
        :, :, 0
    ]
    assert heights[:7, -1].tolist() == [0, 0, 0, 30, 30, 30, 60]
    np.testing.assert_array_equal(heights[7], [np.nan, -60, -30, 0, 30, 60])


@pytest.mark.parametrize("interval", [5, 10, 20, 30])
def test_training_samples_each_step_once(interval):
    samples = TASK.view(
        decode_table(TASK, to_table([build_segment()])), build_params(interval=interval), True
    )
    midpoint = {5: 0, 10: 0, 20: 5, 30: 10}[interval]
    assert samples["time"].tolist() == list(range(midpoint, 300, interval))


def test_subsampling_preserves_events_and_total_weight(simulated_dataset):
    full, subsampled = (
        load_samples(simulated_dataset, "train", True, calm_share=rate) for rate in (1, 0.2)
    )
    assert (subsampled["margins"] < 0).sum() == (full["margins"] < 0).sum()
    assert len(subsampled["time"]) < len(full["time"]) / 2
    assert subsampled["weight"].sum() == pytest.approx(len(full["time"]), rel=0.1)


def test_stale_or_future_reading_is_missing():
    lidar = build_readings({0: 1, 9.9: 2, 19.899: 3, 30.0001: 4})
    heights = get_feature([build_segment(lidar=lidar), build_segment()], "lidar", "height")[
        :, -1, 0
    ]
    np.testing.assert_array_equal(heights, [1, 2, *[np.nan] * 58])
    ages = get_feature([build_segment(ais=build_track([0], 0j, 4 + 0j))], "ais", "age")[:5, -1, 0]
    np.testing.assert_array_equal(ages, [0, 10, 20, 30, np.nan])


def test_water_trend_does_not_cross_segments():
    rising, single = build_readings({-1800: 1.0, -900: 1.25, 0: 1.5}), build_readings({-60: 7.0})
    trend = get_feature(
        [build_segment(water=rising), build_segment(water=single)], "water", "trend"
    )[:, -1, 0]
    np.testing.assert_array_equal(trend[[0, 30]], [1, np.nan])


def test_neighbors_are_ranked_by_predicted_distance():
    times = range(-150, 300, 10)
    just_passed, oncoming = (
        build_track(times, -50 + 30j, -5 + 0j),
        build_track(times, 630 + 45j, -3 + 0j),
    )
    segments = [build_segment([just_passed, oncoming])]
    assert get_feature(segments, "traffic", "speed")[0].tolist() == [[3, 5]] * 5
    assert get_feature(segments, "traffic", "pass_time")[0, -1, 0] == pytest.approx(90, abs=0.1)
    assert get_feature(segments, "traffic", "closing_speed")[0, -1, 0] == pytest.approx(7, abs=0.05)
    for name in ("pass_side", "closest_in_horizon", "closest_on_grid", "straight_closest"):
        meters = 50 * np.sinh(get_feature(segments, "traffic", name)[0, -1, 0])
        assert meters == pytest.approx(45, abs=0.1)
    assert np.isnan(get_feature(segments, "traffic", "speed")[-1]).all()


@given(st.floats(0, 2 * np.pi), st.complex_numbers(max_magnitude=5000))
def test_features_are_rotation_and_translation_invariant(angle, shift):
    def build_nodes(rotation, shift):
        times = range(-150, 300, 10)
        other = build_track(times, (700 + 90j) * rotation + shift, (-3 - 0.4j) * rotation)
        rows = to_table([build_segment([other], ais=build_track(times, shift, 4 * rotation))])
        return TASK.view(decode_table(TASK, rows), build_params(), False)["nodes"]

    np.testing.assert_allclose(
        build_nodes(np.exp(1j * angle), shift), build_nodes(1 + 0j, 0j), 0.01, 0.01
    )


def test_empty_segment_gives_finite_prediction():
    empty_segment = build_segment(ais=build_track([], 0j, 0j))
    samples = TASK.view(decode_table(TASK, to_table([empty_segment])), build_params(), False)
    assert torch.isfinite(build_model(TASK, samples, build_params())(to_batch(samples))).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"instants": np.arange(60) + 1}, "multiples of 5"),
        ({"margins": np.zeros((60, 2))}, "margins must hold 1"),
        ({"margins": np.full((60, 1), np.nan)}, "must not be NaN"),
        ({"traffic": [build_track([5, 0], 0j, 1j)]}, "sorted by time"),
        ({"traffic": [build_track([0], np.nan, 1j)]}, "a position, velocity and path"),
    ],
)
def test_decode_rejects_malformed_segments(overrides, message):
    with pytest.raises(InputError, match=message):
        TASK.decode(to_table([replace(build_segment(), **overrides)]))


def test_decode_error_names_missing_column():
    with pytest.raises(InputError, match="lidar_ms"):
        TASK.decode(to_table([build_segment()]).drop_columns("lidar_ms"))
    with pytest.raises(InputError, match="vessel"):
        TASK.decode(pa.table({"group": ["a"]}))
