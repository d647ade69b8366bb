"""A simulated dataset with all four sensors and all three warning tasks."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from tidetune.core.errors import InputError
from tidetune.core.splits import SPLIT_PARTS
from tidetune.maritime.mfgcn.data.segments import HORIZON, LABEL_TIMES, NORMAL, Segment, to_table
from tidetune.maritime.mfgcn.data.sensors import describe_sensors
from tidetune.maritime.mfgcn.simulator.hazards import (
    TASKS,
    classify_segment,
    compute_clearance,
    compute_horizon_labels,
)
from tidetune.maritime.mfgcn.simulator.scenarios import sample_scenes
from tidetune.maritime.mfgcn.simulator.sensor_models import CHANNELS, SensorSimulator
from tidetune.maritime.mfgcn.simulator.traffic import simulate_motion
from tidetune.storage.datasets.reader import Dataset
from tidetune.storage.datasets.writer import write_dataset

GENERATOR_VERSION = 1
PAPER_ABNORMAL_FRACTION = 47 / 500
MIN_SEGMENTS = (len(TASKS) + 1) * len(SPLIT_PARTS)

_HOLDOUT_FRACTION = 0.2
_SCENE_BATCH_SIZE = 256
_FIRST_START = 1_704_067_200


def generate_dataset(
    out: str | Path,
    *,
    segments: int = 500,
    abnormal_share: float = PAPER_ABNORMAL_FRACTION,
    seed: int = 0,
    overwrite: bool = False,
    on_progress: Callable[[int, int], None] | None = None,
) -> Dataset:
    """Write a dataset to `out`. Segments are independent scenes that share no ship or fairway."""
    if seed < 0:
        raise InputError(f"seed is {seed}, but must be non-negative.")
    pending_splits = {
        label: _assign_splits(count)
        for label, count in compute_class_counts(segments, abnormal_share).items()
    }

    def generate_tables() -> Iterator[tuple[str, pa.Table]]:
        rng, completed = np.random.default_rng(seed), 0
        while completed < segments:
            batch = _simulate_batch(
                rng,
                Counter({label: len(splits) for label, splits in pending_splits.items()}),
                completed,
            )
            # Sort abnormal segments first, so that validation's `rank` part receives the first.
            assignments = [(pending_splits[segment.label].pop(), segment) for segment in batch]
            assignments.sort(key=lambda pair: pair[1].label == NORMAL)
            for split in SPLIT_PARTS:
                if selected := [segment for target, segment in assignments if target == split]:
                    yield split, to_table(selected)
            completed += len(batch)
            if on_progress:
                on_progress(completed, segments)

    info = {
        "source": "simulator",
        "generator_version": GENERATOR_VERSION,
        "seed": seed,
        "tasks": list(TASKS),
        "horizon": list(HORIZON),
        "sensors": describe_sensors(CHANNELS),
        "notes": [
            "The traffic is simulated. Labels are rule-derived from its ground truth: what "
            f"happens {HORIZON[0]} to {HORIZON[1]} s after each instant."
        ],
    }
    return write_dataset(out, "mfgcn", generate_tables(), info, overwrite=overwrite)


def compute_class_counts(
    segments: int, abnormal_share: float = PAPER_ABNORMAL_FRACTION
) -> dict[str, int]:
    """Give each class at least one segment per split, overriding `abnormal_share` if needed."""
    if segments < MIN_SEGMENTS:
        raise InputError(
            f"segments={segments} is too few for every split to contain every class. "
            f"Use at least {MIN_SEGMENTS}."
        )
    if not 0 < abnormal_share < 1:
        raise InputError(f"abnormal_share is {abnormal_share}, but must be between 0 and 1.")
    splits = len(SPLIT_PARTS)
    abnormal = min(max(round(segments * abnormal_share), len(TASKS) * splits), segments - splits)
    counts = {task: len(range(index, abnormal, len(TASKS))) for index, task in enumerate(TASKS)}
    return counts | {NORMAL: segments - abnormal}


def _assign_splits(count: int) -> list[str]:
    """Return a split for each of `count` segments, interleaved evenly in generation order."""
    holdout_count = max(1, round(count * _HOLDOUT_FRACTION))
    sizes = {"train": count - 2 * holdout_count, "validation": holdout_count, "test": holdout_count}
    positions = [((i + 0.5) / size, split) for split, size in sizes.items() for i in range(size)]
    return [split for _, split in sorted(positions)]


def _simulate_batch(
    rng: np.random.Generator, remaining: Counter[str], offset: int
) -> list[Segment]:
    """Simulate one batch, discarding scenes whose resulting class has no `remaining` quota."""
    probabilities = np.array(list(remaining.values())) / remaining.total()
    count = min(_SCENE_BATCH_SIZE, 2 * remaining.total() + 16)
    waterway, fleet = sample_scenes(
        rng, rng.choice(list(remaining), count, p=probabilities).tolist()
    )
    motion = simulate_motion(rng, waterway, fleet)
    margins, waits = compute_horizon_labels(compute_clearance(waterway, fleet, motion))
    segments: list[Segment] = []
    for index in range(count):
        label = classify_segment(margins[index])
        if not remaining[label]:
            continue
        remaining[label] -= 1
        scene = SensorSimulator(
            rng, waterway.get_scene(index), fleet.get_scene(index), motion.get_scene(index)
        )
        sensors, traffic = scene.simulate_readings()
        number = offset + len(segments)
        name, start = f"scene-{number:06d}", _FIRST_START + 3600 * number
        labels = LABEL_TIMES, margins[index], waits[index]
        segments.append(Segment(name, label, name, start, sensors, traffic, *labels))
    return segments
