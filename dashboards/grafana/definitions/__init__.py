"""Builds all dashboards in Grafana's JSON model."""

import json
from typing import Any

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from tidetune.dashboards.grafana.checksums import add_dashboard_checksum
from tidetune.dashboards.grafana.definitions import (
    cluster,
    compare,
    compare_searches,
    search,
    searches,
)
from tidetune.dashboards.urls import UID_PREFIX


def build_dashboards(prefix: str = UID_PREFIX) -> list[dict[str, Any]]:
    """`prefix` namespaces the UIDs, so that several sets can coexist on one server."""
    modules = (searches, search, compare, compare_searches, cluster)
    dashboards = [module.build_dashboard(prefix) for module in modules]
    return list(map(add_dashboard_checksum, json.loads(JSONEncoder().encode(dashboards))))
