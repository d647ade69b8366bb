import pytest

from tidetune.maritime.mfgcn.generate import generate_dataset
from tidetune.maritime.mfgcn.task import MfgcnTask


@pytest.fixture(scope="session")
def simulated_dataset(tmp_path_factory):
    return generate_dataset(tmp_path_factory.mktemp("mfgcn") / "data", segments=100)


@pytest.fixture(scope="session")
def task(simulated_dataset):
    return MfgcnTask(simulated_dataset.info)


@pytest.fixture(scope="session")
def seine_logs(shared_data):
    return sorted((shared_data / "ais_nmea").glob("ais_vernon_*.log.gz"))
