from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidetune.core.errors import InputError
from tidetune.maritime.ais import read_ais
from tidetune.maritime.io import files

NOON = 1_709_553_600  # 2024-03-04 12:00 UTC
HEADER = "mmsi,epoch,lat,lon,sog,name"
ROW = f"219000001,{NOON},55.5,-12.25,9.5,Kite"
EXPECTED_POSITION = {"vessel": "219000001", "time": NOON, "lat": 55.5, "lon": -12.25, "sog": 9.5}


def get_positions(log):
    return log.positions.select(list(EXPECTED_POSITION)).to_pylist()


@pytest.mark.parametrize(
    "lines",
    [
        ["MMSI,BaseDateTime,LAT,LON,SOG", "219000001,2024-03-04T12:00:00,55.5,-12.25,9.5"],
        [
            "mmsi,base_date_time,longitude,latitude,sog",
            "219000001,2024-03-04 12:00,-12.25,55.5,9.5",
        ],
        [
            "# Timestamp,Type of mobile,MMSI,Latitude,Longitude,SOG",
            "04/03/2024 12:00:00,Class A,219000001,55.5,-12.25,9.5",
        ],
        [
            "id,AIS MMSI,Date,Time (UTC),GPS latitude,gpsLongitude,Speed (kn),ETA time",
            "7,219000001,2024-03-04,12:00:00,55.5,-12.25,9.5,never",
        ],
        [
            "\ufeffsep=;",
            "Traffic",
            "",
            HEADER.replace(",", ";"),
            ROW.replace(",", ";").replace(".", ","),
        ],
        ["Ship, Epoch Time, Lat, Lon, Speed", f"219000001, {NOON}, 55.5, -12.25, 9.5"],
        [HEADER.replace(",", "  "), ROW.replace(",", "  ")],
        [HEADER.replace(",", "\t"), ROW.replace(",", "\t")],
        [HEADER, f'"219,000,001",{NOON},55.5 N,12°15\'W,9.5 kn,Kite'],
        [HEADER, f"219000001.0,{NOON}.0,+5.55e1,\u221212.25,9.5"],
        [HEADER, ",,,,,", f"{ROW},", "", HEADER],
        [HEADER, ROW.replace("Kite", '"Black\nKite"')],
        f"{HEADER}\r\n{ROW}".replace("Kite", "Søren").encode("cp1252"),
    ],
)
def test_equivalent_formats_parse_to_same_position(reader, lines):
    log = reader(lines)
    assert (get_positions(log), log.dropped) == ([EXPECTED_POSITION], {})


@pytest.mark.parametrize(
    "time",
    [
        pa.array([NOON]),
        pa.array([NOON * 1e3]),
        pa.array([datetime.fromtimestamp(NOON, UTC)], pa.timestamp("ns", "Asia/Tokyo")),
        pa.array([datetime(2024, 3, 4, 13)], pa.timestamp("s")),
        pa.array(["2024-03-04 13:00"], pa.large_string()).dictionary_encode(),
    ],
)
def test_reads_parquet_timestamp_types(tmp_path, time):
    columns = {name: [value] for name, value in EXPECTED_POSITION.items()} | {
        "vessel": [219000001.0]
    }
    pq.write_table(pa.table(columns | {"time": time}), tmp_path / "log")
    assert get_positions(read_ais([tmp_path / "log"], timezone="Europe/Paris")) == [
        EXPECTED_POSITION
    ]


def test_column_overrides_take_precedence_and_units_convert(reader):
    lines = ["Schiff,Zeit,Breite,lat,lon,Fahrt (km/h),length_ft", f"Möwe,{NOON},54,1,8,18.52,100"]
    columns = {"vessel": "schiff", "time": "Zeit", "lat": "Breite", "sog": "Fahrt (km/h)"}
    (row,) = reader(lines, columns=columns).positions.to_pylist()
    assert (row["vessel"], row["lat"]) == ("Möwe", 54)
    assert (row["sog"], row["length"]) == pytest.approx((10, 30.48))


def test_sentinels_become_nan_and_keywords_become_codes(reader):
    header = "MMSI,BaseDateTime,LAT,LON,SOG,COG,Heading,Status,VesselType,Length"
    rows = ["102.3,-49.6,511,15,0,0", "0,-60.6,0,At anchor,Tanker,n/a"]
    log = reader([header, *(f"{n},2024-03-04T12:00:00,40,-74,{row}" for n, row in enumerate(rows))])
    for column, value in {"sog": 0, "cog": 349, "heading": 0, "status": 1, "ship_type": 80}.items():
        np.testing.assert_array_equal(log.positions[column], [np.nan, value])
    assert np.isnan(log.positions["length"]).all()


