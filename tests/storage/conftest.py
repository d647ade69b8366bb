import pytest

from tidetune.storage.record.repository import RecordRepository


@pytest.fixture(params=["directory", "bucket", "sqlite", "postgresql"])
def open_repository(request, tmp_path):
    """A factory of independent `RecordRepository` objects on one backend, as on separate hosts."""
    store = request.getfixturevalue("bucket") if request.param == "bucket" else tmp_path
    db = {"sqlite": f"sqlite:///{tmp_path}/new/all.db"}.get(request.param)
    db = request.getfixturevalue("database") if request.param == "postgresql" else db
    return lambda: RecordRepository(store, db)
