import gzip
import io
import time
import tracemalloc
import zipfile
from datetime import UTC, datetime
from itertools import pairwise, repeat
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.maritime.mfgcn.helpers import MIDNIGHT
from tests.maritime.nmea_fixtures import (
    append_checksum,
    encode_position,
    encode_tag_blocks,
    generate_river_feed,
)
from tidetune.core.errors import InputError
from tidetune.maritime.ais import read_ais
from tidetune.maritime.ais.feed import AisFeed
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.streams import open_stream
from tidetune.maritime.io.timestamps.resolver import TimeOptions

POSITION_SENTENCE = encode_position(227000001)
NOISE = [
    b"\xff\xfe\x00 noise",
    POSITION_SENTENCE[:-1].encode() + b"0",
    POSITION_SENTENCE[:20].encode(),
    f"{MIDNIGHT} !{append_checksum('AIVDM,1,1,,A,13H' + 'é' * 30 + ',0')}".encode(),
    f"{MIDNIGHT} {encode_position(5, lat=91, lon=181)}".encode(),
    POSITION_SENTENCE.encode(),
]


def iter_updates(source, diagnostics=None, timezone=None, date_order=None):
    options = TimeOptions.from_strings(timezone, date_order)
    return AisFeed(open_stream(source), options, 10, 2, diagnostics or Diagnostics()).iter_updates()


def read_feed(source, **options):
    diagnostics = Diagnostics()
    table = pa.concat_tables(
        update.positions for update in iter_updates(source, diagnostics, **options)
    )
    return table.sort_by([("vessel", "ascending"), ("time", "ascending")]), dict(
        diagnostics.dropped
    )


def assert_matches_batch_reader(write, content, chunks, **options):
    (table, dropped), log = read_feed(chunks, **options), read_ais(write(content), **options)
    for name in log.positions.column_names:
        np.testing.assert_array_equal(table[name], log.positions[name], name)
    assert dropped == log.dropped


def encode_timestamped(timestamps):
    return "".join(f"{timestamp}, {POSITION_SENTENCE}\n" for timestamp in timestamps).encode()


@pytest.fixture(scope="module")
def noisy_log():
    lines = encode_tag_blocks(generate_river_feed(500)).splitlines()
    for index, line in enumerate([*NOISE, lines[90]], 1):
        lines.insert(13 * index, line)
    return b"\xef\xbb\xbf" + b"\r\n".join(lines)


@settings(max_examples=15)
@given(st.lists(st.floats(0, 1), max_size=12), st.booleans())
def test_feed_matches_batch_reader_for_any_chunking(write, noisy_log, cuts, is_compressed):
    content = (
        gzip.compress(noisy_log[:999]) + gzip.compress(noisy_log[999:])
        if is_compressed
        else noisy_log
    )
    ends = [0, 1, *sorted(1 + int(cut * (len(content) - 1)) for cut in cuts), len(content)]
    assert_matches_batch_reader(
        write, content, (content[start:end] for start, end in pairwise(ends))
    )


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (b"time_utc,sentence\n" + encode_timestamped(["2024-03-04 12:00:00"]), {}),
        (
            f"${append_checksum('PGHP,1,2024,3,4,12,0,0,0,219,,1,1,00')}\r{POSITION_SENTENCE}\r".encode(),
            {},
        ),
        (encode_timestamped(["04/13/2024 12:00:00Z", "05/01/2024 12:00:00Z"]), {}),
        (encode_timestamped(["01/02/2024 12:00:00Z"]), {"date_order": "mdy"}),
        (encode_timestamped(["01.02.2024 12:00:00.25"]), {"timezone": "Europe/Paris"}),
    ],
)
def test_cross_line_state_survives_chunk_boundaries(write, content, options):
    assert_matches_batch_reader(write, content, (bytes([byte]) for byte in content), **options)


@pytest.mark.parametrize("transition", ["2024-10-27T01:00Z", "2024-03-31T01:00Z"])
def test_local_times_resolve_across_dst_transition(transition):
    times = datetime.fromisoformat(transition).timestamp() + np.arange(-5400, 5400, 300)
    local = (datetime.fromtimestamp(timestamp, ZoneInfo("Europe/Paris")) for timestamp in times)
    chunks = (encode_timestamped([f"{timestamp:%F %T}"]) for timestamp in local)
    assert read_feed(chunks, timezone="Europe/Paris")[0]["time"].to_pylist() == times.tolist()


