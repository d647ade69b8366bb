"""One sensor's time series for many vessels, with slicing into segments."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tidetune.maritime.mfgcn.data.segments import DURATION, Ragged


@dataclass(frozen=True)
class Series:
    """Readings sorted by vessel and then time."""

    vessel: np.ndarray
    time: np.ndarray
    values: np.ndarray

    @cached_property
    def _keys(self) -> np.ndarray:
        return self.vessel + 1j * self.time  # complex numbers sort by their real part first

    def count_before(self, vessel: np.ndarray, time: np.ndarray) -> np.ndarray:
        """Return the number of readings that sort before each (`vessel`, `time`) pair."""
        return self._keys.searchsorted(vessel + 1j * time)

    def slice_segments(
        self, vessel: np.ndarray, start: np.ndarray, since: np.ndarray
    ) -> tuple[Ragged, Ragged]:
        """Return each vessel's times and values in [`since`, `start + DURATION`)."""
        first = self.count_before(vessel, since)
        counts = self.count_before(vessel, start + DURATION) - first
        rows = concat_ranges(first, counts)
        times = self.time[rows] - np.repeat(start, counts)
        return Ragged(times, counts), Ragged(self.values.take(rows, axis=0), counts)


def concat_ranges(first: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Concatenate `arange(first[i], first[i] + counts[i])` over all i."""
    return np.repeat(first - counts.cumsum() + counts, counts) + np.arange(counts.sum())
