import pytest


@pytest.fixture(scope="session")
def write(tmp_path_factory):
    """Return a function that writes `content`, text lines or bytes, to a new file."""

    def write_file(content, name="log.csv"):
        path = tmp_path_factory.mktemp("files") / name
        if not isinstance(content, bytes):
            content = "".join(f"{line}\n" for line in content).encode()
        path.write_bytes(content)
        return path

    return write_file
