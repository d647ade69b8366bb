"""Resolve a stream's timestamps to UTC incrementally, without lookahead."""

from collections import Counter

import numpy as np
import pyarrow as pa

from tidetune.core.errors import InputError
from tidetune.maritime.io.cells import to_mask
from tidetune.maritime.io.timestamps.parser import ParsedTimestamps, parse_text_timestamps
from tidetune.maritime.io.timestamps.resolver import (
    TimeOptions,
    build_date_order_error,
    build_time_zone_error,
    is_plausible,
    quote_cell,
)
from tidetune.maritime.io.timestamps.time_zones import LocalTimeConverter

_DETECTION_ROWS = 20
"""Consecutive rows required to classify a stream's timestamp format; fewer may be noise."""


class StreamTimestampResolver:
    """Assigns arrival times only in a live stream, after `_DETECTION_ROWS` untimestamped rows."""

    def __init__(self, name: str, options: TimeOptions, is_live: bool) -> None:
        self._name, self._date_order, self._is_live = (name, options.date_order, is_live)
        self._converter = LocalTimeConverter(options.zone) if options.zone else None
        self._rows_since_timestamp = _DETECTION_ROWS
        self._has_valid_timestamp = self.has_used_arrival_time = False
        self._errors: list[tuple[str, str]] = []

    @property
    def uses_arrival_time(self) -> bool:
        return self._is_live and self._rows_since_timestamp >= _DETECTION_ROWS

    def resolve_utc(self, cells: pa.Array, arrival_time: float, declares_utc: bool) -> np.ndarray:
        """Return epoch seconds or NaN per cell. Raise if all leading timestamps are invalid."""
        timestamps, is_missing = parse_text_timestamps(cells), to_mask(cells.is_null())
        time, is_ambiguous = self._apply_date_order(timestamps)
        time[timestamps.is_relative | timestamps.is_date_only | ~is_plausible(time)] = np.nan
        is_local = np.isfinite(time) & ~timestamps.is_utc & (not declares_utc)
        time[is_local] = self._converter.to_utc(time[is_local]) if self._converter else np.nan
        if not self._has_valid_timestamp:
            lacks_zone = is_local & (self._converter is None)
            error_kinds = np.select(
                [is_missing, is_ambiguous, lacks_zone], ["missing", "order", "zone"], "format"
            )
            self._check_leading_rows(cells, np.isfinite(time), error_kinds)
        use_arrival = self._compute_arrival_mask(is_missing)
        time[use_arrival] = arrival_time
        self.has_used_arrival_time |= bool(use_arrival.any())
        return time

    def finish_stream(self) -> None:
        if self._errors and not self._has_valid_timestamp and not self.uses_arrival_time:
            raise self._build_error()

    def _apply_date_order(self, timestamps: ParsedTimestamps) -> tuple[np.ndarray, np.ndarray]:
        """Return the times, and a mask of those set to NaN because the date order is unknown."""
        as_dmy, as_mdy = timestamps.day_first, timestamps.month_first
        is_unambiguous = np.isfinite(as_dmy) != np.isfinite(as_mdy)
        undecided = np.full(len(as_dmy), self._date_order is None)
        if self._date_order is None and is_unambiguous.any():
            first = is_unambiguous.argmax()
            self._date_order = "dmy" if np.isfinite(as_dmy[first]) else "mdy"
            undecided[first:] = False
        time = np.where(undecided | (self._date_order != "mdy"), as_dmy, as_mdy)
        is_ambiguous = undecided & np.isfinite(as_dmy) & (as_dmy != as_mdy) & ~timestamps.is_dotted
        time[is_ambiguous] = np.nan
        return time, is_ambiguous

    def _compute_arrival_mask(self, is_missing: np.ndarray) -> np.ndarray:
        rows = np.arange(1, len(is_missing) + 1)
        run_lengths = rows - np.maximum.accumulate(
            np.where(is_missing, -self._rows_since_timestamp, rows)
        )
        self._rows_since_timestamp = (
            int(run_lengths[-1]) if len(run_lengths) else self._rows_since_timestamp
        )
        return self._is_live & (run_lengths >= _DETECTION_ROWS)

    def _check_leading_rows(
        self, cells: pa.Array, valid_mask: np.ndarray, error_kinds: np.ndarray
    ) -> None:
        for cell, is_valid, error_kind in zip(cells, valid_mask, error_kinds, strict=True):
            if is_valid:
                self._has_valid_timestamp = True
                return
            if error_kind == "missing" and self._is_live:
                self._errors.clear()
                continue
            self._errors.append((error_kind, quote_cell(cell)))
            # Tolerate missing timestamps: a recording may start before the receiver's clock syncs.
            if sum(kind != "missing" for kind, _ in self._errors) == _DETECTION_ROWS:
                raise self._build_error()
            del self._errors[: -2 * _DETECTION_ROWS]

    def _build_error(self) -> InputError:
        ((most_common, _),) = Counter(error_kind for error_kind, _ in self._errors).most_common(1)
        example = next(example for error_kind, example in self._errors if error_kind == most_common)
        return {
            "zone": build_time_zone_error(self._name, example),
            "order": build_date_order_error(self._name, example),
            "format": InputError(
                f"The times in {self._name}, such as {example}, cannot be parsed. Write them as "
                "YYYY-MM-DD HH:MM:SS or as epoch seconds, and check any --date-order."
            ),
            "missing": InputError(
                f"{self._name} is a recording with no timestamps, and arrival times apply only "
                "to a live feed. Record a timestamp with each sentence, or pipe in the live feed."
            ),
        }[most_common]
