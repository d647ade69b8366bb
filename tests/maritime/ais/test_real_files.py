"""Compare `read_ais` on real files with line-by-line parsing by pyais or the csv module."""

import csv
import gzip
import math
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from pyais import NMEAMessage

from tidetune.core.errors import InputError
from tidetune.maritime.ais import read_ais

PARIS = ZoneInfo("Europe/Paris")
POSITION_TYPES = (1, 2, 3, 18, 19, 27)


def read_lines(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return file.read().splitlines()


def parse_leading_date(prefix, _previous_line):
    return datetime.fromisoformat(prefix[:19]).replace(tzinfo=PARIS).timestamp()


def parse_tag_block(prefix, _previous_line):
    return int(prefix.split("c:")[1][:10])


def parse_gatehouse_line(_prefix, previous_line):
    *components, milliseconds = map(int, previous_line.split(",")[2:9])
    return datetime(*components, 1000 * milliseconds, tzinfo=UTC).timestamp()


def read_with_pyais(path, parse_time):
    fixes, bad_checksums, unavailable, reports = {}, 0, 0, 0
    lines = read_lines(path)
    for previous_line, line in zip(["", *lines], lines, strict=False):
        prefix, delimiter, rest = line.partition("!")
        if not delimiter or "*" not in rest:
            continue
        sentence = NMEAMessage(f"!{rest[: rest.index('*') + 3]}".encode())
        if not sentence.is_valid:
            bad_checksums += 1
        elif sentence.frag_num == 1 and sentence.ais_id in POSITION_TYPES:
            message = sentence.decode()
            if message.lat is None:  # truncated, with a coincidentally valid checksum
                continue
            reports += 1
            if abs(message.lat) > 90 or abs(message.lon) > 180 or message.lat == message.lon == 0:
                unavailable += 1
            else:
                fixes.setdefault((str(message.mmsi), parse_time(prefix, previous_line)), message)
    duplicate_count = reports - unavailable - len(fixes)
    dropped = {"bad checksums": bad_checksums, "positions not available": unavailable}
    return dict(sorted(fixes.items())), dropped | {"repeats": duplicate_count}


@pytest.mark.parametrize(
    ("name", "parse_time"),
    [
        ("ais_vernon_20160331.log.gz", parse_leading_date),
        ("ais_vernon_20160401.log.gz", parse_leading_date),
        ("ais_vernon_20160404.log.gz", parse_leading_date),
        ("Ais1000Lines.nm4", parse_tag_block),
        ("stream_example.txt.gz", parse_gatehouse_line),
    ],
)
def test_nmea_matches_pyais(shared_data, name, parse_time):
    path = shared_data / "ais_nmea" / name
    fixes, dropped = read_with_pyais(path, parse_time)
    log = read_ais([path], timezone="Europe/Paris")
    assert {reason: log.dropped.get(reason, 0) for reason in dropped} == dropped
    assert log.positions["vessel"].to_pylist() == [vessel for vessel, _ in fixes]
    np.testing.assert_allclose(log.positions["time"], [t for _, t in fixes], rtol=0, atol=1e-4)
    for field_name, pyais_field, unavailable in [
        ("lat", "lat", 91),
        ("lon", "lon", 181),
        ("sog", "speed", 102.3),
        ("cog", "course", 360),
        ("heading", "heading", 360),
        ("status", "status", 15),
    ]:
        expected = np.array([float(getattr(fix, pyais_field, math.nan)) for fix in fixes.values()])
        expected[expected >= unavailable] = math.nan
        np.testing.assert_allclose(log.positions[field_name], expected, rtol=0, atol=1e-6)


def parse_noaa_row(row):
    time = datetime.fromisoformat(row["BaseDateTime"] + "Z").timestamp()
    return row["MMSI"], time, row["LAT"], row["LON"]


def parse_danish_row(row):
    time = datetime.strptime(row["# Timestamp"] + "Z", "%d/%m/%Y %H:%M:%S%z").timestamp()
    lat = row["Latitude"] if row["Type of mobile"].startswith("Class") else 91
    return row["MMSI"], time, lat, row["Longitude"]


def build_epoch_row_parser(ticks_per_second):
    return lambda row: (
        row["mmsi"],
        float(row["timestamp"]) / ticks_per_second,
        row["lat"],
        row["lon"],
    )


@pytest.mark.parametrize(
    ("name", "parse_row"),
    [
        ("ais_noaa/NYHarbor_2020_06_30_first_hour.csv.gz", parse_noaa_row),
        ("ais_noaa/test_data_noaa_20230101.csv", parse_noaa_row),
        ("ais_dma/aisdk_header.csv", parse_danish_row),
        ("ais_encounters/samples.csv", build_epoch_row_parser(1)),
        ("ais_video/clip-01/ais", build_epoch_row_parser(1000)),
    ],
)
def test_tables_match_csv_module(shared_data, name, parse_row):
    path = shared_data / name
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    rows = [parse_row(row) for file in files for row in csv.DictReader(read_lines(file))]
    fixes = {}
    for vessel, time, lat, lon in rows:
        if abs(float(lat)) <= 90 and abs(float(lon)) <= 180:
            fixes.setdefault((vessel, time), (vessel, time, float(lat), float(lon)))
    log = read_ais([path])
    actual = log.positions.select(["vessel", "time", "lat", "lon"]).to_pylist()
    assert [tuple(row.values()) for row in actual] == sorted(fixes.values())
    assert sum(log.dropped.values()) == len(rows) - len(fixes)


def test_rejects_log_without_timestamps(shared_data):
    with pytest.raises(InputError, match=r"nmea_data_sample\.txt has no timestamps"):
        read_ais([shared_data / "ais_nmea/nmea_data_sample.txt"], need_times=False)
