import csv
import gzip
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.maritime.commands import run_data_command
from tidetune.core.errors import InputError
from tidetune.maritime.sensors.gauge import read_gauge

NOON = datetime(2024, 7, 14, 12, tzinfo=UTC).timestamp()


def parse_epoch(text, offset):
    return datetime.fromisoformat(text + offset).timestamp()


def parse_usgs(lines):
    offsets = {"EST": "-05:00", "EDT": "-04:00"}
    rows = csv.reader((line for line in lines if line.startswith("USGS")), delimiter="\t")
    return [
        (parse_epoch(row[2], offsets[row[3]]), float(row[8]) * 0.3048) for row in rows if row[8]
    ]


def parse_coops(lines):
    rows = csv.reader(lines[1:])
    return [(parse_epoch(row[0], "Z"), float(row[1]) * 0.3048) for row in rows if row[1]]


def parse_bavarian(lines):
    rows = csv.reader(lines[10:], delimiter=";")
    return [(parse_epoch(row[0], "+01:00"), float(row[1].replace(",", ".")) / 100) for row in rows]


@pytest.mark.parametrize(
    ("name", "parse_reference", "options", "count"),
    [
        ("03287500_uv.txt.gz", parse_usgs, {}, 6871),
        ("CO-OPS__8729108__wl.csv", parse_coops, {"unit": "ft", "timezone": "UTC"}, 724),
        ("16005701_01.12.2025_25.12.2025_ezw_0.csv", parse_bavarian, {}, 2305),
    ],
)
def test_real_records_match_reference_parser(shared_data, name, parse_reference, options, count):
    path = shared_data / "water_level" / name
    content = gzip.decompress(path.read_bytes()) if name.endswith(".gz") else path.read_bytes()
    log = read_gauge(path, **options)
    assert len(log.times) == count
    expected = parse_reference(content.decode().splitlines())
    np.testing.assert_allclose(np.column_stack([log.times, log.levels]), expected, rtol=1e-13)


@pytest.mark.parametrize(
    "lines",
    [
        [
            "Date,Time (GMT),Predicted (ft),Preliminary (ft),Verified (ft)",
            "2024/07/14,12:00,9.9,5.000,-",
        ],
        ["Zeitbezug:;MEZ", "", "Datum;Wasserstand [cm]", "2024-07-14 13:00;152,400"],
        ["Zeitbezug:;MEZ/MESZ", "Datum;Uhrzeit;Pegel (m)", "14.07.2024;14:00;1,524"],
        ["Einheit: mm", "timestamp;value", "2024-07-14T14:00:00+02:00;1524"],
        ["Datum;Tijd (CET);Meting;Eenheid", "14-07-2024;13:00:00;152,4;cm"],
        ["time,tz,stage_m", "2024-07-14 08:00,America/New_York,1.524"],
        ["time (UTC-5),level_m", "2024-07-14 07:00,1.524", "2024-07-14 07:06,-999"],
        ["time,level_mm", f'{NOON},"1,524.0"'],
    ],
)
def test_declared_zone_and_unit_take_precedence(write, lines):
    log = read_gauge(write(lines), timezone="Asia/Tokyo")
    assert (log.times.tolist(), log.levels.tolist()) == ([NOON], [pytest.approx(1.524)])


@pytest.mark.parametrize(
    ("lines", "options", "cause"),
    [
        (["time,level", "2024-07-14 12:00,1"], {}, "--timezone.*--unit"),
        (["time,level", "2024-07-14 12:00Z,1"], {}, "--unit"),
        (["Date,Time (LST/LDT),Verified (m)", "2024/07/14,12:00,1"], {}, "--timezone"),
        (["time,tz,level_m", "2024-07-14 12:00,CST,1"], {}, "CST.*--timezone"),
        (["time,level_m", "2024-07-14 12:00Z,1"], {"unit": "ft"}, "contradicts"),
        (["time,level_m", "03/04/2024 12:00Z,1"], {}, "--date-order"),
        (["time;level_mm", "2024-07-14 12:00Z;1.524"], {}, "line 2.*thousands separator"),
        (["time,value,unit", "2024-07-14 12:00Z,1,m3/s"], {"unit": "m"}, "only its water levels"),
        (["time,station,level_m", "2024-07-14 12:00Z,a,1", "2024-07-14 12:00Z,b,2"], {}, "several"),
        (["time,1_00065,2_00065", "2024-07-14 12:00Z,1,2"], {}, "--column level="),
    ],
)
def test_rejects_ambiguous_records(write, lines, options, cause):
    with pytest.raises(InputError, match=cause):
        read_gauge(write(lines), **options)


@settings(max_examples=20)
@given(
    st.sampled_from(["2024-03-30T22:00Z", "2024-10-26T22:00Z"]),
    st.sampled_from([6, 15, 30]),
    st.sampled_from(["%Y-%m-%d %H:%M", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p"]),
    st.lists(st.integers(-500, 900), min_size=30, max_size=50),
)
def test_local_times_resolve_across_dst_transitions(
    write, start, minutes, time_format, centimeters
):
    first = datetime.fromisoformat(start) + timedelta(hours=1)
    times = [first + timedelta(minutes=minutes * step) for step in range(len(centimeters))]
    local = (time.astimezone(ZoneInfo("Europe/Berlin")).strftime(time_format) for time in times)
    lines = [f"{time};{level},0" for time, level in zip(local, centimeters, strict=True)]
    log = read_gauge(write(["Zeit;Wasserstand", *lines]), unit="cm", timezone="Europe/Berlin")
    assert log.times.tolist() == [time.timestamp() for time in times]
    np.testing.assert_allclose(log.levels * 100, centimeters)


def test_inspect_reports_readings_and_drops(write):
    path = write(["t,level", "2024-07-14 12:00,2", "2024-07-14 12:06,", "2024-07-14 12:12,4"])
    summary = run_data_command(
        "inspect", "gauge", path, "--unit", "ft", "--timezone", "+02:00", "--json"
    )
    assert (summary["readings"], summary["min_m"], summary["max_m"]) == (2, 0.6096, 1.2192)
    assert (summary["start"], summary["end"][11:16]) == ("2024-07-14T10:00:00+00:00", "10:12")
    assert summary["dropped"] == {"rows without a level": 1}
