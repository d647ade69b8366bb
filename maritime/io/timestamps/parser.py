"""Parse timestamps to seconds. `resolver.py` resolves time zone and date order ambiguity."""

from contextlib import suppress
from dataclasses import dataclass, fields

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tidetune.maritime.io.cells import is_numeric, normalize_text, parse_numbers, to_floats, to_mask

SECONDS_PER_DAY = 86_400
_MONTHS = pa.array(
    ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
)
_ZONE_NAMES = "Z|UTC|GMT|[A-Z]{1,3}[TZ]"
_TIME_OF_DAY = (
    r"(?:(?:[T_,;\s]+|\s+at\s+)(?P<hour>\d{1,2})[:.h-]?(?P<minute>\d\d)"
    r"(?:[:.-]?(?P<second>\d\d(?:[.,]\d+)?))?\s*(?:(?P<half>[AP])\.?M\.?)?"
    rf"\s*(?P<zone>{_ZONE_NAMES})?"
    r"\s*(?:(?P<sign>[-+])(?P<zone_hour>\d{1,2}):?(?P<zone_minute>\d\d)?)?)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_DATE_PATTERNS = (
    r"(?P<year>\d{4})[-/._](?P<month>\d{1,2}|[a-z]{3})[-/._](?P<day>\d{1,2})",
    rf"(?P<day>\d{{1,2}})/(?P<month>\d{{1,2}})(?P<mark>/){_YEAR}",
    # 24-03-04 could also be year-first, so two-digit years are rejected here.
    r"(?P<day>\d{1,2})-(?P<month>\d{1,2})(?P<mark>-)(?P<year>\d{4})",
    rf"(?P<day>\d{{1,2}})\.\s?(?P<month>\d{{1,2}})(?P<mark>\.)\s?{_YEAR}",
    rf"(?P<day>\d{{1,2}})(?:st|nd|rd|th)?[-/.\s]*(?P<month>[a-z]{{3}})[a-z]*[-/.,\s]*{_YEAR}",
    rf"(?P<month>[a-z]{{3}})[a-z]*\.?\s+(?P<day>\d{{1,2}})(?:st|nd|rd|th)?,?\s+{_YEAR}",
    r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)",
)
_COMPACT_PATTERN = r"^((?:19|20)\d{6})(?:(\d{4})(?:\.0+)?|(\d{6}(?:\.\d+)?))$"  # 20240304091530

# Matches a timestamp within the metadata that loggers write beside a sentence.
TIMESTAMP_PATTERN = (
    r"(?i)(?:^|[^\w.])(?P<stamp>"
    r"(?:\d{1,4}[-/. ]\w{1,9}[-/. ]\d{1,4}|[a-z]{3,9}\.? \d{1,2},? \d{4}|\d{8})"
    r"[T_,;\s]+\d{1,2}[:.-]?\d\d(?:[:.-]?\d\d(?:\.\d+|,\d{3}\b)?)?(?:\s*[AP]\.?M\b\.?)?"
    rf"(?:\s*(?:{_ZONE_NAMES})\b)?(?:\s?[-+]\d\d:?\d\d|[-+]\d\d?)?"
    r"|\d{10,19}(?:\.\d+)?)(?:$|\W)"
)


@dataclass
class ParsedTimestamps:
    """Seconds since 1970 in the source's time zone, NaN for an invalid timestamp."""

    day_first: np.ndarray
    month_first: np.ndarray  # equals `day_first` unless the date is ambiguous, as in 01/06/2018
    is_utc: np.ndarray
    is_relative: np.ndarray  # a number too small to be an epoch timestamp
    is_date_only: np.ndarray
    is_dotted: np.ndarray  # 01.06.2018 is day-first by convention

    @classmethod
    def from_seconds(cls, seconds: np.ndarray, is_utc: bool) -> ParsedTimestamps:
        all_false = np.zeros(len(seconds), bool)
        return cls(
            seconds,
            seconds.copy(),
            all_false | is_utc,
            all_false.copy(),
            all_false.copy(),
            all_false.copy(),
        )

    def take_rows(self, index: np.ndarray) -> ParsedTimestamps:
        return ParsedTimestamps(*(getattr(self, field.name)[index] for field in fields(self)))

    def set_rows(self, indices: np.ndarray, other: ParsedTimestamps) -> None:
        for field in fields(self):
            getattr(self, field.name)[indices] = getattr(other, field.name)


def parse_timestamps(cells: pa.Array) -> ParsedTimestamps:
    if pa.types.is_timestamp(cells.type):
        micros = cells.cast(pa.timestamp("us", cells.type.tz), safe=False).cast(pa.int64())
        return ParsedTimestamps.from_seconds(to_floats(micros) / 1e6, cells.type.tz is not None)
    if not is_numeric(cells):
        # Fast path: most columns use one standard format, which Arrow casts many times faster.
        first_cell = cells.drop_null()[:1]
        is_iso = to_mask(pc.match_substring(first_cell, ":")).any()
        for data_type in (
            (pa.timestamp("us"), pa.timestamp("us", "UTC")) if is_iso else (pa.float64(),)
        ):
            with suppress(pa.ArrowInvalid):
                first_cell.cast(data_type)
                return parse_timestamps(cells.cast(data_type))
    elif not _is_compact(numbers := to_floats(cells)).any():
        return _parse_epochs(numbers)
    else:
        cells = pc.cast(cells, pa.decimal128(38, 3), safe=False).cast(pa.string())
    return parse_text_timestamps(cells)


