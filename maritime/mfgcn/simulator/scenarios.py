"""Scene sampling. A scene may target a hazard, but its label depends only on the outcome."""

import numpy as np

from tidetune.maritime.mfgcn.simulator.traffic import (
    HEADING,
    LEADER,
    ONCOMING,
    OWN,
    SECOND_ONCOMING,
    Fleet,
)
from tidetune.maritime.mfgcn.simulator.waterway import Waterway

SCENARIOS = {
    "deviation": ("stray",),
    "bridge": ("pier", "too_tall"),
    "collision": ("wrong_side", "oncoming_wrong_side", "rear_end"),
}
"""The scenarios that cause each hazard."""
NEAR_MISS_FRACTION = 0.4
"""The fraction of normal scenes that start as one of `SCENARIOS` and avoid the hazard."""

_OVERSHOOT = 4.0
"""Meters by which a lapse overshoots the hazard, so that steering noise rarely avoids it."""
_RESPONSE_LAG = 15.0
"""Lag in seconds between the helmsman's drifting target line and the hull."""


def sample_scenes(rng: np.random.Generator, target_classes: list[str]) -> tuple[Waterway, Fleet]:
    """Sample one scene per target class: a key of `SCENARIOS`, or any other string for normal."""
    abnormal = np.isin(target_classes, list(SCENARIOS))
    hazards = [
        target if target in SCENARIOS else str(rng.choice(list(SCENARIOS)))
        for target in target_classes
    ]
    scenario = np.array(
        [SCENARIOS[hazard][rng.integers(len(SCENARIOS[hazard]))] for hazard in hazards]
    )
    scenario[~abnormal & (rng.random(len(target_classes)) > NEAR_MISS_FRACTION)] = ""
    event_time = rng.uniform(80, 300, len(target_classes))
    fleet = _sample_fleet(rng, scenario, event_time)

    # Every scene has a bridge and encounters, so that neither alone predicts the label.
    at_bridge = np.isin(scenario, SCENARIOS["bridge"])
    bridge_time = np.where(at_bridge, event_time, rng.uniform(-100, 550, len(target_classes)))
    waterway = Waterway.sample_batch(rng, (fleet.cruise_speed[:, OWN] * bridge_time)[:, None])
    _set_height(rng, waterway, fleet, scenario == "too_tall", abnormal)
    _set_lapses(rng, waterway, fleet, scenario, abnormal, event_time)
    return waterway, fleet


def _sample_fleet(rng: np.random.Generator, scenario: np.ndarray, event_time: np.ndarray) -> Fleet:
    count, shape = len(scenario), (len(scenario), len(HEADING))
    head_on, rear_end = np.char.endswith(scenario, "wrong_side"), scenario == "rear_end"
    present = rng.random(shape) < [1, 0.7, 0.35, 0.4]
    present[:, ONCOMING] |= head_on
    present[:, LEADER] = (present[:, LEADER] | rear_end) & ~head_on
    length = rng.uniform(40, 100, shape)
    cruise_speed = rng.uniform(2.8, 4.6, shape)
    cruise_speed[:, LEADER] = cruise_speed[:, OWN] - rng.uniform(0.7, 1.5, count)

    encounter_time = rng.uniform(-30, 400, shape)
    encounter_time[head_on, ONCOMING] = event_time[head_on]
    encounter_time[:, SECOND_ONCOMING] = encounter_time[:, ONCOMING] + rng.uniform(70, 200, count)
    encounter_time[:, LEADER] = np.where(rear_end, event_time, rng.uniform(80, 450, count))
    start = (cruise_speed[:, [OWN]] - HEADING * cruise_speed) * encounter_time
    start[:, LEADER] += (length[:, OWN] + length[:, LEADER]) / 2
    return Fleet(
        present=present,
        length=length,
        beam=4 + length * rng.uniform(0.06, 0.09, shape),
        height=rng.uniform(4, 6, shape),
        start_position=start,
        cruise_speed=cruise_speed,
        lane_fraction=-HEADING * rng.uniform(0.36, 0.54, shape),
        overtakes=(rng.random(shape) < 0.5) & ~rear_end[:, None],
        lapse_start=np.zeros(shape),
        lapse_end=np.zeros(shape),
        lapse_drift=np.zeros(shape),
        lowering_distance=np.full(shape, -np.inf),
    )


def _set_height(
    rng: np.random.Generator,
    waterway: Waterway,
    fleet: Fleet,
    tall: np.ndarray,
    abnormal: np.ndarray,
) -> None:
    """Set the air draft. Unless `abnormal`, a `tall` ship just clears or lowers its wheelhouse."""
    count = len(tall)
    lowers_wheelhouse = tall & ~abnormal & (rng.random(count) < 0.5)
    clearance = np.where(tall, rng.uniform(0.05, 0.6, count), rng.uniform(0.4, 2.5, count))
    clearance = np.where(
        tall & (abnormal | lowers_wheelhouse), -rng.uniform(0.05, 1, count), clearance
    )
    fleet.height[:, OWN] = (waterway.deck - waterway.level)[:, 0] - clearance
    fleet.lowering_distance[lowers_wheelhouse, OWN] = rng.uniform(180, 450, count)[
        lowers_wheelhouse
    ]


def _set_lapses(
    rng: np.random.Generator,
    waterway: Waterway,
    fleet: Fleet,
    scenario: np.ndarray,
    abnormal: np.ndarray,
    event_time: np.ndarray,
) -> None:
    """Schedule each lapse to reach its hazard at `event_time`. In a near miss it ends earlier."""
    count = len(scenario)
    event_position = (fleet.cruise_speed[:, OWN] * event_time)[:, None]
    lanes = waterway.get_lane_offset(event_position, fleet.lane_fraction)
    own_lane, half_beam = lanes[:, OWN], fleet.beam[:, OWN] / 2
    lane_separation = lanes[:, ONCOMING] - own_lane
    shifts = {
        "stray": (
            OWN,
            half_beam - waterway.get_half_width(event_position)[:, 0] - own_lane - _OVERSHOOT,
        ),
        "pier": (
            OWN,
            half_beam + (waterway.span_center - waterway.half_span)[:, 0] - own_lane - _OVERSHOOT,
        ),
        "wrong_side": (OWN, lane_separation),
        "oncoming_wrong_side": (ONCOMING, -lane_separation),
        "rear_end": (OWN, np.zeros(count)),
    }
    for name, (ship, shift) in shifts.items():
        mask = scenario == name
        seconds = rng.uniform(70, 130, count)
        duration_factor = np.where(
            abnormal, rng.uniform(1.05, 1.2, count), rng.uniform(0.3, 0.7, count)
        )
        start = event_time - _RESPONSE_LAG - seconds
        fleet.lapse_start[mask, ship] = start[mask]
        fleet.lapse_end[mask, ship] = (start + _RESPONSE_LAG + duration_factor * seconds)[mask]
        fleet.lapse_drift[mask, ship] = (shift / seconds)[mask]
