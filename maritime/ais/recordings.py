"""Detect recordings whose relative times overlap, although each has its own time origin."""

from itertools import pairwise

import numpy as np
import pyarrow as pa


class RecordingSpans:
    """Tracks each recording's time range. A row's recording is its `recording` cell or its file."""

    def __init__(self) -> None:
        self._spans: dict[str, tuple[float, float]] = {}

    def add_source(self, name: str, times: np.ndarray, recordings: list[pa.Array]) -> None:
        """`recordings` holds the chunks of the source's `recording` column, if it has one."""
        ids = pa.chunked_array(recordings or [pa.nulls(len(times), pa.string())])
        rows = pa.table({"id": ids, "time": times}).filter(np.isfinite(times))
        for span in rows.group_by("id").aggregate([("time", "min"), ("time", "max")]).to_pylist():
            key = name if span["id"] is None else f"recording {span['id']}"
            start, end = self._spans.get(key, (np.inf, -np.inf))
            self._spans[key] = min(start, span["time_min"]), max(end, span["time_max"])

    def find_overlap(self) -> tuple[str, str] | None:
        """Return the names of two recordings that overlap, if any do."""
        pairs = pairwise(sorted(self._spans, key=self._spans.__getitem__))
        return next(((a, b) for a, b in pairs if self._spans[b][0] < self._spans[a][1]), None)
