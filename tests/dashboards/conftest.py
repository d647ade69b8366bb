import pytest

from tests.dashboards.browser import launch_chromium
from tests.dashboards.factories import make_all_searches
from tests.dashboards.grafana.viewer import READER_PASSWORD, connect_as_reader, make_query_runner
from tidetune.storage.record.readonly_role import READER_ROLE, create_reader_role
from tidetune.storage.record.repository import RecordRepository


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def record_url(postgres):
    return postgres.create_database()


@pytest.fixture(scope="module")
def records(record_url, tmp_path_factory):
    """A PostgreSQL record that contains every search from `make_all_searches`."""
    records = RecordRepository(tmp_path_factory.mktemp("store"), record_url)
    for search, rows in make_all_searches().values():
        records.create(search, rows)
    yield records
    records.shared_database.engine.dispose()


@pytest.fixture(scope="module")
def query(records, record_url):
    """Runs SQL as the read-only role."""
    create_reader_role(records.shared_database, READER_ROLE, READER_PASSWORD)
    with connect_as_reader(record_url) as connection:
        yield make_query_runner(connection)
