"""Parse NMEA sentences and their timestamps into report batches."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tidetune.maritime.ais.messages import decode_payloads, get_string_buffers
from tidetune.maritime.ais.reports import ReportBatch
from tidetune.maritime.io.cells import map_distinct, to_mask
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.timestamps.parser import TIMESTAMP_PATTERN

_START = r"[!$][\w-]{2}VD[MO],"
_CHECKSUM = r"\*(?P<checksum>[0-9A-Fa-f]{2})"
_SENTENCE = (
    r"^(?P<before>[^!$]*)[!$](?P<body>[\w-]{2}VD[MO],\d,(?P<part>\d),[^,]*,[^,]*,"
    rf"(?P<payload>[^,]*),[^*]*){_CHECKSUM}(?P<after>.*)"
)
_TAG_BLOCK = rf"\\(?P<body>(?:[^\\*]*,)?c:(?P<epoch>\d+(?:\.\d+)?)[^\\*]*){_CHECKSUM}\\"
_GATEHOUSE = (
    r"\$(?P<body>PGHP,1,(?P<year>\d{4}),(?P<month>\d+),(?P<day>\d+),"
    rf"(?P<hour>\d+),(?P<minute>\d+),(?P<second>\d+),(?P<milli>\d+),[^*]*){_CHECKSUM}"
)
_HEX_VALUES = np.array(
    [int(c, 16) if c in "0123456789abcdefABCDEF" else 0 for c in map(chr, range(128))]
)


def contains_sentences(text: str) -> bool:
    return re.search(_START, text) is not None


def declares_utc(text: str) -> bool:
    """Return whether a header above the first sentence in `text` declares UTC."""
    header = re.split(_START, text, maxsplit=1)[0].rpartition("\n")[0]
    return re.search(r"(?i)(?<![a-z])(utc|gmt)(?![a-z]|\s*[-+]\s*\d)", header) is not None


def iter_nmea_batches(blocks: Iterable[str], diagnostics: Diagnostics) -> Iterator[ReportBatch]:
    return filter(None, map(SentenceReader(diagnostics).read_block, blocks))


class SentenceReader:
    """Retains each block's last line, since a timestamp may be on the line before its sentence."""

    def __init__(self, diagnostics: Diagnostics) -> None:
        self._diagnostics, self._last_line = diagnostics, ""

    def read_block(self, block: str) -> ReportBatch | None:
        """Parse the complete lines in `block`. Return None if all are blank."""
        lines = [self._last_line, *filter(str.strip, block.split("\n"))]
        self._last_line = lines[-1]
        if len(lines) == 1:
            return None
        text = pa.array(lines, pa.string())
        return _read_lines(text[1:], text[:-1], self._diagnostics)


def _read_lines(lines: pa.Array, previous_lines: pa.Array, diagnostics: Diagnostics) -> ReportBatch:
    sentences = pc.extract_regex(lines, _SENTENCE)
    unmatched = lines.filter(sentences.is_null())
    is_malformed = to_mask(pc.match_substring_regex(unmatched, _START))
    diagnostics.count_dropped("empty or incomplete messages", is_malformed.sum())
    is_time = to_mask(pc.match_substring(unmatched, "$PGHP,"))
    diagnostics.count_dropped("lines that are not AIS", (~is_malformed & ~is_time).sum())

    is_valid = _verify_checksums(sentences)
    diagnostics.count_dropped("bad checksums", len(lines) - len(unmatched) - is_valid.sum())
    is_first_fragment = is_valid & to_mask(pc.equal(sentences.field("part"), "1"))
    sentences, previous_lines = (
        sentences.filter(is_first_fragment),
        previous_lines.filter(is_first_fragment),
    )
    is_used, vessel, fields, is_position = decode_payloads(sentences.field("payload"), diagnostics)
    time = _extract_timestamps(sentences.filter(is_used), previous_lines.filter(is_used))
    return ReportBatch(vessel, time, fields, is_position)


def _verify_checksums(matches: pa.StructArray) -> np.ndarray:
    """Return a mask of rows whose `body` matched and agrees with `checksum`."""
    is_matched = to_mask(matches.is_valid())
    is_valid = np.zeros(len(matches), bool)
    if is_matched.any():
        matches = matches.filter(is_matched)
        content, bounds = get_string_buffers(matches.field("body"))
        digits = _HEX_VALUES[get_string_buffers(matches.field("checksum"))[0]]
        declared = 16 * digits[::2] + digits[1::2]
        is_valid[is_matched] = np.bitwise_xor.reduceat(content, bounds[:-1]) == declared
    return is_valid


def _extract_timestamps(sentences: pa.StructArray, previous_lines: pa.Array) -> pa.Array:
    context = pc.binary_join_element_wise(sentences.field("before"), sentences.field("after"), "|")
    return pc.coalesce(
        _parse_gatehouse_timestamps(previous_lines),
        map_distinct(context, _extract_inline_timestamps),
    )


def _extract_inline_timestamps(context: pa.Array) -> pa.Array:
    tags = pc.extract_regex(context, _TAG_BLOCK)
    tag_times = pc.if_else(_verify_checksums(tags), tags.field("epoch"), None)
    untagged = pc.replace_substring_regex(context, r"\\[^\\]*\\", "")
    timestamp = pc.struct_field(pc.extract_regex(untagged, TIMESTAMP_PATTERN), "stamp")
    # Pass an unrecognized timestamp through, so that the error message can quote it.
    unknown = pc.if_else(pc.match_substring_regex(untagged, r"\d:\d\d"), untagged, None)
    return pc.coalesce(tag_times, timestamp, pc.utf8_trim(unknown, " \t,;|"))


def _parse_gatehouse_timestamps(lines: pa.Array) -> pa.Array:
    """Parse `$PGHP` lines, each of which gives the UTC time of the next sentence."""
    matches = pc.extract_regex(lines, _GATEHOUSE)

    def join_fields(separator: str, *names: str) -> pa.Array:
        parts = (pc.ascii_lpad(matches.field(name), 2, "0") for name in names)
        return pc.binary_join_element_wise(*parts, separator)

    day, time = (
        join_fields("-", "year", "month", "day"),
        join_fields(":", "hour", "minute", "second"),
    )
    milliseconds = pc.ascii_lpad(matches.field("milli"), 3, "0")
    timestamps = pc.binary_join_element_wise(day, "T", time, ".", milliseconds, "Z", "")
    return pc.if_else(_verify_checksums(matches), timestamps, None)
