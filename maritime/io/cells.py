"""Convert Arrow columns of loosely formatted cells to text and numbers."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_NULL_TOKENS = pa.array(
    [
        *("", "-", "--", "—", "–", "?", "na", "n/a", "n.a.", "#n/a", "nan", "nat"),  # noqa: RUF001
        *("null", "\\n", "none", "unknown", "undefined", "not available"),
    ]
)
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_PADDING = " \t\0\u00a0\u200b\ufeff'\"="


def is_numeric(cells: pa.Array) -> bool:
    data_type = cells.type
    return (
        pa.types.is_integer(data_type)
        or pa.types.is_floating(data_type)
        or pa.types.is_decimal(data_type)
    )


def to_floats(cells: pa.Array) -> np.ndarray:
    """Cast numbers or well-formed numeric strings to float64, with NaN for null."""
    return pc.cast(cells, pa.float64(), safe=False).to_numpy(zero_copy_only=False, writable=True)


def to_mask(cells: pa.Array) -> np.ndarray:
    return cells.fill_null(False).to_numpy(zero_copy_only=False)


def trim_cells(cells: pa.Array) -> pa.Array:
    """Strip whitespace and spreadsheet text markers (quotes and `=`) from `cells`."""
    return pc.utf8_trim(cells.cast(pa.string()), _PADDING)


def normalize_text(cells: pa.Array) -> pa.Array:
    """Trim `cells` and replace every entry of `_NULL_TOKENS` with null."""
    text = trim_cells(cells)
    return pc.if_else(pc.is_in(pc.utf8_lower(text), _NULL_TOKENS), None, text)


def parse_numbers(text: pa.Array) -> np.ndarray:
    """Parse `text` as floats, NaN if invalid. A comma is always a decimal separator."""
    text = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "\u2212", "-")
    text = pc.replace_substring(text, ",", ".")
    text = pc.replace_substring_regex(
        text, r"^\(([\d.]+)\)$|^([\d.]+)-$", r"-\1\2"
    )  # accounting notation for negatives
    return to_floats(pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None))


def map_distinct(cells: pa.Array, convert: Callable[[pa.Array], pa.Array]) -> pa.Array:
    encoded = cells.dictionary_encode()
    return convert(encoded.dictionary).take(encoded.indices)


def find_first_match(text: pa.Array, pattern: str) -> str | None:
    matches = text.filter(pc.match_substring_regex(text, pattern))
    return matches[0].as_py() if len(matches) else None
