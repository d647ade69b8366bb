import pytest

from tests.dashboards.grafana.searches import make_grafana_searches
from tidetune.storage.record.repository import RecordRepository


@pytest.fixture(scope="module")
def records(record_url, tmp_path_factory):
    """A PostgreSQL record that contains every search from `make_grafana_searches`."""
    records = RecordRepository(tmp_path_factory.mktemp("store"), record_url)
    for search, rows in make_grafana_searches().values():
        records.create(search, rows)
    yield records
    records.shared_database.engine.dispose()
