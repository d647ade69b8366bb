"""Emulates Grafana's dashboard loading: resolves variables in order, then runs panel SQL.

test_grafana_packages.py checks the variable interpolation against Grafana's packages.
"""

import re
import time
from datetime import UTC, datetime

import psycopg
from psycopg.rows import dict_row

from tidetune.dashboards.grafana.definitions import build_dashboards
from tidetune.storage.record.database import parse_url
from tidetune.storage.record.readonly_role import READER_ROLE

READER_PASSWORD = "it's 100% $ecret"
SECONDS_PER_DAY = 24 * 3600


def connect_as_reader(url, role=READER_ROLE, password=READER_PASSWORD):
    url = parse_url(url)
    address = {"host": url.host, "port": url.port, "dbname": url.database}
    # Grafana does not reuse prepared statements, so prepare_threshold=None disables them.
    options = {"autocommit": True, "row_factory": dict_row, "prepare_threshold": None}
    return psycopg.connect(user=role, password=password, **address, **options)


def interpolate_variables(sql, values):
    """Substitute `values` into `sql`. A list represents a multi-value variable."""

    def format_match(match):
        value = values[match[1]]
        if isinstance(value, list):
            return ",".join("'" + item.replace("'", "''") + "'" for item in value)
        return value.replace("'", "''")

    return re.sub(r"\$\{(\w+)\}", format_match, sql)


def expand_macros(sql, since, until, points=100):
    start, end = (
        f"'{datetime.fromtimestamp(timestamp, UTC).isoformat()}'" for timestamp in (since, until)
    )
    sql = sql.replace("$__interval_ms", str(int(max(10, (until - since) / points) * 1000)))
    sql = sql.replace("$__timeFrom()", start).replace("$__timeTo()", end)
    sql = re.sub(r"\$__timeFilter\((\w+)\)", rf"\1 BETWEEN {start} AND {end}", sql)
    return re.sub(r"\$__unixEpochFilter\((\w+)\)", rf"\1 >= {since:.0f} AND \1 <= {until:.0f}", sql)


def make_query_runner(connection, since=None, until=None):
    """Return a SQL runner. The default range is -24 h to +2 h, to include future heartbeats."""
    since, until = since or time.time() - SECONDS_PER_DAY, until or time.time() + 2 * 3600
    return lambda sql: connection.execute(expand_macros(sql, since, until)).fetchall()


class DashboardViewer:
    def __init__(self, query, dashboard, **overrides):
        """`dashboard` is a title or a JSON model. `overrides` sets variables, as a URL does."""
        if isinstance(dashboard, str):
            dashboard = next(entry for entry in build_dashboards() if entry["title"] == dashboard)
        self.query, self.dashboard, self.values, self.options = query, dashboard, {}, {}
        for variable in dashboard["templating"].get("list", []):
            name = variable["name"]
            rows = query(interpolate_variables(variable["query"], self.values))
            self.options[name] = {row["__text"]: row["__value"] for row in rows}
            choices = [row["__value"] for row in rows]
            value = overrides.get(name, choices if variable["includeAll"] else choices[0])
            self.values[name] = [value] if variable["multi"] and isinstance(value, str) else value

    def iter_panels(self):
        """Yield (panel, variable values), once per value for a repeated panel."""
        for panel in self.dashboard["panels"]:
            repeat = panel.get("repeat")
            for binding in [{repeat: [value]} for value in self.values[repeat]] if repeat else [{}]:
                yield panel, self.values | binding

    def query_panel(self, panel, values):
        return [
            self.query(interpolate_variables(target["rawSql"], values))
            for target in panel["targets"]
        ]

    def query_by_title(self, title, **values):
        """Return the rows of each query of the panel whose title starts with `title`."""
        (panel,) = [entry for entry in self.dashboard["panels"] if entry["title"].startswith(title)]
        return self.query_panel(panel, self.values | values)
