"""No command replaces a file that it did not write, unless given --overwrite."""

import pytest

from tests.runners import build_blob_config, invoke_cli, search_in_process
from tidetune.core.errors import InputError
from tidetune.core.utils.output_files import check_output_file
from tidetune.maritime.mfgcn.generate import generate_dataset


@pytest.fixture(scope="module")
def inputs(blobs, tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    content = build_blob_config(blobs, budget={"trials": 1, "epochs": 1})
    search_in_process(content, blobs, directory / "store")
    generate_dataset(str(directory / "data"), segments=20)
    return directory


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("report toy --store {inputs}/store --out page.html", "page.html"),
        ("data show {inputs}/data --no-check --sheet sheet.png", "sheet.png"),
        ("data show {inputs}/data --no-check --sheet sheet.jpg", "sheet.jpg"),
        ("init maft --out {count}.yaml", "tidetune.schema.json"),
        ("dashboards export . --mounted-at /{count}", "dashboards/tidetune.yaml"),
        ("dashboards export .", "dashboards/tidetune/tidetune-search.json"),
    ],
)
def test_only_own_output_is_replaced(inputs, tmp_path, monkeypatch, command, name):
    def run_command(count, *options):
        return invoke_cli(*command.format(inputs=inputs, count=count).split(), *options)

    monkeypatch.chdir(tmp_path)
    path = tmp_path / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text('{"owner": "user"}')
    assert "--overwrite" in run_command(0).expect_error()
    assert [file.read_text() for file in tmp_path.rglob("*.*")] == ['{"owner": "user"}']
    assert run_command(1, "--overwrite").code == 0
    assert b'{"owner": "user"}' not in path.read_bytes()
    assert run_command(2).code == 0


def test_explain_checks_output_before_loading_model(tmp_path):
    (path := tmp_path / "page.html").write_text("<!doctype html><title>Notes</title>")
    assert "--overwrite" in invoke_cli("explain", "absent", "absent", "--out", path).expect_error()


def test_report_never_replaces_record(inputs):
    path = next((inputs / "store").rglob("*.sqlite"))
    result = invoke_cli("report", "toy", "--store", inputs / "store", "--out", path, "--overwrite")
    assert "never replaced" in result.expect_error()


def test_input_is_recognized_through_symlink(tmp_path):
    (source := tmp_path / "data.parquet").write_text("rows")
    (link := tmp_path / "link.parquet").symlink_to(source)
    for output_path, input_path in ((link, source), (source, link)):
        with pytest.raises(InputError, match="never replaced"):
            check_output_file(output_path, overwrite=True, inputs=[input_path])
