"""Dashboard URLs. Does not import the Grafana SDK, which is slow to load."""

from urllib.parse import urlsplit

from tidetune.storage.record.views import get_search_key

UID_PREFIX = "tidetune"
"""The UID of the Grafana folder and data source, and the prefix of each dashboard UID."""


def get_dashboard_path(dashboard: str, prefix: str = UID_PREFIX) -> str:
    return f"/d/{prefix}-{dashboard}"


def sanitize_url(grafana_url: str) -> str:
    """Strip the credentials, query, fragment and trailing slash from `grafana_url`."""
    parts = urlsplit(grafana_url.strip())
    host = parts.netloc.rpartition("@")[2]
    return parts._replace(netloc=host, query="", fragment="").geturl().rstrip("/")


def get_dashboard_url(grafana_url: str, search: str) -> str:
    path = get_dashboard_path("search")
    return f"{sanitize_url(grafana_url)}{path}?var-search={get_search_key(search)}"
