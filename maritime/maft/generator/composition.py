"""Compose a group: one ship, sound, track and weather, with one row per anomaly type."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from tidetune.maritime.maft.data.classes import ANOMALIES, format_class_name
from tidetune.maritime.maft.data.images import encode_png
from tidetune.maritime.maft.generator import audio_synthesis, tracks
from tidetune.maritime.maft.generator.hulls import draw_hull
from tidetune.maritime.maft.generator.imagery import Ship, Weather, render_scene
from tidetune.maritime.maft.generator.plans import GroupPlan
from tidetune.maritime.maft.sensors import IMAGE_CHANNELS

SCHEMA = pa.schema(
    {
        **dict.fromkeys(("group", "label", "anomaly", "ship_type"), pa.string()),
        **dict.fromkeys(IMAGE_CHANNELS, pa.binary()),
        "ais": pa.list_(pa.float32()),
        "bow_degrees": pa.float32(),
        **dict.fromkeys(("ship_source", "audio_source", "ais_source"), pa.string()),
    }
)
SHIP_LENGTHS = (0.36, 0.56)  # fractions of the image size
LEEWAY_DEGREES = 8
KINEMATIC_DEGREES = (100, 180)
# The bow of a photographed ship is estimated, so the keel axis must also deviate from the course.
KINEMATIC_DEGREES_PHOTOGRAPHED = (100, 135)


def compose_groups(plans: Sequence[GroupPlan], size: int) -> list[tuple[str, pa.Table]]:
    # One BLAS thread keeps the summation order independent of the worker count.
    with threadpool_limits(1):
        return [
            (p.part, pa.Table.from_pylist(list(_generate_rows(p, size)), SCHEMA)) for p in plans
        ]


def _generate_rows(plan: GroupPlan, size: int) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(plan.seed)
    weather = Weather.sample_random(rng)
    sprite = plan.sprite or draw_hull(plan.ship_type, rng)
    length = rng.uniform(*SHIP_LENGTHS)
    power = audio_synthesis.compute_mel_power(
        audio_synthesis.add_sea_noise(_generate_ship_audio(plan, rng), weather.sea_state, rng)
    )
    track = _complete_track(plan.track, rng)
    knots = float(track[-1, tracks.FIELDS.index("sog")])
    shore_km = rng.gamma(2, 10)
    for anomaly in ANOMALIES:
        # Real waterways have few courses, so without a random one the heading would leak the label.
        course = rng.uniform(0, 360)
        heading = (course + _sample_heading_offset(anomaly, plan.sprite is not None, rng)) % 360
        ship = None if anomaly == "spoofing" else Ship(sprite, length, heading, knots)
        aerial, sar = render_scene(size, weather, ship, rng)
        if anomaly == "dark_vessel":
            ais = tracks.sample_dark_vessel_features(shore_km, rng)
        else:
            ais = tracks.compute_track_features(track, course, shore_km, rng)
        yield {
            "group": plan.name,
            "label": format_class_name(anomaly, plan.ship_type),
            "anomaly": anomaly,
            "ship_type": plan.ship_type,
            "aerial": encode_png(aerial),
            "sar": encode_png(sar),
            "acoustic": encode_png(audio_synthesis.render_spectrogram(power, size, rng)),
            "ais": ais,
            "bow_degrees": heading if ship else None,
            "ship_source": plan.ship_source,
            "audio_source": plan.recording.digest if plan.recording else None,
            "ais_source": plan.ais_source,
        }


def _sample_heading_offset(anomaly: str, is_photograph: bool, rng: np.random.Generator) -> float:
    if anomaly != "kinematic":
        return rng.uniform(-LEEWAY_DEGREES, LEEWAY_DEGREES)
    degrees = KINEMATIC_DEGREES_PHOTOGRAPHED if is_photograph else KINEMATIC_DEGREES
    return float(rng.choice([-1, 1]) * rng.uniform(*degrees))


def _generate_ship_audio(plan: GroupPlan, rng: np.random.Generator) -> np.ndarray:
    if not plan.recording:
        return audio_synthesis.synthesize_ship_noise(plan.ship_type, rng)
    segment = plan.recording.read_random_segment(plan.cutoff_hz, rng)
    if not plan.mix_signature:
        return segment
    return audio_synthesis.mix_signals(
        audio_synthesis.synthesize_ship_noise(plan.ship_type, rng), segment, rng.uniform(-6, 3)
    )


def _complete_track(real_track: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    if real_track is None:
        return tracks.simulate_track(rng)
    return (
        real_track
        if tracks.has_history(real_track)
        else tracks.simulate_track(rng, last_report=real_track[-1])
    )
