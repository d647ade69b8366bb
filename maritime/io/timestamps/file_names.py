"""Parse timestamps from the file names of scans and recordings."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from tidetune.core.errors import InputError
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.timestamps.resolver import (
    SourceConventions,
    TimeOptions,
    TimestampResolver,
)

_DATETIME_PATTERN = re.compile(
    r"(?<!\d)((?:19|20)\d\d)[-_.]?([01]\d)[-_.]?([0-3]\d)[T_ -]?([0-2]\d)[-_.:h]?([0-5]\d)[-_.:m]?"
    r"([0-6]\d)(?:(?:[.,]|[-_](?=\d{3}(?:\d{3})?(?!\d))|(?=\d{3}))(\d+))?(Z|\+\d\d:?\d\d)?(?!\d)"
)
_EPOCH_PATTERN = re.compile(r"(?<![\d.])1\d{9}(?:\d{3}){0,3}(?:\.\d+)?(?!\d)")


def extract_timestamp(path: Path) -> str | None:
    if match := _DATETIME_PATTERN.search(path.stem):
        return "{}-{}-{}T{}:{}:{}.".format(*match.groups()) + (match[7] or "0") + (match[8] or "")
    return match[0] if (match := _EPOCH_PATTERN.search(path.stem)) else None


def parse_file_timestamps(paths: Sequence[Path], options: TimeOptions) -> np.ndarray:
    """Return UTC epoch seconds from the names of `paths`; mtime is not the recording time."""
    timestamps = [extract_timestamp(path) for path in paths]
    times = np.full(len(paths), np.nan)
    if None not in timestamps:
        resolver = TimestampResolver(
            f"the names of files like {paths[0]}", options, SourceConventions(), "files"
        )
        resolver.add_cells(pa.array(timestamps))
        times = resolver.resolve_utc(
            np.zeros(len(paths), int), np.ones(len(paths), bool), Diagnostics()
        )
    if np.isnan(times).any():
        path = paths[
            timestamps.index(None) if None in timestamps else int(np.isnan(times).argmax())
        ]
        raise InputError(
            f"The name of {path} has no timestamp, or has one that is ambiguous at a "
            "daylight saving transition. Add the UTC time, e.g. 20240304T091530.250Z, or "
            "epoch seconds."
        )
    return times