def test_overlong_line_is_dropped_with_bounded_memory():
    def iter_chunks():
        yield from repeat(b"x" * 100_000, 300)
        yield b"\n" + encode_timestamped([MIDNIGHT])

    read_feed([encode_timestamped([MIDNIGHT])])
    tracemalloc.start()
    table, dropped = read_feed(iter_chunks())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(table), dropped) == (1, {"lines of over 65,536 characters": 1})
    assert peak < 3e6


def test_arrival_time_is_used_and_advances_while_idle(monkeypatch):
    now = MIDNIGHT

    def iter_chunks():
        nonlocal now
        for now in range(MIDNIGHT, MIDNIGHT + 60):
            yield f"{POSITION_SENTENCE}\n".encode() if now == MIDNIGHT + 3 else b""

    monkeypatch.setattr(time, "time", lambda: now)
    updates_seen = [
        (update.watermark, now, update.positions["time"].to_pylist())
        for update in iter_updates(iter_chunks())
    ]
    assert updates_seen[1] == (MIDNIGHT + 10, MIDNIGHT + 13, [MIDNIGHT + 3])
    assert updates_seen[-2] == (MIDNIGHT + 50, MIDNIGHT + 53, [])


def test_positions_queued_at_startup_are_dropped(monkeypatch):
    now = MIDNIGHT

    def iter_chunks():
        nonlocal now
        for index, offset in enumerate([0, 0.01, 0.02, 2, 14]):
            now = MIDNIGHT + offset
            yield f"{encode_position(227000001, 10 * index)}\n".encode()

    monkeypatch.setattr(time, "time", lambda: now)
    table, dropped = read_feed(iter_chunks())
    assert table["time"].to_pylist() == [MIDNIGHT + 2, MIDNIGHT + 14]
    assert dropped == {"positions without a timestamp queued at start-up": 3}


def test_spurious_timestamp_does_not_disable_arrival_time(monkeypatch):
    monkeypatch.setattr("tidetune.maritime.ais.feed._STARTUP_SECONDS", -1)
    untimestamped = "".join(f"{encode_position(mmsi)}\n" for mmsi in range(1, 101)).encode()
    table, _ = read_feed([encode_timestamped([MIDNIGHT]), untimestamped])
    assert (table["time"].to_numpy() > datetime.now(UTC).timestamp() - 60).sum() == 81


@pytest.mark.parametrize("report_count", [5, 500])
def test_piped_recording_without_timestamps_is_rejected(report_count):
    lines = (encode_position(227000001, 10 * index) for index in range(report_count))
    with pytest.raises(InputError, match="faster than real time"):
        read_feed(f"{line}\n".encode() for line in lines)


def test_live_feed_with_backlog_and_duplicates_is_accepted(monkeypatch):
    now = MIDNIGHT

    def iter_chunks():
        nonlocal now
        for index in range(100):
            now += 2 * (index > 30)
            yield 3 * f"{encode_position(227000001, 10 * index)}\n".encode()

    monkeypatch.setattr(time, "time", lambda: now)
    assert len(read_feed(iter_chunks())[0]) == 69


def build_zip(content):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as zip_file:
        zip_file.writestr("log", content)
    return archive.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_timestamped(["2024-03-04 12:00:00"]), "--timezone Europe/Paris"),
        (encode_timestamped(["01/02/2024 12:00:00Z"]), "--date-order dmy or mdy"),
        (encode_timestamped(["12:00:00"]), "such as '12:00:00', cannot be parsed"),
        (POSITION_SENTENCE.encode(), "a recording with no timestamps"),
        (gzip.compress(encode_timestamped([MIDNIGHT]))[:-9], "corrupt or truncated"),
        (build_zip(encode_timestamped([MIDNIGHT])), "unzip -p"),
    ],
)
def test_invalid_recording_raises_input_error(write, content, message):
    with pytest.raises(InputError, match=message):
        read_feed(write(content))


def test_live_feed_without_time_zone_fails_early():
    chunks = iter([encode_timestamped(["2024-03-04 12:00:00"] * 10)] * 5)
    with pytest.raises(InputError, match="no time zone"):
        read_feed(chunks)
    assert len(list(chunks)) == 3
