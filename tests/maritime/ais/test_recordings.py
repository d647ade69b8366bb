import pytest

from tests.maritime.mfgcn.helpers import MIDNIGHT
from tidetune.core.errors import InputError
from tidetune.maritime.ais import read_ais
from tidetune.maritime.mfgcn.importer.ais_import import import_ais

HEADER = "mmsi,time,lat,lon"


def build_rows(vessel, start, suffix=""):
    return [f"{vessel},{start + time},{49 + time / 1e5},1.5{suffix}" for time in range(0, 100, 10)]


def test_import_rejects_overlapping_files(write, tmp_path):
    files = [write([HEADER, *build_rows(vessel, 0)], f"{vessel}.csv") for vessel in (1, 2)]
    with pytest.raises(InputError, match=r"1\.csv and .*2\.csv have relative times that overlap"):
        import_ais(tmp_path / "data", files)


def test_import_rejects_overlapping_recordings_in_one_file(write, tmp_path):
    file = write([f"{HEADER},encounter_id", *build_rows(1, 0, ",a"), *build_rows(2, 50, ",b")])
    with pytest.raises(InputError, match="recording a and recording b"):
        import_ais(tmp_path / "data", [file])


@pytest.mark.parametrize(
    ("starts", "column"), [((0, 90), ""), ((MIDNIGHT, MIDNIGHT), ""), ((0, 0), ",recording")]
)
def test_files_on_one_clock_have_no_overlap(write, starts, column):
    files = [
        write([HEADER + column, *build_rows(vessel, start, column and ",a")])
        for vessel, start in enumerate(starts, 1)
    ]
    assert read_ais(files).overlap is None
