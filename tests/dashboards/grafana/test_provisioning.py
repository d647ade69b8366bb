"""The provisioning files, and the compose file that uses them."""

import json
import re
from pathlib import Path, PurePosixPath
from string import Template

import pytest
from ruamel.yaml import YAML

from tests.dashboards.cli_runner import run_cli
from tests.dashboards.grafana.viewer import READER_PASSWORD, connect_as_reader
from tidetune.core.errors import InputError
from tidetune.dashboards.grafana.definitions import build_dashboards
from tidetune.dashboards.grafana.provisioning import export_dashboards
from tidetune.storage.record.database import parse_url

COMPOSE_PATH = Path(__file__).parents[3] / "dashboards" / "compose" / "compose.yaml"
SERVICES = YAML(typ="safe").load(COMPOSE_PATH)["services"]


def test_compose_setup_provisions_dashboards_and_reader_role(tmp_path, database, monkeypatch):
    monkeypatch.setenv("TIDETUNE_DB", database)
    monkeypatch.setenv("TIDETUNE_READER_PASSWORD", READER_PASSWORD)
    for command in SERVICES["setup"]["command"][-1].split(" && "):
        run_cli(
            *(
                tmp_path if argument == "/provisioning" else argument
                for argument in command.split()[1:]
            )
        )
    assert all(READER_PASSWORD not in path.read_text() for path in tmp_path.rglob("*.*"))

    grafana = SERVICES["grafana"]
    (mount,) = [
        volume.split(":")[1] for volume in grafana["volumes"] if volume.startswith("provisioning:")
    ]

    def to_host_path(path):
        return tmp_path / PurePosixPath(path).relative_to(mount)

    (provider,) = YAML().load(tmp_path / "dashboards" / "tidetune.yaml")["providers"]
    files = to_host_path(provider["options"]["path"]).iterdir()
    assert {path.stem: json.loads(path.read_text()) for path in files} == {
        dashboard["uid"]: dashboard for dashboard in build_dashboards()
    }
    assert to_host_path(
        grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    ).is_file()

    url = parse_url(database)
    overrides = {
        "TIDETUNE_DB_ADDRESS": f"{url.host}:{url.port}",
        "TIDETUNE_DB_NAME": url.database,
        "TIDETUNE_READER_PASSWORD": READER_PASSWORD,
    }
    environment = {
        name: overrides.get(name, value) for name, value in grafana["environment"].items()
    }
    text = (tmp_path / "datasources" / "tidetune.yaml").read_text()
    (datasource,) = YAML().load(Template(text).substitute(environment))["datasources"]
    credentials = datasource["user"], datasource["secureJsonData"]["password"]
    datasource_url = f"postgresql://{datasource['url']}/{datasource['jsonData']['database']}"
    with connect_as_reader(datasource_url, *credentials) as connection:
        assert connection.execute("SELECT * FROM tidetune_report_searches").fetchall() == []


def test_compose_binds_loopback_without_default_secrets():
    assert {"grafana", "postgres", "s3", "ray"} <= SERVICES.keys()
    for service in SERVICES.values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))
        for name, value in service["environment"].items():
            if re.search("PASSWORD|KEY|TOKEN", name):
                assert re.fullmatch(r"\$\{\w+:\?[^}]+\}", value)
    build = SERVICES["setup"]["build"]
    assert (COMPOSE_PATH.parent / build["context"] / build["dockerfile"]).is_file()


def test_export_rejects_unwritable_directory(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Cannot write"):
        export_dashboards(tmp_path / "file", "/etc/grafana/provisioning")
