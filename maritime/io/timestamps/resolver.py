"""Resolve a log's timestamps to UTC, inferring time zone and date order from all its rows."""

from dataclasses import dataclass
from datetime import tzinfo

import numpy as np
import pyarrow as pa

from tidetune.core.errors import InputError
from tidetune.maritime.io.buffers import ColumnBuffer
from tidetune.maritime.io.cells import to_mask
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.timestamps.parser import parse_timestamps
from tidetune.maritime.io.timestamps.time_zones import parse_zone, to_utc

DATE_ORDERS = ("dmy", "mdy")
_YEAR_2100 = 4_102_444_800
_SERIAL_DATE_RANGE = (36_526, 55_000)  # the years 2000 to 2050 as spreadsheet serial dates


@dataclass(frozen=True)
class TimeOptions:
    zone: tzinfo | None
    date_order: str | None
    require_zone: bool = True

    @classmethod
    def from_strings(
        cls, timezone: str | None, date_order: str | None, require_zone: bool = True
    ) -> TimeOptions:
        if date_order not in (None, *DATE_ORDERS):
            raise InputError(f"--date-order {date_order} is invalid. Give dmy or mdy.")
        return cls(parse_zone(timezone) if timezone else None, date_order, require_zone)


@dataclass(frozen=True)
class SourceConventions:
    """Conventions that a log's publisher or header defines and its rows do not encode."""

    utc: bool = False
    dated: bool = False  # timestamps are dates, so small numbers are not relative seconds
    date_order: str | None = None
    wrapped_courses: bool = False


def is_plausible(seconds: np.ndarray) -> np.ndarray:
    return (seconds > 0) & (seconds <= _YEAR_2100)


def quote_cell(cell: pa.Scalar) -> str:
    return repr(str(cell)[:40])


def build_time_zone_error(name: str, example: str) -> InputError:
    return InputError(
        f"The times in {name}, such as {example}, have no time zone or UTC offset. Give the zone "
        "in which they were recorded, e.g. --timezone Europe/Paris or --timezone UTC."
    )


def build_date_order_error(name: str, example: str) -> InputError:
    return InputError(
        f"The dates in {name}, such as {example}, could have the day or the month first. "
        "Give --date-order dmy or mdy, or write them as YYYY-MM-DD."
    )


