"""Parse AIS table cells into numeric fields and vessel ids."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tidetune.core.errors import InputError
from tidetune.maritime.io.cells import (
    find_first_match,
    normalize_text,
    parse_numbers,
    to_floats,
    to_mask,
)

# Keywords for ITU-R M.1371 codes, as spelled in the Danish format. The first match is used.
_CODE_KEYWORDS = {
    "status": {
        "engine": 0, "anchor": 1, "command": 2, "restricted": 3, "constrained": 4, "moored": 5,
        "aground": 6, "fishing": 7, "sailing": 8, "hsc": 9, "wig": 10, "astern": 11,
        "pushing": 12, "sart": 14,
    },
    "ship_type": {
        "wig": 20, "fishing": 30, "towing long": 32, "towing": 31, "dredg": 33, "diving": 34,
        "military": 35, "sailing": 36, "pleasure": 37, "hsc": 40, "high speed": 40, "pilot": 50,
        "sar": 51, "rescue": 51, "tug": 52, "tender": 53, "pollution": 54, "law": 55,
        "medical": 58, "passenger": 60, "ferry": 60, "cargo": 70, "tanker": 80, "other": 90,
    },
}  # fmt: skip
_COORDINATE = re.compile(
    r"(?P<before>[NSEW-]?)\s*(?P<degrees>\d+(?:\.\d+)?)[°º\s]*"
    r"(?:(?<=[°º\s])(?P<minutes>\d+(?:\.\d+)?)['\u2032\u2019\s]*)?"
    r"(?:(?<=['\u2032\u2019\s])(?P<seconds>\d+(?:\.\d+)?)[\"\u2033\u201d'\s]*)?(?P<after>[NSEW]?)"
)


def parse_numeric_field(cells: pa.Array, field: str) -> tuple[np.ndarray, pa.Array]:
    """Return the values of `cells` as floats, and the cells that failed to parse."""
    try:
        return to_floats(cells), cells[:0]
    except pa.ArrowInvalid:
        pass
    encoded = cells.dictionary_encode(null_encoding="encode")
    text, indices = normalize_text(encoded.dictionary), encoded.indices.to_numpy()
    values = parse_numbers(text)
    is_non_numeric = np.isnan(values) & to_mask(text.is_valid())
    values[is_non_numeric] = [
        _parse_text_value(cell, field) for cell in text.filter(is_non_numeric).to_pylist()
    ]
    # A status or ship type without a code, such as "Reserved", is NaN and not a parse error.
    is_invalid = is_non_numeric & np.isnan(values) & (field not in _CODE_KEYWORDS)
    return values[indices], cells.filter(is_invalid[indices])


def _parse_text_value(text: str, field: str) -> float:
    if field in _CODE_KEYWORDS:
        codes = _CODE_KEYWORDS[field].items()
        return next(
            (code for keyword, code in codes if re.search(rf"(?i)\b{keyword}", text)), np.nan
        )
    text = text.replace(",", ".")
    if field in ("lat", "lon"):
        return _parse_coordinate(text, "NS-" if field == "lat" else "EW-")
    unit = {"sog": "kn|kts?|knots?", "length": "m", "width": "m"}.get(field, "°|deg")
    match = re.fullmatch(rf"(?i)(-?\d+(?:\.\d+)?)\s*(?:{unit})", text)
    return float(match[1]) if match else np.nan


def _parse_coordinate(text: str, signs: str) -> float:
    parts = _COORDINATE.fullmatch(text.upper())
    if not parts or (sign := parts["before"] + parts["after"]) not in ("", *signs):
        return np.nan
    minutes, seconds = float(parts["minutes"] or 0), float(parts["seconds"] or 0)
    if minutes >= 60 or seconds >= 60:
        return np.nan
    degrees = float(parts["degrees"]) + minutes / 60 + seconds / 3600
    return -degrees if sign in ("S", "W", "-") else degrees


def normalize_vessel_ids(cells: pa.Array, name: str, is_mmsi: bool) -> pa.Array:
    """Return one canonical id per vessel, independent of the exporter's number formatting."""
    if pa.types.is_floating(cells.type):
        cells = pa.array([np.format_float_positional(id_, trim="-") for id_ in to_floats(cells)])
    ids = pc.utf8_normalize(normalize_text(cells), "NFKC")
    # Scientific notation is lossless if the mantissa has all nine MMSI digits.
    ids = pc.replace_substring_regex(ids, r"^(\d)[.,](\d{8})0*[eE]\+0?8$", r"\1\2")
    if rounded_id := find_first_match(ids, r"^\d[.,]\d+[eE]\+\d+$"):
        raise InputError(
            f"{name} has the vessel id {rounded_id}: a spreadsheet rounded its digits. "
            "Export the file again with that column formatted as text."
        )
    if undecodable_id := find_first_match(ids, "\ufffd"):
        raise InputError(
            f"{name} has the vessel id {undecodable_id}, which is not UTF-8. Save it as UTF-8."
        )
    ids = pc.replace_substring_regex(ids, r"^(\d+)[.,]0{1,2}$", r"\1")
    if is_mmsi:
        ids = pc.replace_substring_regex(ids, r"[,.'\x{2019}\p{Zs}](\d{3})", r"\1")
        ids = pc.replace_substring_regex(ids, r"^0+(\d+)$", r"\1")
    return ids
