"""Uploads the dashboards to a Grafana server. Fixed UIDs make the upload idempotent."""

from typing import Any

from tidetune.core.errors import InputError
from tidetune.dashboards.grafana.checksums import add_dashboard_checksum, is_dashboard_unedited
from tidetune.dashboards.grafana.client import GrafanaClient
from tidetune.dashboards.grafana.datasource import (
    WarningCallback,
    prepare_datasource,
    resolve_postgresql_url,
)
from tidetune.dashboards.grafana.definitions import build_dashboards
from tidetune.dashboards.urls import UID_PREFIX

_SKIP_MESSAGE = "Skipped {}, which was edited in Grafana. To replace it, pass --overwrite."


def push_dashboards(
    url: str,
    db: str | None,
    db_address: str | None,
    warn: WarningCallback,
    prefix: str = UID_PREFIX,
    overwrite: bool = False,
) -> dict[str, str]:
    """Create or update the dashboards, and return their URLs by title.

    An edited dashboard or data source is skipped with a warning, unless `overwrite`.
    """
    grafana = GrafanaClient(url)
    grafana.send_request("GET", "/health")
    datasource_path = f"/datasources/uid/{prefix}"
    existing = grafana.get_resource(datasource_path)
    if existing and existing.get("readOnly"):
        raise InputError(
            f"Grafana at {grafana.url} loads these dashboards from provisioning files, so they "
            "are read-only. Update the files with `tidetune dashboards export`."
        )
    database_url = resolve_postgresql_url(db)
    if grafana.get_resource(f"/folders/{prefix}") is None:
        grafana.send_request("POST", "/folders", {"uid": prefix, "title": prefix})

    datasource = prepare_datasource(
        database_url, grafana.url, prefix, db_address, warn, None if overwrite else existing
    )
    if datasource is None:
        datasource = existing
        warn(_SKIP_MESSAGE.format(f"the data source {prefix}"))
    elif existing:
        is_default = existing.get("isDefault", False)
        grafana.send_request("PUT", datasource_path, datasource | {"isDefault": is_default})
    else:
        grafana.send_request("POST", "/datasources", datasource)

    urls = {}
    for dashboard in build_dashboards(prefix):
        if not _push_dashboard(grafana, dashboard, prefix, overwrite):
            warn(_SKIP_MESSAGE.format(f"the dashboard {dashboard['title']!r}"))
        urls[dashboard["title"]] = f"{grafana.url}/d/{dashboard['uid']}"

    try:
        grafana.send_request("GET", f"{datasource_path}/health")
    except InputError as error:
        warn(
            f"Warning: the dashboards will be empty until Grafana can reach the database at "
            f"{datasource['url']}. If Grafana needs another address, pass --db-address. {error}"
        )
    return urls


def _push_dashboard(
    grafana: GrafanaClient, dashboard: dict[str, Any], folder_uid: str, overwrite: bool
) -> bool:
    """Return False if the stored dashboard is edited, and so was kept."""
    path = f"/dashboards/uid/{dashboard['uid']}"
    if (existing := grafana.get_resource(path)) and not overwrite:
        if not is_dashboard_unedited(existing["dashboard"]):
            return False
        folder_uid = existing.get("meta", {}).get("folderUid", folder_uid)  # users may move it
    body = {"dashboard": dashboard, "folderUid": folder_uid, "overwrite": True}
    grafana.send_request("POST", "/dashboards/db", body)
    # Grafana may migrate the JSON to its own schema version, which must not count as an edit.
    stored = grafana.send_request("GET", path)["dashboard"]
    if not is_dashboard_unedited(stored):
        body["dashboard"] = add_dashboard_checksum(stored)
        grafana.send_request("POST", "/dashboards/db", body)
    return True
