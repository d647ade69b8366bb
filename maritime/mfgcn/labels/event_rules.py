"""Rules from user-supplied events: an instant is abnormal if an event is within its horizon."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from tidetune.maritime.mfgcn.data.grid import Grid
from tidetune.maritime.mfgcn.data.segments import LABEL_GRID, MAX_MARGIN, MIN_MARGIN
from tidetune.maritime.mfgcn.data.sensors import STALENESS
from tidetune.maritime.mfgcn.data.series import Series
from tidetune.maritime.mfgcn.data.tracks import Tracks
from tidetune.maritime.mfgcn.labels.rules import Horizon, Rule
from tidetune.maritime.sensors.events import Event


def build_event_rules(
    events: Sequence[Event], names: Sequence[str], horizon: Horizon
) -> list[Rule]:
    rules = []
    for kind in sorted({event.kind for event in events}):
        spans = _build_spans([event for event in events if event.kind == kind], names)
        description = (
            f"Labels are user-supplied: an instant is {kind} when its ship has such an event "
            f"{horizon[0]} to {horizon[1]} s later. All other time counts as normal."
        )
        rules.append(
            Rule(
                kind,
                partial(_compute_margins, spans[np.isfinite(spans[:, 0])]),
                LABEL_GRID,
                description,
            )
        )
    return rules


def match_events(
    events: Sequence[Event], tracks: Tracks, names: Sequence[str], horizon: Horizon
) -> np.ndarray:
    """Return a mask of the `events` whose ship had a moving fix within `horizon` before them."""
    vessel, start, end = _build_spans(events, names).T
    moving = Series(tracks.vessel[tracks.moving], tracks.time[tracks.moving], np.empty(0))
    known, vessel = np.isfinite(vessel), np.nan_to_num(vessel)
    first_index = moving.count_before(vessel, start - horizon[1] - STALENESS["ais"])
    return known & (moving.count_before(vessel, end - horizon[0]) > first_index)


def _build_spans(events: Sequence[Event], names: Sequence[str]) -> np.ndarray:
    """Return [event, (vessel, start, end)]. Leading zeros in an MMSI are ignored."""
    indices = {name.casefold().lstrip("0"): index for index, name in enumerate(names)}
    indices |= {name: index for index, name in enumerate(names)}
    vessels = (
        indices.get(e.vessel, indices.get(e.vessel.casefold().lstrip("0"), np.nan)) for e in events
    )
    return np.array(
        [(vessel, e.start, e.end) for vessel, e in zip(vessels, events, strict=True)], float
    )


def _compute_margins(spans: np.ndarray, grid: Grid, ships: np.ndarray) -> np.ndarray:
    vessels = grid.vessels[ships]
    # Events have no measured clearance, so their margins are the loss's clamping bounds.
    margins = np.full((len(vessels), len(grid.times)), MAX_MARGIN)
    # Each grid time covers a bin of `LABEL_GRID` seconds, so that shorter events are not missed.
    bin_starts, bin_ends = grid.times - LABEL_GRID / 2, grid.times + LABEL_GRID / 2
    for vessel, start, end in spans[(spans[:, 1] < bin_ends[-1]) & (spans[:, 2] >= bin_starts[0])]:
        margins[np.ix_(vessels == vessel, (start < bin_ends) & (end >= bin_starts))] = MIN_MARGIN
    return margins
