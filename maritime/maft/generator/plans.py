"""Assign each group's part, ship type and source assets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from tidetune.core.splits import SPLIT_PARTS
from tidetune.maritime.maft.data.classes import SHIP_TYPES
from tidetune.maritime.maft.data.splits import compute_split_sizes
from tidetune.maritime.maft.generator.recordings import Recording
from tidetune.maritime.maft.generator.sources import Sources
from tidetune.maritime.maft.generator.tracks import MAX_REPORTS


@dataclass(frozen=True)
class GroupPlan:
    """A worker's input for composing one group. Assets that are None are synthesized."""

    name: str
    part: str
    ship_type: str
    seed: np.random.SeedSequence
    sprite: Image.Image | None
    ship_source: str | None
    recording: Recording | None
    cutoff_hz: float
    mix_signature: bool
    track: np.ndarray | None
    ais_source: str | None


def plan_groups(
    group_count: int, sources: Sources, seed: np.random.SeedSequence
) -> Iterator[GroupPlan]:
    """Photographs and vessels are sampled independently of the ship type, so cannot leak it."""
    rng = np.random.default_rng(seed)
    sizes = compute_split_sizes(group_count, min_size=len(SHIP_TYPES))
    # The halves alternate, and swap after each cycle of ship types, so both get every type.
    parts = (
        SPLIT_PARTS[split][(index + index // len(SHIP_TYPES)) % len(SPLIT_PARTS[split])]
        for split, size in sizes.items()
        for index in range(size)
    )
    # Weight each vessel by its report count, capped at `MAX_REPORTS`.
    vessels = {
        part: [vessel for vessel in part_vessels for _ in vessel.reports[:MAX_REPORTS]]
        for part, part_vessels in sources.vessels.items()
    }
    for index, part in enumerate(parts):
        ship_type = SHIP_TYPES[index % len(SHIP_TYPES)]
        photograph = _choose_random(sources.photographs.get(part, ()), rng)
        vessel = _choose_random(vessels.get(part, ()), rng)
        recordings = sources.recordings.get(part, [])
        same_type = [recording for recording in recordings if recording.ship_type == ship_type]
        yield GroupPlan(
            name=f"scene-{index:06d}",
            part=part,
            ship_type=ship_type,
            seed=seed.spawn(1)[0],
            sprite=_choose_random(photograph.sprites, rng) if photograph else None,
            ship_source=photograph.digest if photograph else None,
            recording=_choose_random(same_type or recordings, rng),
            cutoff_hz=sources.cutoff_hz,
            mix_signature=sources.mix_signatures,
            track=vessel.sample_track(rng) if vessel else None,
            ais_source=vessel.digest if vessel else None,
        )


def _choose_random[T](choices: Sequence[T], rng: np.random.Generator) -> T | None:
    return choices[int(rng.integers(len(choices)))] if choices else None
