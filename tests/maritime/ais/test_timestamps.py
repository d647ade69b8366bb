from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidetune.core.errors import InputError

EPOCH = datetime(2024, 3, 15, 14, 5, 9, tzinfo=UTC).timestamp()
PARIS = ZoneInfo("Europe/Paris")


def build_log(*times):
    return ["mmsi;time;lat;lon", *(f"1;{time};50;4" for time in times)]


def get_times(log):
    return log.positions["time"].to_pylist()


@pytest.mark.parametrize(
    "timestamp",
    [
        "2024-03-15T14:05:09Z",
        "2024-03-15 09:05:09 -0500",
        "2024-03-15 14:05:09 UTC",
        "2024/03/15 19:35:09 GMT+5:30",
        "Fri, 15 Mar 2024 14:05:09 GMT",
        *(f"{EPOCH * ticks_per_second:.0f}" for ticks_per_second in (1, 1e3, 1e6, 1e9)),
    ],
)
def test_explicit_offset_overrides_timezone_option(reader, timestamp):
    assert get_times(reader(build_log(timestamp), timezone="Asia/Tokyo")) == [EPOCH]


@pytest.mark.parametrize(
    "timestamp",
    [
        "2024-03-15 15:05:09",
        "15/03/2024 15:05:09",
        "3/15/24 3:05:09 PM",
        "15.03.2024 15:05:09 MEZ",
        "15-Mar-24 15:05:09,000",
        "March 15, 2024 3:05:09\u202fpm",
        "20240315150509",
        "20240315_150509",
    ],
)
def test_naive_timestamp_requires_timezone(reader, timestamp):
    for zone in ("Europe/Paris", "+01:00", "UTC+1"):
        assert get_times(reader(build_log(timestamp), timezone=zone)) == [EPOCH]
    assert get_times(reader(build_log(timestamp), need_times=False)) == [EPOCH + 3600]
    with pytest.raises(InputError, match=r"log\.csv.*no time zone.*--timezone"):
        reader(build_log(timestamp))


@settings(max_examples=60)
@given(
    datetimes=st.lists(
        st.datetimes(datetime(2000, 1, 1), datetime(2040, 1, 1)), min_size=1, max_size=3
    ),
    order=st.sampled_from(["dmy", "mdy"]),
)
def test_date_order_is_inferred_or_required(reader, datetimes, order):
    time_format = {"dmy": "%d/%m/%Y %H:%M:%S", "mdy": "%m/%d/%Y %H:%M:%S"}[order]
    lines = build_log(*(value.strftime(time_format) for value in datetimes))
    expected = sorted({value.replace(microsecond=0, tzinfo=UTC).timestamp() for value in datetimes})
    assert get_times(reader(lines, timezone="UTC", date_order=order)) == expected
    if any(m.day > 12 for m in datetimes) or all(m.day == m.month for m in datetimes):
        assert get_times(reader(lines, timezone="UTC")) == expected
    else:
        with pytest.raises(InputError, match="--date-order"):
            reader(lines, timezone="UTC")


def test_dotted_dates_default_to_day_first(reader):
    def get_start_date(*times):
        return reader(build_log(*times), timezone="UTC").summarize()["start"][:10]

    assert get_start_date("03.04.2024 10:00") == "2024-04-03"
    assert get_start_date("03.04.2024 10:00", "03.15.2024 10:00") == "2024-03-04"


@pytest.mark.parametrize(
    ("times", "options", "cause"),
    [
        (["13/01/2024 10:00", "01/14/2024 10:00"], {}, "day first.*month first"),
        (["13/01/2024 10:00"], {"date_order": "mdy"}, "contradicts --date-order"),
        (["13/01/2024 10:00"], {"date_order": "ymd"}, "dmy or mdy"),
        (["2024-01-13", "2024-01-14"], {}, "no time of day"),
        (["24-03-04 10:00"], {}, "cannot be parsed"),
        (["2024-02-30 10:00"], {}, "cannot be parsed"),
        (["45355.38", "45355.39"], {}, "spreadsheet"),
        (["2024-01-13 10:00"], {"timezone": "Paris"}, "'Paris' is not known"),
    ],
)
def test_rejects_ambiguous_or_invalid_timestamps(reader, times, options, cause):
    with pytest.raises(InputError, match=cause):
        reader(build_log(*times), **{"timezone": "UTC"} | options)


def test_relative_seconds_are_read_with_note(reader):
    log = reader(build_log(0, 10.5))
    assert get_times(log) == [0, 10.5]
    assert any("not dates" in note for note in log.notes)


def test_invalid_timestamps_are_dropped(reader):
    log = reader(build_log(EPOCH, EPOCH + 1, EPOCH + 2, 0, "soon", ""))
    assert log.dropped == {"positions without a readable time": 3}


@pytest.mark.parametrize("by_vessel", [False, True])
@pytest.mark.parametrize(
    ("zone", "start_time"),
    [
        ("Europe/Paris", "2023-10-28T23:00Z"),
        ("Europe/Paris", "2024-03-30T23:00Z"),
        ("America/Santiago", "2024-04-07T01:00Z"),
        ("Australia/Lord_Howe", "2024-04-06T13:00Z"),
    ],
)
def test_log_resolves_across_dst_transition(reader, zone, start_time, by_vessel):
    start = datetime.fromisoformat(start_time).timestamp()
    fixes = [(vessel, start + 300 * step) for step in range(48) for vessel in "ab"]
    rows = [
        f"{vessel},{datetime.fromtimestamp(time, ZoneInfo(zone)):%F %T},50,4"
        for vessel, time in (sorted(fixes) if by_vessel else fixes)
    ]
    log = reader(["ship,time,lat,lon", *rows], timezone=zone)
    assert get_times(log) == [time for _, time in sorted(fixes)]


@pytest.mark.parametrize("ambiguous_time", ["2023-10-29 02:30", "2024-03-31 02:30"])
def test_unresolvable_dst_time_is_dropped(reader, ambiguous_time):
    log = reader(build_log("2023-06-01 12:00", ambiguous_time), timezone="Europe/Paris")
    assert get_times(log) == [datetime(2023, 6, 1, 12, tzinfo=PARIS).timestamp()]
    assert log.dropped == {"times that a clock change skips or leaves in doubt": 1}
