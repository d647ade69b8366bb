"""Replay speed of `tidetune watch`, and its memory growth over a multi-day log.

`ours` is the first log's duration divided by the command's run time, including start-up, with
`--all`. The stock tools have no equivalent. Unless `model` is set, the model has the paper's
hyperparameters and is trained on the first log for one epoch.

    python -m benchmarks streaming --set 'logs=seine/*.log.gz' --set timezone=Europe/Paris
"""

import glob
import math
import re
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from benchmarks.harness.process_profiler import ProcessProfile, profile_module
from benchmarks.harness.result import Result, log_progress
from tests.maritime.mfgcn.helpers import MIDNIGHT
from tests.maritime.nmea_fixtures import encode_tag_blocks, generate_river_feed, train_and_export
from tidetune.maritime.ais import read_ais
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.streams import open_stream
from tidetune.maritime.io.timestamps.parser import SECONDS_PER_DAY
from tidetune.maritime.mfgcn.importer.ais_import import import_ais

_DATE_PATTERN = re.compile(r"^\d{4}-\d\d-\d\d", re.MULTILINE)


@dataclass(frozen=True)
class Size:
    days: int
    repeats: int
    """Replays of the first log. The multi-day replay runs once."""
    hours: float = 24
    """Duration of each generated daily log."""
    logs: str = ""
    """A glob of daily NMEA logs whose names sort by time. If there are fewer than `days`, and
    their lines start with YYYY-MM-DD, they are repeated with shifted dates.
    """
    timezone: str = ""
    model: str = ""
    """An export directory."""


SIZES = {"tiny": Size(2, 1, hours=3), "reduced": Size(10, 3), "full": Size(30, 5)}


def run_benchmark(size: Size, directory: Path) -> Result:
    logs = _find_logs(size.logs) if size.logs else _generate_logs(size, directory)
    positions = read_ais(logs[0], timezone=size.timezone or None).positions
    seconds = pc.max(positions["time"]).as_py() - pc.min(positions["time"]).as_py()
    model = (
        Path(size.model).resolve() if size.model else _train_and_export(logs[0], size, directory)
    )
    combined_log = _concatenate_logs(logs, size.days, directory / "all-days.log")

    def replay_log(log: Path) -> ProcessProfile:
        log_progress(f"Replaying {log.name}")
        timezone_option = ("--timezone", size.timezone) if size.timezone else ()
        return profile_module("tidetune", "watch", model, log, "--all", *timezone_option)

    daily_runs, full_run = (
        [replay_log(logs[0]) for _ in range(size.repeats)],
        replay_log(combined_log),
    )
    memory = [sample.megabytes for sample in full_run.samples]
    details = {
        "first_day": {"positions": len(positions), "hours": seconds / 3600},
        "replays": [
            *(_summarize_usage(1, run) for run in daily_runs),
            _summarize_usage(size.days, full_run),
        ],
        "megabytes_by_fifth": [max(fifth) for fifth in np.array_split(memory, 5) if len(fifth)],
        "megabytes_added": full_run.peak_megabytes - max(run.peak_megabytes for run in daily_runs),
    }
    speeds = [seconds / run.seconds for run in daily_runs]
    return Result("times real time", True, speeds, [], details=details)


def _summarize_usage(days: int, profile: ProcessProfile) -> dict[str, float]:
    return {
        "days": days,
        "seconds": profile.seconds,
        "cpu_seconds": max(sample.cpu_seconds for sample in profile.samples),
        "peak_megabytes": profile.peak_megabytes,
    }


def _find_logs(pattern: str) -> list[Path]:
    if not (names := sorted(glob.glob(pattern))):
        raise SystemExit(f"No file matches {pattern}. Set logs to a glob such as 'seine/*.gz'.")
    return [Path(name).resolve() for name in names]


def _generate_logs(size: Size, directory: Path) -> list[Path]:
    """Every vessel is unique, so a failure to evict vessel state appears as memory growth."""
    logs = [directory / f"day-{day + 1}.log" for day in range(size.days)]
    for day, log in enumerate(logs):
        log_progress(f"Generating {log.name}")
        log.write_bytes(
            encode_tag_blocks(
                generate_river_feed(
                    size.hours * 3600, day, MIDNIGHT + day * SECONDS_PER_DAY, interval=600
                )
            )
        )
    return logs


def _train_and_export(log: Path, size: Size, directory: Path) -> Path:
    log_progress("Training a model")
    return train_and_export(
        import_ais(directory / "data", [log], timezone=size.timezone or None), directory
    )


def _concatenate_logs(logs: list[Path], days: int, path: Path) -> Path:
    """Keep timestamps increasing: a backward jump would reset the state of `tidetune watch`."""
    texts = ["\n".join(open_stream(log).iter_text_blocks(Diagnostics())) for log in logs[:days]]
    if days > len(texts):
        if not all(dates := [_DATE_PATTERN.findall(text) for text in texts]):
            raise SystemExit(f"Logs without leading dates cannot repeat. Provide {days} logs.")
        span = date.fromisoformat(dates[-1][-1]) - date.fromisoformat(dates[0][0]) + timedelta(1)
        cycles = range(math.ceil(days / len(texts)))
        texts = [_shift_dates(text, span * cycle) for cycle in cycles for text in texts][:days]
    path.write_text("\n".join(texts), "utf-8")
    return path


def _shift_dates(text: str, offset: timedelta) -> str:
    return _DATE_PATTERN.sub(lambda match: str(date.fromisoformat(match[0]) + offset), text)
