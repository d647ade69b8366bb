from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.maritime.mfgcn.helpers import load_samples
from tidetune.core.errors import InputError
from tidetune.core.splits import SPLIT_PARTS
from tidetune.maritime.mfgcn import contact_sheet
from tidetune.maritime.mfgcn.data.segments import unpack_keys
from tidetune.maritime.mfgcn.generate import compute_class_counts, generate_dataset
from tidetune.maritime.mfgcn.simulator import hazards
from tidetune.maritime.mfgcn.simulator.scenarios import sample_scenes
from tidetune.maritime.mfgcn.simulator.sensor_models import CHANNELS, LIDAR_RANGE
from tidetune.maritime.mfgcn.simulator.traffic import OWN, TIMES, simulate_motion


def simulate_scenes(target_class, count=120):
    rng = np.random.default_rng(0)
    waterway, fleet = sample_scenes(rng, [target_class] * count)
    motion = simulate_motion(rng, waterway, fleet)
    return motion, hazards.compute_horizon_labels(
        hazards.compute_clearance(waterway, fleet, motion)
    )[0]


def test_default_class_ratio_matches_paper():
    expected = {"deviation": 16, "bridge": 16, "collision": 15, "normal": 453}
    assert compute_class_counts(500) == expected


@given(st.integers(12, 100_000), st.floats(0.001, 0.999))
def test_class_counts_cover_every_split(segments, fraction):
    counts = compute_class_counts(segments, fraction)
    assert sum(counts.values()) == segments
    assert min(counts.values()) >= 3


def test_every_split_has_positives_for_every_task(simulated_dataset):
    assert (
        sum(map(simulated_dataset.count_rows, SPLIT_PARTS))
        == sum(simulated_dataset.groups.values())
        == 100
    )
    for split in SPLIT_PARTS:
        assert (load_samples(simulated_dataset, split)["margins"] < 0).any(axis=0).all()
    for part in SPLIT_PARTS["validation"]:
        assert any(
            shard.labels.keys() - {"normal"} for shard in simulated_dataset.get_shards([part])
        )


def test_generation_is_deterministic_per_seed(tmp_path):
    progress = []
    first = generate_dataset(
        tmp_path / "a", segments=12, on_progress=lambda *counts: progress.append(counts)
    )
    assert progress[-1] == (12, 12)
    assert generate_dataset(tmp_path / "b", segments=12).fingerprint == first.fingerprint
    other = generate_dataset(tmp_path / "b", segments=12, seed=1, overwrite=True)
    assert other.shards[0].sha256 != first.shards[0].sha256


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segments": 5}, "at least 12"),
        ({"abnormal_share": 1.0}, "between 0 and 1"),
        ({"seed": -1}, "seed"),
    ],
)
def test_generate_rejects_invalid_options(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        generate_dataset(tmp_path / "data", **options)


@pytest.mark.parametrize("target_class", [*hazards.TASKS, "normal"])
def test_scenes_match_target_class_with_smooth_motion(target_class):
    motion, margins = simulate_scenes(target_class)
    assert Counter(map(hazards.classify_segment, margins)).most_common(1)[0][0] == target_class
    assert np.abs(np.diff(motion.speed[:, OWN])).max() < 0.2
    assert np.degrees(np.abs(np.diff(motion.relative_heading))).max() < 3


def test_normal_scenes_include_near_misses_in_every_task():
    min_margins = simulate_scenes("normal", 400)[1].min(axis=1)
    assert (((min_margins > 0) & (min_margins < 3)).sum(axis=0) >= 3).all()


def test_labels_cover_future_horizon():
    clearance = np.ones((1, len(TIMES), 1))
    clearance[0, TIMES == 200] = -1
    margins, waits = hazards.compute_horizon_labels(clearance)
    is_abnormal = margins[0, :, 0] < 0
    assert hazards.LABEL_TIMES[is_abnormal].tolist() == list(range(140, 195, 5))
    assert (hazards.LABEL_TIMES + waits[0, :, 0])[is_abnormal].tolist() == [200] * 11


def test_sensors_have_distinct_rates_and_dropouts(simulated_dataset, task):
    arrays = task.decode(pa.concat_tables(simulated_dataset.iter_tables("train")))
    for sensor, period in {"video": 500, "lidar": 1000, "water": 300_000}.items():
        gaps = np.diff(unpack_keys(arrays[f"{sensor}_keys"])[1])
        assert np.median(gaps) == pytest.approx(period, abs=1)
    assert np.diff(unpack_keys(arrays["ais_keys"])[1]).max() > 30_000
    frames = np.bincount(unpack_keys(arrays["video_keys"])[0])
    assert frames.min() < frames.max() / 2
    distances = arrays["lidar_values"][:, CHANNELS["lidar"].index("bridge_distance")]
    assert not ((distances > LIDAR_RANGE + 10) & (distances < 490)).any()


def test_contact_sheet_marks_abnormal_fixes(simulated_dataset, tmp_path):
    contact_sheet.save_contact_sheet(simulated_dataset, tmp_path / "sheet.png")
    pixels = np.array(Image.open(tmp_path / "sheet.png")).astype(int)
    assert (pixels[..., 0] - pixels[..., 2] > 150).sum() > 50
    with pytest.raises(InputError, match="cannot be saved"):
        contact_sheet.save_contact_sheet(simulated_dataset, tmp_path / "absent" / "sheet.png")
