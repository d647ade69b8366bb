import os
import signal
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

from tests import servers

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Isolate tests from external services, and from the developer's credentials and stores.
for name in [name for name in os.environ if name.startswith(("AWS_", "TIDETUNE_", "RAY_", "PG"))]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    OMP_WAIT_POLICY="PASSIVE",  # idle OpenMP threads would spin on the other test process's core
)

# Background shell jobs ignore SIGINT, and the subprocesses that tests interrupt inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("../shared/data is missing")
    return directory


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with servers.Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(minio, monkeypatch):
    """The URI of a new, empty bucket, with the AWS variables set for it."""
    for name, value in minio.get_environment().items():
        monkeypatch.setenv(name, value)
    name = f"test-{uuid.uuid4().hex[:12]}"
    minio.create_client().create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture(scope="session")
def postgres():
    with servers.Postgres() as server:
        yield server


@pytest.fixture
def database(postgres):
    """The URL of a new, empty PostgreSQL database."""
    return postgres.create_database()


@pytest.fixture(scope="session")
def blobs(tmp_path_factory):
    """A small dataset for `tests.toys.Blobs`. Session-scoped, so tests must not modify it."""
    from tests.toys import write_blobs

    return write_blobs(tmp_path_factory.mktemp("blobs"), groups=400)
