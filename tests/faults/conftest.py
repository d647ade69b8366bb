import pytest

from tests.clusters import Cluster
from tests.faults.environment import UserEnvironment


@pytest.fixture(scope="module")
def shared_cluster(minio, postgres):
    """A head without CPUs and two workers, with the credentials in the nodes' environment."""
    with Cluster(minio.get_environment() | {"PGPASSWORD": postgres.password}) as cluster:
        cluster.workers = [cluster.add_node(num_cpus=1) for _ in range(2)]
        yield cluster


@pytest.fixture
def env(tmp_path, bucket, database):
    return UserEnvironment(tmp_path, bucket, database)
