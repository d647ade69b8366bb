import pytest

from tidetune.maritime.maft.generate import generate_dataset


@pytest.fixture(scope="session")
def small_dataset(tmp_path_factory):
    return generate_dataset(tmp_path_factory.mktemp("maft"), groups=24, image_size=32)
