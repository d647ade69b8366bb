"""Real source assets per split, and notes on which parts of the dataset are real."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tidetune.core.splits import SPLIT_BY_PART, SPLIT_PARTS
from tidetune.maritime.maft.data.classes import SHIP_TYPES
from tidetune.maritime.maft.data.splits import assign_asset_parts
from tidetune.maritime.maft.generator.recordings import Recording, read_recordings
from tidetune.maritime.maft.generator.tracks import Vessel, read_vessels
from tidetune.maritime.maft.generator.voc import Photograph, read_photographs


@dataclass
class Sources:
    """Assets by part. A part with no asset of a type uses synthetic data for that type."""

    photographs: dict[str, list[Photograph]] = field(default_factory=dict)
    recordings: dict[str, list[Recording]] = field(default_factory=dict)
    vessels: dict[str, list[Vessel]] = field(default_factory=dict)
    mix_signatures: bool = True
    """Whether every row includes its ship type's synthetic sound, mixed with any recording."""
    cutoff_hz: float = 0
    """The lowest Nyquist frequency of the recordings. This low-pass hides their sample rates."""
    notes: list[str] = field(default_factory=list)


def read_sources(
    ships: Path | None,
    audio: Path | None,
    ais: Sequence[Path],
    ais_options: Mapping[str, Any],
    rng: np.random.Generator,
) -> Sources:
    sources = Sources()
    ship_rng, audio_rng, ais_rng = rng.spawn(3)
    if ships:
        _add_photographs(sources, ships, ship_rng)
    else:
        sources.notes.append("Ships are drawn.")
    if audio:
        _add_recordings(sources, audio, audio_rng)
    else:
        sources.notes.append("Ship sound is synthesised.")
    if ais:
        _add_vessels(sources, ais, ais_options, ais_rng)
    else:
        sources.notes.append("AIS tracks are simulated.")
    sources.notes.append(
        "The sea, wakes, SAR, sea noise and distance from shore are always synthesised. "
        "Labels follow from how each scene was composed."
    )
    return sources


def _add_photographs(sources: Sources, directory: Path, rng: np.random.Generator) -> None:
    photos = read_photographs(directory)
    sources.photographs = assign_asset_parts((photo for photo in photos if photo.sprites), rng)
    usable_photos = [photo for part_photos in sources.photographs.values() for photo in part_photos]
    ship_count = sum(len(photo.sprites) for photo in usable_photos)
    sources.notes.append(
        f"Ships are real: {ship_count:,} cut from {len(usable_photos):,} photographs "
        f"({_format_sizes(sources.photographs)}). A box gives no ship type, so only sound does."
    )
    if skipped_count := sum(photo.box_count for photo in photos) - ship_count:
        sources.notes.append(
            f"Boxes left out as repeated, too small or indistinct: {skipped_count:,}."
        )
    sources.notes += _describe_empty_splits(sources.photographs, "photographs", "Ships are drawn")


def _add_recordings(sources: Sources, directory: Path, rng: np.random.Generator) -> None:
    recordings, untyped_count = read_recordings(directory)
    # Consecutive types start with alternate halves, so that few recordings still reach both.
    recorded_types = {recording.ship_type for recording in recordings}
    recorded_first = sorted(SHIP_TYPES, key=lambda ship_type: ship_type not in recorded_types)
    by_type = {
        ship_type: assign_asset_parts(
            (r for r in recordings if r.ship_type == ship_type), rng, index
        )
        for index, ship_type in enumerate(recorded_first)
    }
    sources.recordings = {
        part: [recording for by_part in by_type.values() for recording in by_part[part]]
        for part in SPLIT_BY_PART
    }
    sparse = [ship_type for ship_type in SHIP_TYPES if not all(by_type[ship_type].values())]
    sources.mix_signatures = bool(sparse)
    sources.cutoff_hz = min(recording.sample_rate for recording in recordings) / 2
    count = sum(map(len, sources.recordings.values()))
    sources.notes.append(
        f"Ship sound is {'partly ' if sparse else ''}real: {count:,} recordings "
        f"({_format_sizes(sources.recordings)})."
    )
    if sparse:
        sources.notes.append(
            f"There are too few recordings of {_join_words(sparse)} ships to give each split and "
            "validation half one. "
            "So that realness does not give the type away, every row mixes its type's synthesised "
            "sound with a recording, borrowed from another type where its own has none."
        )
    if untyped_count:
        sources.notes.append(
            f"Recordings left out for being in no type's folder: {untyped_count:,}."
        )
    sources.notes += _describe_empty_splits(
        sources.recordings, "recordings", "Sound is wholly synthesised"
    )


def _add_vessels(
    sources: Sources, logs: Sequence[Path], options: Mapping[str, Any], rng: np.random.Generator
) -> None:
    vessels, dropped = read_vessels(logs, options)
    sources.vessels = assign_asset_parts(vessels, rng)
    sources.notes.append(
        f"AIS tracks are real: {len(vessels):,} moving vessels ({_format_sizes(sources.vessels)}), "
        "turned to random courses."
    )
    if reasons := [f"{reason} {count:,}" for reason, count in sorted(dropped.items()) if count]:
        sources.notes.append(f"AIS reports left out: {'; '.join(reasons)}.")
    sources.notes += _describe_empty_splits(sources.vessels, "vessels", "AIS tracks are simulated")


def _format_sizes(by_part: Mapping[str, Sequence[object]]) -> str:
    return ", ".join(
        f"{split} {sum(len(by_part[part]) for part in parts):,}"
        for split, parts in SPLIT_PARTS.items()
    )


def _describe_empty_splits(
    by_part: Mapping[str, Sequence[object]], asset_name: str, fallback: str
) -> list[str]:
    names = [
        split if len(empty_parts) == len(parts) else f"the {empty_parts[0]} half of {split}"
        for split, parts in SPLIT_PARTS.items()
        if (empty_parts := [part for part in parts if not by_part[part]])
    ]
    return [f"{fallback} in {_join_words(names)}, for want of {asset_name}."] if names else []


def _join_words(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last
