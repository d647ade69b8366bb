"""Labels for each moving ship, computed per time slot from one rule per task."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from tidetune.maritime.mfgcn.data.grid import Grid
from tidetune.maritime.mfgcn.data.segments import DURATION, GRID, LABEL_GRID, LABEL_TIMES
from tidetune.maritime.mfgcn.data.sensors import STALENESS
from tidetune.maritime.mfgcn.data.tracks import Timeline

Horizon = tuple[int, int]
_SCORED = LABEL_TIMES % GRID == 0


@dataclass(frozen=True)
class Rule:
    task: str
    compute_margins: Callable[[Grid, np.ndarray], np.ndarray]
    """Maps a grid and a ship mask to [ship, instant] margins. Negative is abnormal."""
    step: int
    """Sampling interval within the horizon, in seconds."""
    description: str


@dataclass(frozen=True)
class SlotLabels:
    vessels: np.ndarray
    labeled: np.ndarray
    """[vessel, instant]: true where the vessel has a fresh fix and is moving."""
    margins: np.ndarray
    waits: np.ndarray
    """`margins` and `waits` are [labeled instant, task], sorted by vessel and then time."""

    @property
    def scored(self) -> np.ndarray:
        """Mask of the labeled instants that lie on the scoring grid, `GRID`."""
        return np.broadcast_to(_SCORED, self.labeled.shape)[self.labeled]

    def count_instants(self) -> np.ndarray:
        """Return the count of scored instants, followed by the abnormal count per task."""
        scored = self.scored
        return np.array([scored.sum(), *(self.margins[scored] < 0).sum(axis=0)])


def label_slot(
    timeline: Timeline, slot: int, rules: Iterable[Rule], horizon: Horizon
) -> SlotLabels:
    start = slot * DURATION
    end = start + DURATION + horizon[1]
    grid = Grid.from_tracks(timeline.slice_time(start - STALENESS["ais"], end), start, end)
    moving = grid.moving[:, : len(LABEL_TIMES)]
    own = moving.max(axis=1)
    labeled = moving[own]
    rule_labels = [
        _scan_horizon(rule.compute_margins(grid, own), horizon, rule.step) for rule in rules
    ]
    margins, waits = (
        np.stack([values[labeled] for values in part], 1) for part in zip(*rule_labels, strict=True)
    )
    # A busy day has tens of millions of instants, and float16 represents every wait exactly.
    return SlotLabels(
        grid.vessels[own], labeled, margins.astype(np.float32), waits.astype(np.float16)
    )


def _scan_horizon(
    margins: np.ndarray, horizon: Horizon, step: int
) -> tuple[np.ndarray, np.ndarray]:
    margin = np.full((len(margins), len(LABEL_TIMES)), np.inf)
    wait = np.full(margin.shape, np.nan, np.float32)
    for offset in range(horizon[1], horizon[0] - 1, -step):
        shifted = margins[:, offset // LABEL_GRID :][:, : len(LABEL_TIMES)]
        np.minimum(margin, shifted, out=margin)
        wait[shifted < 0] = offset
    return margin, wait
