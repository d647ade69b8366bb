"""Vectorized decoding of AIS message payloads (ITU-R M.1371)."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tidetune.maritime.ais.reports import NOT_A_VESSEL, NUMERIC_FIELDS
from tidetune.maritime.io.cells import to_mask
from tidetune.maritime.io.diagnostics import Diagnostics

# Every decoded field is in a message's first sentence, so fragments need no reassembly.
_PAYLOAD_LENGTH = 52
_POSITION_BITS = {1: 168, 2: 168, 3: 168, 18: 168, 19: 312, 27: 96}
_STATIC_BITS = {5: 270, 24: 160}
_NON_VESSEL_TYPES = (4, 9, 21)  # base stations, search aircraft and aids to navigation
_AUXILIARY_MMSI_PREFIX = 98  # these MMSIs encode the parent ship's MMSI in place of dimensions
_TURN_WITHOUT_INDICATOR = 10.0  # the message specifies only "over 5 degrees per 30 s"


class Payloads:
    def __init__(self, sextets: np.ndarray) -> None:
        self._sextets = sextets

    @classmethod
    def from_text(cls, armored: pa.Array) -> Payloads:
        padded = pc.ascii_rpad(
            pc.utf8_slice_codeunits(armored, 0, _PAYLOAD_LENGTH), _PAYLOAD_LENGTH, "0"
        )
        codes = get_string_buffers(padded)[0].reshape(-1, _PAYLOAD_LENGTH) - 48
        return cls(np.where(codes > 40, codes - 8, codes))

    def select_rows(self, mask: np.ndarray) -> Payloads:
        return Payloads(self._sextets[mask])

    def read_uint(self, start: int, width: int) -> np.ndarray:
        last_index = (start + width - 1) // 6
        value = np.zeros(len(self._sextets), np.int64)
        for index in range(start // 6, last_index + 1):
            value = value << 6 | self._sextets[:, index]
        return value >> (6 * (last_index + 1) - start - width) & (1 << width) - 1

    def read_int(self, start: int, width: int) -> np.ndarray:
        value = self.read_uint(start, width)
        return value - (value >> (width - 1) << width)


def get_string_buffers(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated bytes of `text` and its `len(text) + 1` string offsets."""
    _, offsets, content = text.buffers()
    bounds = np.frombuffer(offsets, np.int32)[text.offset : text.offset + len(text) + 1]
    return np.frombuffer(content or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0]


def decode_payloads(
    armored: pa.Array, diagnostics: Diagnostics
) -> tuple[np.ndarray, pa.Array, dict[str, np.ndarray], np.ndarray]:
    """Return a mask of vessel messages, and their MMSIs, fields and `is_position` mask."""
    is_valid = to_mask(pc.match_substring_regex(armored, "^[0-W`-w]+$"))
    # One corrupt sentence in 256 passes the checksum, and may contain multibyte characters.
    payloads = Payloads.from_text(pc.if_else(is_valid, armored, ""))
    message_types = payloads.read_uint(0, 6)
    required_bits = np.zeros(len(message_types), int)
    for message_type, bits in (_POSITION_BITS | _STATIC_BITS).items():
        required_bits[message_types == message_type] = bits
    is_valid = is_valid & (6 * pc.binary_length(armored).to_numpy() >= required_bits)
    is_position = is_valid & np.isin(message_types, list(_POSITION_BITS))
    is_non_vessel = is_valid & np.isin(message_types, _NON_VESSEL_TYPES)
    diagnostics.count_dropped("empty or incomplete messages", (~is_valid).sum())
    diagnostics.count_dropped(NOT_A_VESSEL, is_non_vessel.sum())
    diagnostics.count_dropped(
        "messages that are not positions", (is_valid & ~is_position & ~is_non_vessel).sum()
    )

    is_used = is_valid & (required_bits > 0)
    payloads, message_types = payloads.select_rows(is_used), message_types[is_used]
    mmsi = payloads.read_uint(8, 30)
    fields = {field: np.full(len(message_types), np.nan) for field in NUMERIC_FIELDS}
    is_part_b = (message_types == 24) & (payloads.read_uint(38, 2) == 1)
    for mask, decode_fields in (
        (message_types <= 3, _decode_class_a),
        ((message_types == 18) | (message_types == 19), lambda bits: _decode_motion(bits, 46)),
        (message_types == 27, _decode_long_range),
        (message_types == 5, lambda bits: _decode_static_data(bits, 232, 240)),
        (message_types == 19, lambda bits: _decode_static_data(bits, 263, 271)),
        (
            is_part_b & (mmsi // 10**7 != _AUXILIARY_MMSI_PREFIX),
            lambda bits: _decode_static_data(bits, 40, 132),
        ),
    ):
        for field, values in decode_fields(payloads.select_rows(mask)).items():
            fields[field][mask] = values
    return is_used, pa.array(mmsi).cast(pa.string()), fields, is_position[is_used]


def _decode_motion(bits: Payloads, start: int) -> dict[str, np.ndarray]:
    return {
        "sog": bits.read_uint(start, 10) / 10,
        "lon": bits.read_int(start + 11, 28) / 600_000,
        "lat": bits.read_int(start + 39, 27) / 600_000,
        "cog": bits.read_uint(start + 66, 12) / 10,
        "heading": bits.read_uint(start + 78, 9),
    }


def _decode_class_a(bits: Payloads) -> dict[str, np.ndarray]:
    encoded_rot = bits.read_int(42, 8)
    rate = np.where(np.abs(encoded_rot) == 127, _TURN_WITHOUT_INDICATOR, (encoded_rot / 4.733) ** 2)
    rot = np.where(encoded_rot == -128, np.nan, np.sign(encoded_rot) * rate)
    return _decode_motion(bits, 50) | {"status": bits.read_uint(38, 4), "rot": rot}


def _decode_long_range(bits: Payloads) -> dict[str, np.ndarray]:
    sog = bits.read_uint(79, 6)
    return {
        "status": bits.read_uint(40, 4),
        "lon": bits.read_int(44, 18) / 600,
        "lat": bits.read_int(62, 17) / 600,
        "sog": np.where(sog == 63, np.nan, sog),
        "cog": bits.read_uint(85, 9),
    }


def _decode_static_data(
    bits: Payloads, type_offset: int, size_offset: int
) -> dict[str, np.ndarray]:
    return {
        "ship_type": bits.read_uint(type_offset, 8),
        "length": bits.read_uint(size_offset, 9) + bits.read_uint(size_offset + 9, 9),
        "width": bits.read_uint(size_offset + 18, 6) + bits.read_uint(size_offset + 24, 6),
    }
