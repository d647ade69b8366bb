import subprocess
import sys


def test_list_does_not_import_the_search_schema(tmp_path):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tidetune", "list", "--store", tmp_path],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "sqlalchemy" in imported
    assert "tidetune.search_spaces.schema" not in imported
