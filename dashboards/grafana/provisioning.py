"""Writes the dashboards and their data source as Grafana provisioning files."""

import io
import json
import re
from functools import partial
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from tidetune.core.utils.atomic_write import write_file
from tidetune.core.utils.output_files import check_output_file
from tidetune.dashboards.grafana.checksums import is_dashboard_unedited
from tidetune.dashboards.grafana.datasource import PASSWORD_VARIABLE, build_datasource
from tidetune.dashboards.grafana.definitions import build_dashboards
from tidetune.dashboards.urls import UID_PREFIX
from tidetune.storage.record.readonly_role import READER_ROLE

ENVIRONMENT_VARIABLES = (
    "TIDETUNE_DB_ADDRESS",
    "TIDETUNE_DB_NAME",
    "TIDETUNE_DB_SSLMODE",
    PASSWORD_VARIABLE,
)


def export_dashboards(
    output_directory: Path, mounted_at: str, overwrite: bool = False
) -> list[Path]:
    # Use $NAME: Grafana expands ${NAME} twice, which corrupts a password that contains "$".
    address, database, sslmode, password = (f"${name}" for name in ENVIRONMENT_VARIABLES)
    datasource = build_datasource(UID_PREFIX, address, database, sslmode, READER_ROLE, password)
    provider = {
        "name": UID_PREFIX,
        "type": "file",
        "folder": UID_PREFIX,
        "folderUid": UID_PREFIX,
        "allowUiUpdates": False,
        "updateIntervalSeconds": 30,
        "options": {"path": f"{mounted_at.rstrip('/')}/dashboards/{UID_PREFIX}"},
    }
    files = {
        f"datasources/{UID_PREFIX}.yaml": _dump_yaml(
            {"apiVersion": 1, "datasources": [datasource]}
        ),
        f"dashboards/{UID_PREFIX}.yaml": _dump_yaml({"apiVersion": 1, "providers": [provider]}),
    }
    for dashboard in build_dashboards():
        files[f"dashboards/{UID_PREFIX}/{dashboard['uid']}.json"] = (
            json.dumps(dashboard, indent=2) + "\n"
        )
    for name, text in files.items():
        is_json = name.endswith(".json")
        is_own_output = _is_unedited_json if is_json else partial(_is_unedited_yaml, text.encode())
        check_output_file(output_directory / name, overwrite, is_own_output)
    return [write_file(output_directory / name, text) for name, text in files.items()]


def _is_unedited_json(content: bytes) -> bool:
    try:
        dashboard = json.loads(content)
    except ValueError:
        return False
    return isinstance(dashboard, dict) and is_dashboard_unedited(dashboard)


def _is_unedited_yaml(expected: bytes, content: bytes) -> bool:
    """Ignore the provider's `path`, the last key, which depends on `mounted_at`."""
    path_pattern = re.compile(rb"path:\s[^#]*?/dashboards/%b'?\n\Z" % UID_PREFIX.encode())
    return path_pattern.sub(b"", expected) == path_pattern.sub(b"", content)


def _dump_yaml(content: dict[str, Any]) -> str:
    buffer = io.StringIO()
    YAML().dump(content, buffer)
    return buffer.getvalue()
