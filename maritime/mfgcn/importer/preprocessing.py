"""Cleaning, shore sensor matching and labeling of the logs of `--ais` or `--test-ais`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tidetune.core.errors import InputError
from tidetune.core.utils.progress import ProgressCallback
from tidetune.maritime.ais import AisLog
from tidetune.maritime.io.parallel import map_parallel
from tidetune.maritime.mfgcn.data.sensors import STALENESS
from tidetune.maritime.mfgcn.data.tracks import Timeline, Tracks, clean_tracks, compute_map_center
from tidetune.maritime.mfgcn.features.shore_sensors import ShoreSensors, extract_lidar_heights
from tidetune.maritime.mfgcn.importer.segmentation import LabeledTraffic
from tidetune.maritime.mfgcn.labels.chart_rules import build_chart_rules
from tidetune.maritime.mfgcn.labels.close_quarters import build_close_quarters_rule
from tidetune.maritime.mfgcn.labels.event_rules import build_event_rules, match_events
from tidetune.maritime.mfgcn.labels.rules import Horizon, Rule, label_slot
from tidetune.maritime.sensors.events import Event


@dataclass(frozen=True)
class CleanLog:
    option: str
    center: tuple[float, float]
    tracks: Tracks
    names: list[str]
    dropped: Counter[str]
    notes: list[str]


def clean_log(
    log: AisLog, center: tuple[float, float] | None, option: str, on_progress: ProgressCallback
) -> CleanLog:
    if log.overlap:
        raise InputError(
            f"In {option}, {' and '.join(log.overlap)} have relative times that overlap, so their "
            "ships would be in false encounters. Add each recording's start to its times, or give "
            "absolute times with --column time=NAME. If they share one clock, give every row the "
            "same value in a column named recording."
        )
    center = center or compute_map_center(log.positions)
    tracks, names, cleaning_drops = clean_tracks(log.positions, center, on_progress)
    dropped = Counter(log.dropped) + cleaning_drops
    reasons = "; ".join(f"{count:,} {reason}" for reason, count in dropped.most_common())
    gaps = tracks.compute_report_gaps()
    if not (tracks.moving & np.isfinite(gaps)).any():
        raise InputError(
            f"{option} has no usable track: of its {len(names):,} vessels, none has two fixes and "
            f"makes over 1 kn. Dropped: {reasons or 'nothing'}. Use a log that tracks moving "
            "ships for several minutes."
        )
    long_gap_count = (tracks.moving & np.isfinite(gaps) & (gaps > STALENESS["ais"])).sum()
    notes = [
        f"{option}: kept {len(tracks):,} fixes of {np.isinf(gaps).sum():,} vessels. "
        f"Dropped: {reasons or 'nothing'}.",
        f"{option}: moving ships had {long_gap_count:,} gaps over {STALENESS['ais']:.0f} s. "
        "Gaps are not interpolated, and their instants are excluded.",
    ]
    return CleanLog(option, center, tracks, names, dropped, [*log.notes, *notes])


def label_log(
    log: CleanLog,
    shore: ShoreSensors,
    events: Sequence[Event],
    horizon: Horizon,
    on_progress: ProgressCallback,
) -> tuple[LabeledTraffic, list[Rule]]:
    """Label `log`. Non-empty `events` replace all built-in rules."""
    timeline = Timeline(log.tracks)
    detections = shore.detect_ships(timeline, log.option, log.notes, on_progress)
    rules = build_event_rules(events, log.names, horizon)
    if not events:
        if shore.chart:
            rules = build_chart_rules(
                shore.chart, log.tracks, extract_lidar_heights(detections), shore.get_level, horizon
            )
        rules.append(build_close_quarters_rule(horizon))
    slots = timeline.list_slots().tolist()
    labels = map_parallel(
        lambda slot: label_slot(timeline, slot, rules, horizon), slots, "Labeling", on_progress
    )
    return LabeledTraffic(
        timeline, log.names, detections, dict(zip(slots, labels, strict=True))
    ), rules


def report_unused_events(
    events: Sequence[Event], logs: Sequence[CleanLog], horizon: Horizon, notes: list[str]
) -> None:
    used = np.any([match_events(events, log.tracks, log.names, horizon) for log in logs], axis=0)
    if used.all():
        return
    first_unused = events[int(used.argmin())]
    message = (
        f"{(~used).sum():,} of {len(events):,} events label no instant: no AIS log has their "
        f"ship moving just before. The first is that of {first_unused.vessel} at "
        f"{np.datetime64(int(first_unused.start), 's')} UTC."
    )
    if not used.any():
        raise InputError(f"--labels: {message} Check the vessels' ids and the time zones.")
    notes.append(f"--labels: {message}")
