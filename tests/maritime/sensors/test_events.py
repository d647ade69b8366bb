from pathlib import Path

import pytest

from tidetune.core.errors import InputError
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.timestamps.file_names import parse_file_timestamps
from tidetune.maritime.io.timestamps.resolver import TimeOptions
from tidetune.maritime.sensors.events import Event, read_events

PARIS = TimeOptions.from_strings("Europe/Paris", None)
NOON = 1_710_417_600  # 14 March 2024


@pytest.mark.parametrize(
    "lines",
    [
        ["mmsi,start,end,label", f"244000001,{NOON},{NOON + 60},near miss", f"2,{NOON},,normal"],
        ["Log", "", "MMSI;Date;From;To;Event type", "244000001.0;14.03.2024;13:00;13:01;Near-Miss"],
        ["ship,start (UTC),end (UTC),kind", "244000001,3/14/2024 12:00,3/14/2024 12:01,NearMiss"],
    ],
)
def test_parses_event_table_variants(write, lines):
    (event,) = read_events(write(lines), PARIS, {}, Diagnostics())
    assert event.kind.replace("_", "") == "nearmiss"
    assert event == Event(event.kind, "244000001", NOON, NOON + 60)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1,2024-10-27 02:30,,bridge", "line 3.*no valid time in its time zone"),
        ("1,2024-03-14 13:00,2024-03-14 12:00,bridge", "line 3.*end before its start"),
        (",2024-03-14 13:00,,bridge", "line 3.*no vessel"),
        ("1,03/04/2024 13:00,,bridge", "--date-order"),
        ("1,2024-03-14 13:00,,hit a pier, twice", "Line 3.*5 cells"),
        ('1,2024-03-14 13:00,,"bridge\n2,2024-03-14 14:00,,bridge', "quotation mark"),
    ],
)
def test_rejects_invalid_event_rows(write, line, cause):
    lines = ["mmsi,start,end,label", "1,2024-10-27 03:30,,bridge", line]
    with pytest.raises(InputError, match=cause):
        read_events(write(lines), PARIS, {}, Diagnostics())


@pytest.mark.parametrize(
    "name",
    [
        "20240314T120000.250Z.pcd",
        "scanner2_2024-03-14_13-00-00-250.las",
        "2024_03_14_13_00_00.25.laz",
        "20240314130000250.pcd",
        f"{NOON}.250000.pcd",
        f"scan_{NOON}250000000.pcd",
    ],
)
def test_parses_file_name_timestamps(name):
    assert parse_file_timestamps([Path(name)], PARIS) == pytest.approx(
        [NOON + 0.25], abs=1e-4, rel=0
    )


@pytest.mark.parametrize(
    ("name", "cause"), [("000123.pcd", "has no timestamp"), ("20240314_130000.pcd", "--timezone")]
)
def test_rejects_missing_or_naive_file_name_timestamp(name, cause):
    with pytest.raises(InputError, match=cause):
        parse_file_timestamps([Path(name)], TimeOptions(None, None))
