"""Conversion of AIS fixes to the channels that a segment stores."""

import numpy as np

from tidetune.maritime.mfgcn.data.sensors import PATH_POINTS, PATH_TIMES, stack_ais_channels
from tidetune.maritime.mfgcn.data.tracks import Tracks
from tidetune.maritime.mfgcn.features.lanes import LaneChart

_MAX_REPORT_GAP = 60.0


def compute_fix_features(tracks: Tracks) -> dict[str, np.ndarray]:
    """Return each fix's kinematic and size features, computed from the ship's own track."""
    reference, age = tracks.find_references()
    course_change = np.degrees(np.angle(tracks.velocity * tracks.velocity[reference].conj()))
    return {
        "speed": tracks.speed,
        "turn": np.where(tracks.moving & tracks.moving[reference], course_change, 0) / age,
        "acceleration": (tracks.speed - tracks.speed[reference]) / age,
        "report_gap": np.minimum(tracks.compute_report_gaps(), _MAX_REPORT_GAP),
        "length": tracks.length,
        "beam": tracks.beam,
    }


def compute_fix_values(
    tracks: Tracks, chart: LaneChart, selected: np.ndarray | None = None
) -> np.ndarray:
    """Return rows of `AIS_CHANNELS`. Fixes outside the `selected` mask serve only as history."""
    traits = compute_fix_features(tracks)
    if selected is not None:
        tracks, traits = tracks[selected], {name: trait[selected] for name, trait in traits.items()}
    path = tracks.velocity[:, None] * PATH_TIMES
    spread = np.full((len(tracks), PATH_POINTS), np.nan)
    moving = np.flatnonzero(tracks.moving)
    velocity = tracks.velocity[moving]
    lane, path[moving], spread[moving] = chart.predict_path(tracks.position[moving], velocity)
    lane_traits = {
        "lane_offset": lane.offset,
        "lane_drift": (velocity * lane.direction.conj()).imag,
        "lane_spread": lane.spread,
    }
    for name, values in lane_traits.items():
        traits[name] = np.full(len(tracks), np.nan)
        traits[name][moving[lane.known]] = values[lane.known]
    return stack_ais_channels(tracks.position, tracks.velocity, path, spread, traits)
