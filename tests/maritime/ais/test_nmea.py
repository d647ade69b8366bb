from functools import reduce
from operator import xor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyais import encode_dict

from tidetune.core.errors import InputError
from tidetune.maritime.ais import read_ais
from tidetune.maritime.io import files

NOON = 1_709_553_600  # 2024-03-04 12:00 UTC


def encode_sentences(**fields):
    return encode_dict({"type": 1, "mmsi": 227000001, "lat": 49.1, "lon": 1.5} | fields)


def append_checksum(body):
    return f"{body}*{reduce(xor, body.encode()):02X}"


(POSITION_SENTENCE,) = encode_sentences()
GATEHOUSE = "$" + append_checksum("PGHP,1,2024,3,4,12,0,0,0,219,,2190047,1,00")


@pytest.mark.parametrize(
    "lines",
    [
        [f"{NOON},{POSITION_SENTENCE}"],
        [f"{NOON}000 {POSITION_SENTENCE}"],
        ["epoch,AIS_Sentences", f'{NOON}.0,"{POSITION_SENTENCE}"'],
        [f"{POSITION_SENTENCE},r003669945,{NOON}"],
        [f"2024-03-04T12:00:00Z\t{POSITION_SENTENCE}"],
        [f"[2024-03-04 13:00:00+01:00] {POSITION_SENTENCE}"],
        [f"04.03.2024 12:00:00 UTC;{POSITION_SENTENCE}"],
        ["time_utc,sentence", f"2024-03-04 12:00:00,{POSITION_SENTENCE}"],
        [f"\\{append_checksum(f's:2573345,c:{NOON}')}\\{POSITION_SENTENCE}"],
        [f"\\{append_checksum(f'c:{NOON}000,s:x')}\\{POSITION_SENTENCE}"],
        [GATEHOUSE, "", POSITION_SENTENCE],
    ],
)
def test_parses_all_timestamp_formats(reader, lines):
    assert reader(lines).positions["time"].to_pylist() == [NOON]


@settings(max_examples=40)
@given(
    message_type=st.sampled_from([1, 2, 3, 18, 19, 27]),
    mmsi=st.integers(1, 999_999_999),
    lat=st.integers(-900, 900).filter(bool),
    lon=st.integers(-1800, 1800),
    speed=st.integers(0, 62),
    course=st.integers(0, 359),
)
def test_decodes_pyais_encoded_messages(reader, message_type, mmsi, lat, lon, speed, course):
    lines = encode_sentences(
        type=message_type, mmsi=mmsi, lat=lat / 10, lon=lon / 10, speed=speed, course=course
    )
    (row,) = reader([f"{NOON},{line}" for line in lines]).positions.to_pylist()
    assert (row["vessel"], row["sog"], row["cog"]) == (str(mmsi), speed, course)
    assert (row["lat"], row["lon"]) == pytest.approx((lat / 10, lon / 10), abs=0.002)


@pytest.mark.parametrize("message_type", [{"type": 5}, {"type": 24, "partno": 1}])
def test_static_data_forward_fills_across_files(write, message_type):
    size = {"to_bow": 80, "to_stern": 30, "to_port": 5, "to_starboard": 6, "ship_type": 70}
    first = [
        f"{NOON},{POSITION_SENTENCE}",
        *(f"{NOON + 1},{line}" for line in encode_sentences(**message_type, **size)),
    ]
    second = [
        f"{NOON + 2},{POSITION_SENTENCE}",
        f"{NOON + 2},{encode_sentences(mmsi=227000002)[0]}",
    ]
    positions = read_ais([write(second), write(first)]).positions
    for column, value in {"length": 110, "width": 11, "ship_type": 70}.items():
        np.testing.assert_array_equal(positions[column], [np.nan, value, np.nan])


def test_rate_of_turn_is_in_degrees_per_minute(reader):
    log = reader([f"{NOON},{encode_sentences(turn=-30)[0]}"])
    assert log.positions["rot"].to_pylist() == [pytest.approx(-30, abs=1)]


def test_dropped_lines_are_counted_by_reason(reader):
    truncated = "!" + append_checksum("AIVDM,1,1,,A,13HNvhP000,0")
    invalid_lines = [
        POSITION_SENTENCE.replace(",1,1,", ",1,1,7"),
        truncated,
        POSITION_SENTENCE[:30],
        "receiver restarted",
    ]
    invalid_lines += (
        encode_sentences(lat=91, lon=181)
        + encode_sentences(type=4)
        + encode_sentences(type=10, dest_mmsi=1)
    )
    lines = [f"{NOON},{line}" for line in (POSITION_SENTENCE, POSITION_SENTENCE, *invalid_lines)]
    log = reader([*lines, f"\\c:{NOON + 5}*00\\{POSITION_SENTENCE}"])
    assert len(log.positions) == 1
    assert log.dropped == {
        "repeats": 1,
        "bad checksums": 1,
        "empty or incomplete messages": 2,
        "lines that are not AIS": 1,
        "positions not available": 1,
        "non-vessel stations": 1,
        "messages that are not positions": 1,
        "positions without a readable time": 1,
    }


def test_gatehouse_timestamp_applies_once_across_blocks(reader, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_SIZE", 70)
    lines = [line for n in range(1, 9) for line in (GATEHOUSE, *encode_sentences(mmsi=n))]
    log = reader([*lines, POSITION_SENTENCE])
    assert log.positions["time"].to_pylist() == [NOON] * 8
    assert log.dropped == {"positions without a readable time": 1}


def test_time_only_timestamp_is_quoted_in_error(reader):
    with pytest.raises(InputError, match="such as '12:00:01', cannot be parsed"):
        reader([f"12:00:01 {POSITION_SENTENCE}"])
