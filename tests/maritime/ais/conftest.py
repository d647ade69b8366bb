import pytest

from tidetune.maritime.ais import read_ais


@pytest.fixture(scope="session")
def reader(write):
    return lambda content, **options: read_ais([write(content)], **options)