class TimestampResolver:
    def __init__(
        self,
        name: str,
        options: TimeOptions,
        conventions: SourceConventions,
        row_label: str = "positions",
        field_name: str = "time",
    ) -> None:
        self._row_label, self._field_name = row_label, field_name
        self._name, self._options, self._conventions = name, options, conventions
        self._candidates = {order: ColumnBuffer() for order in DATE_ORDERS}
        self._is_utc, self._is_relative = ColumnBuffer("b"), ColumnBuffer("b")
        self._examples: dict[str, str] = {}
        self._invalid_count = 0
        self._has_time_of_day = self.has_relative_times = False

    def add_cells(self, cells: pa.Array) -> None:
        timestamps = parse_timestamps(cells)
        valid_dmy, valid_mdy = (
            np.isfinite(timestamps.day_first),
            np.isfinite(timestamps.month_first),
        )
        is_invalid = ~valid_dmy & ~valid_mdy & to_mask(cells.is_valid())
        is_ambiguous = valid_dmy & valid_mdy & (timestamps.day_first != timestamps.month_first)
        for kind, mask in {
            "any": valid_dmy | valid_mdy,
            "unreadable": is_invalid,
            "local": (valid_dmy | valid_mdy) & ~timestamps.is_utc,
            "dmy": valid_dmy & ~valid_mdy,
            "mdy": valid_mdy & ~valid_dmy,
            "either": is_ambiguous & ~timestamps.is_dotted,
        }.items():
            if kind not in self._examples and mask.any():
                self._examples[kind] = quote_cell(cells[int(mask.argmax())])
        self._invalid_count += int(is_invalid.sum())
        self._has_time_of_day |= bool(((valid_dmy | valid_mdy) & ~timestamps.is_date_only).any())
        self._candidates["dmy"].extend(timestamps.day_first)
        self._candidates["mdy"].extend(timestamps.month_first)
        self._is_utc.extend(timestamps.is_utc)
        self._is_relative.extend(timestamps.is_relative)

    def resolve_utc(
        self, vessel: np.ndarray | None, count_mask: np.ndarray, diagnostics: Diagnostics
    ) -> np.ndarray:
        """Return epoch seconds for all added rows. NaN rows in `count_mask` count as dropped."""
        time = self._candidates[self._infer_date_order()].to_numpy()
        self._check_parsed(int(np.isfinite(time).sum()))
        is_relative = self._is_relative.to_numpy().view(bool)
        if 2 * is_relative.sum() > np.isfinite(time).sum():
            self._check_relative_times(time[is_relative], diagnostics)
            time[~is_relative], self.has_relative_times = np.nan, True
        else:
            time[is_relative | ~is_plausible(time)] = np.nan
        has_time = np.isfinite(time)
        diagnostics.count_dropped(
            f"{self._row_label} without a readable time", (count_mask & ~has_time).sum()
        )

        is_local = has_time & ~self._is_utc.to_numpy().view(bool)
        if is_local.any() and not self._conventions.utc:
            if self._options.zone:
                series = None if vessel is None else vessel[is_local]
                time[is_local] = to_utc(time[is_local], series, self._options.zone)
                is_unresolved = count_mask & is_local & np.isnan(time)
                diagnostics.count_dropped(
                    "times that a clock change skips or leaves in doubt", is_unresolved.sum()
                )
            elif self._options.require_zone:
                raise build_time_zone_error(self._name, self._examples["local"])
        return time

    def _infer_date_order(self) -> str:
        examples = self._examples
        observed_orders = [order for order in DATE_ORDERS if order in examples]
        if len(observed_orders) == 2:
            raise InputError(
                f"{self._name} has dates with the day first, such as {examples['dmy']}, and with "
                f"the month first, such as {examples['mdy']}. Write them all as YYYY-MM-DD."
            )
        requested_order = self._options.date_order
        if observed_orders and requested_order and observed_orders != [requested_order]:
            raise InputError(
                f"{self._name} has the date {examples[observed_orders[0]]}, which contradicts "
                f"--date-order {requested_order}. Correct the date or the option."
            )
        order = (
            observed_orders[0]
            if observed_orders
            else requested_order or self._conventions.date_order
        )
        if order is None and "either" in examples:
            raise build_date_order_error(self._name, examples["either"])
        return order or "dmy"

    def _check_parsed(self, valid_count: int) -> None:
        if self._invalid_count > valid_count:
            raise InputError(
                f"The times in {self._name}, such as {self._examples['unreadable']}, cannot be "
                "parsed. Write them as YYYY-MM-DD HH:MM:SS or as epoch seconds, or select the "
                f"column with --column {self._field_name}=NAME."
            )
        if not valid_count:
            raise InputError(
                f"{self._name} has no timestamps, so its {self._row_label} cannot be ordered. "
                "Give a file that records the date and time of each."
            )
        if not self._has_time_of_day:
            raise InputError(
                f"The times in {self._name}, such as {self._examples['any']}, are dates with no "
                f"time of day. Name the column that has it with --column {self._field_name}=NAME."
            )

    def _check_relative_times(self, seconds: np.ndarray, diagnostics: Diagnostics) -> None:
        low, high = _SERIAL_DATE_RANGE
        in_range = low <= seconds.min() and seconds.max() <= high
        if self._conventions.dated or (in_range and np.ptp(seconds) <= 366):
            raise InputError(
                f"The times in {self._name}, such as {self._examples['any']}, are plain numbers, "
                "possibly spreadsheet serial dates. Write them as YYYY-MM-DD HH:MM:SS."
            )
        diagnostics.add_note(
            f"The times in {self._name} are not dates. They are read as relative seconds, "
            "shown as starting on 1970-01-01."
        )
