import gzip
import io
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidetune.core.errors import InputError
from tidetune.maritime.ais import read_ais
from tidetune.maritime.ais import reader as log
from tidetune.maritime.io import files

SENTENCE = b"2024-03-14 12:00:00,!AIVDM,1,1,,A,13HNvh@P0006oM0L668000000000,0*"


def build_csv(vessel, row_count=1):
    lines = (f"{vessel},{1_700_000_000 + second},50,4\n" for second in range(row_count))
    return ("mmsi,epoch,lat,lon\n" + "".join(lines)).encode()


def build_zip(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def test_reads_plain_gzip_and_zip_directory_with_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_SIZE", 500)
    members = {"a/3.csv": build_csv(3), "4.gz": gzip.compress(build_csv(4)), "README.txt": b"Hello"}
    contents = [build_csv(1, 100), gzip.compress(build_csv(2)), build_zip(members), b""]
    for index, content in enumerate(contents):
        (tmp_path / f"{index}.dat").write_bytes(content)
    calls = []
    result = read_ais([tmp_path], on_progress=lambda *call: calls.append(call))
    assert result.positions["vessel"].to_pylist() == ["1"] * 100 + ["2", "3", "4"]
    assert any("3.dat contains no vessel reports" in note for note in result.notes)
    assert len(calls) > len(contents)
    assert calls == sorted(calls)
    assert calls[-1] == (sum(map(len, contents)),) * 2


@pytest.mark.parametrize(
    ("build_content", "cause"),
    [
        (lambda: gzip.compress(build_csv(1, 99))[:-30], "corrupt or truncated"),
        (lambda: build_zip({"a.csv": build_csv(1)})[:-30], "corrupt or truncated"),
        (lambda: build_zip({}), "contains no logs"),
        (lambda: build_zip({"xl/workbook.xml": b""}), "Excel workbook"),
        (lambda: build_zip({"a.csv": bytes(20 << 20)}), "more than 200 times"),
        (lambda: gzip.compress(b"PAR1" + bytes(20 << 20)), "more than 200 times"),
        (
            lambda: gzip.compress(build_csv(1) + b"1,1700000000,50,4\n" * 1_200_000),
            "than 200 times",
        ),
        (lambda: build_zip(dict.fromkeys(map(str, range(10_001)), b"")), "limit of 10,000"),
        (lambda: b"x" * (5 << 20), "limit of 65,536"),
    ],
)
def test_rejects_corrupt_and_oversized_files(reader, build_content, cause):
    with pytest.raises(InputError, match=rf"log\.csv.*{cause}"):
        reader(build_content())


def test_rejects_report_count_over_limit(reader, monkeypatch):
    monkeypatch.setattr(log, "MAX_REPORTS", 10)
    with pytest.raises(InputError, match="limit of 10 reports"):
        reader(build_csv(1, 11))


def test_rejects_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv does not exist"):
        read_ais([tmp_path / "absent.csv"])


@settings(max_examples=150)
@given(
    original=st.sampled_from(
        [
            build_csv(1, 3),
            b'Ship;Date;Time;Lat;Lon;Status\n"a";14/03/2024;12:00;50,5;4 W;Moored\n',
            b"\\c:1565218798*53\\!AIVDM,1,1,,A,13HNvh@P0006oM0L668000000000,0*00\n" + SENTENCE,
            gzip.compress(build_csv(1), mtime=0),
        ]
    ),
    offset=st.integers(0, 130),
    removed=st.integers(0, 9),
    inserted=st.binary(max_size=4),
)
def test_corrupt_input_yields_valid_positions_or_input_error(
    reader, original, offset, removed, inserted
):
    try:
        result = reader(original[:offset] + inserted + original[offset + removed :], timezone="CET")
    except InputError as error:
        assert "log.csv" in str(error)
    else:
        assert all(abs(lat) <= 90 for lat in result.positions["lat"].to_pylist())
        assert result.summarize()["start"] <= result.summarize()["end"]
