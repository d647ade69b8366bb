"""A segment's AIS tracks, rotated for plotting so that the own ship moves left to right."""

from dataclasses import dataclass

import numpy as np

from tidetune.maritime.mfgcn.data.segments import Arrays, unpack_keys
from tidetune.maritime.mfgcn.data.sensors import POSITION


@dataclass(frozen=True)
class Track:
    seconds: np.ndarray
    points: np.ndarray
    """Complex meters from the own ship's first fix: real toward its last fix, imaginary to port."""


def align_tracks(arrays: Arrays) -> list[Track]:
    """Return the own ship's track followed by the others, or [] if the own ship has no fix."""
    if not len(arrays.get("ais_keys", ())):
        return []
    tracks = []
    for name in ("ais", "traffic"):
        ship, milliseconds = unpack_keys(arrays[f"{name}_keys"])
        points = arrays[f"{name}_values"][:, POSITION] @ [1, 1j]
        tracks += [
            Track(milliseconds[ship == n] / 1000, points[ship == n]) for n in np.unique(ship)
        ]
    first, last = tracks[0].points[[0, -1]]
    rotation = np.exp(-1j * np.angle(last - first))
    return [Track(track.seconds, (track.points - first) * rotation) for track in tracks]