def parse_text_timestamps(cells: pa.Array) -> ParsedTimestamps:
    """Parse text without the fast path, so that each result is independent of the other cells."""
    encoded = cells.dictionary_encode(null_encoding="encode")
    return _parse_text(normalize_text(encoded.dictionary)).take_rows(encoded.indices.to_numpy())


def join_date_and_time(time: pa.Array, date: pa.Array | None) -> pa.Array:
    """Prefix `date` to the entries of `time` that contain only a time of day."""
    if date is None or not pa.types.is_string(time.type):
        return time
    day = pc.replace_substring_regex(date.cast(pa.string()), r"[ T]00:00(:00)?(\.0+)?$", "")
    is_time_of_day = pc.match_substring_regex(time, r"^\s*(\d{1,2}:\d\d|\d{6}\s*$)")
    return pc.if_else(is_time_of_day, pc.binary_join_element_wise(day, time, " "), time)


def _is_compact(numbers: np.ndarray) -> np.ndarray:
    return np.isin(np.digitize(numbers, (19e10, 21e10, 19e12, 21e12)), (1, 3))


def _parse_text(text: pa.Array) -> ParsedTimestamps:
    text = pc.replace_substring_regex(text, _COMPACT_PATTERN, r"\1 \2\3")
    timestamps = _parse_epochs(parse_numbers(text))
    unparsed = np.flatnonzero(np.isnan(timestamps.day_first) & to_mask(text.is_valid()))
    for date in _DATE_PATTERNS:
        normalized = pc.replace_substring_regex(text.take(unparsed), r"\p{Zs}", " ")
        parts = pc.extract_regex(normalized, f"(?i)^{_WEEKDAY}{date}{_TIME_OF_DAY}$")
        is_matched = to_mask(parts.is_valid())
        if is_matched.any():
            timestamps.set_rows(unparsed[is_matched], _parse_components(parts.filter(is_matched)))
            unparsed = unparsed[~is_matched]
    return timestamps


def _parse_epochs(numbers: np.ndarray) -> ParsedTimestamps:
    """Infer the epoch unit by magnitude: from 1973, the s, ms, µs and ns ranges are disjoint."""
    ticks_per_second = 1000.0 ** np.digitize(numbers, (1e11, 1e14, 1e17))
    timestamps = ParsedTimestamps.from_seconds(
        np.where(numbers >= 0, numbers / ticks_per_second, np.nan), True
    )
    timestamps.is_relative = timestamps.day_first < 1e8
    return timestamps


def _parse_components(parts: pa.StructArray) -> ParsedTimestamps:
    def parse_number(name: str) -> np.ndarray:
        return np.nan_to_num(parse_numbers(parts.field(name)))

    def is_one_of(name: str, *values: str) -> np.ndarray:
        return to_mask(pc.is_in(pc.utf8_upper(parts.field(name)), pa.array(values)))

    year, day = parse_number("year"), parse_number("day")
    year = np.where(year < 100, year + 2000, year)
    named_month = to_floats(pc.index_in(pc.utf8_lower(parts.field("month")), _MONTHS)) + 1
    month = np.where(np.isnan(named_month), parse_number("month"), named_month)
    hour, minute, second = parse_number("hour"), parse_number("minute"), parse_number("second")
    hour = np.where(is_one_of("half", "A", "P"), hour % 12 + 12 * is_one_of("half", "P"), hour)
    offset = 3600 * parse_number("zone_hour") + 60 * parse_number("zone_minute")
    time = 3600 * hour + 60 * minute + second - np.where(is_one_of("sign", "-"), -offset, offset)
    time[(hour > 24) | (minute > 59) | (second >= 61) | (offset > 14 * 3600)] = np.nan

    day_first = _compute_midnight(year, month, day) + time
    is_ambiguous = parts.type.get_field_index("mark") >= 0
    return ParsedTimestamps(
        day_first,
        _compute_midnight(year, day, month) + time if is_ambiguous else day_first,
        is_utc=is_one_of("zone", "Z", "UTC", "GMT") | is_one_of("sign", "+", "-"),
        is_relative=np.zeros(len(parts), bool),
        is_date_only=is_one_of("hour", ""),
        is_dotted=is_one_of("mark", ".") if is_ambiguous else np.zeros(len(parts), bool),
    )


def _compute_midnight(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    months = (12 * (year - 1970) + month - 1).astype(np.int64)
    month_start, next_month_start = (
        (months + month_offset).astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)
        for month_offset in (0, 1)
    )
    is_valid = (month >= 1) & (month <= 12) & (day >= 1) & (day <= next_month_start - month_start)
    return np.where(is_valid, (month_start + day - 1) * SECONDS_PER_DAY, np.nan)