def test_signed_courses_convert_to_bearings(reader):
    log = reader(["mmsi,t,lat,lon,course", "1,0,50,4,-90", "1,1,50,4,90"])
    assert log.positions["cog"].to_pylist() == [270, 90]


def test_speed_and_course_derive_from_previous_fix(reader):
    log = reader(
        ["boat,t,lat,lon", "a,0,0,179.995", "a,240,0,-179.995", "a,300,0,-179.995", "b,9,1,1"]
    )
    np.testing.assert_allclose(log.positions["sog"], [np.nan, 9.016, 0, np.nan], atol=1e-3)
    np.testing.assert_allclose(log.positions["cog"], [np.nan, 90, np.nan, np.nan])


@settings(max_examples=40)
@given(
    reports=st.lists(
        st.tuples(
            st.sampled_from("abc"),
            st.integers(0, 20),
            st.sampled_from([50, 50.01, 50.02, 91]),
            st.sampled_from(["", "30", "40"]),
        ),
        max_size=30,
    ),
    now=st.integers(0, 20),
)
def test_row_counts_balance_and_output_is_causal(reader, reports, now):
    def read_until(end):
        rows = [f"{v},{NOON + t},{lat},4,{size}" for v, t, lat, size in reports if t <= end]
        return reader(["ship,time,lat,lon,length", f"a,{NOON},50,4,", *rows])

    full_log, partial_log = read_until(20), read_until(now)
    assert len(full_log.positions) + sum(full_log.dropped.values()) == 1 + len(reports)
    keys = [(row["vessel"], row["time"]) for row in full_log.positions.to_pylist()]
    assert keys == sorted(set(keys))
    expected = full_log.positions.filter(full_log.positions["time"].to_numpy() <= NOON + now)
    for column in expected.column_names:
        np.testing.assert_array_equal(expected[column], partial_log.positions[column])


@pytest.mark.parametrize("block_size", [64, 1 << 20])
def test_malformed_line_drops_only_that_line(reader, monkeypatch, block_size):
    monkeypatch.setattr(files, "BLOCK_SIZE", block_size)
    names = ['"Kite', "Kite", "Kite", 'Kite"', "Kite, the", "Kite"]
    rows = [f"{n},{NOON},55.5,-12.25,9.5,{name}" for n, name in enumerate(names)]
    log = reader("\n".join([HEADER, *rows, ROW[:28]]).encode())
    assert log.positions["vessel"].to_pylist() == ["0", "1", "2", "3", "5"]
    assert log.dropped == {"lines that do not fit the header": 2}


def test_minority_of_invalid_cells_adds_note(reader):
    log = reader([HEADER, ROW, ROW.replace("219", "220").replace("9.5", "fast")])
    assert any("sog" in note and "'fast'" in note for note in log.notes)


@pytest.mark.parametrize(
    ("lines", "columns", "cause"),
    [
        (["mmsi,epoch,Breite,lon", ROW], {}, "recognized as lat.*Breite.*--column lat=NAME"),
        ([ROW], {}, "add a header row"),
        ([HEADER, ROW], {"sog": "Fahrt"}, "named Fahrt"),
        (["mmsi,epoch,lat,lon,sog,lat", ROW], {}, "two columns named lat"),
        ([HEADER, ROW.replace("219000001", "2.19E+08")], {}, "rounded its digits"),
        ([HEADER, ROW.replace("55.5", "6150000")], {}, "degrees within"),
        ([HEADER, ROW.replace("55.5", "north")], {}, "not numbers, such as 'north'"),
        ([HEADER, ROW.replace("55.5", "91")], {}, "no usable position.*1 positions not available"),
        (["mmsi,date,time,lat,lon", "1,2024-03-04,930,50,4"], {}, "plain numbers"),
        ([HEADER], {}, "no usable position"),
        (f"{HEADER}\n{ROW}".encode("utf-16"), {}, "UTF-8"),
        ("ship,t,lat,lon\nSjø,1,50,4".encode("cp1252"), {}, "UTF-8"),
        (b"PAR1 and then nothing", {}, "not a readable Parquet"),
    ],
)
def test_errors_name_file_and_cause(reader, lines, columns, cause):
    with pytest.raises(InputError, match=cause) as exc_info:
        reader(lines, columns=columns)
    assert "log.csv" in str(exc_info.value)
