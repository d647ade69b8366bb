"""Dashboard assembly: template variables, navigation links and data source references."""

from collections.abc import Sequence
from inspect import cleandoc
from typing import Any

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models.common import DataSourceRef
from grafana_foundation_sdk.models.dashboard import (
    Dashboard,
    DashboardLinkType,
    VariableOption,
    VariableRefresh,
    VariableSort,
)

from tidetune.dashboards.grafana.datasource import PLUGIN_ID

# Without pluginVersion, Grafana migrates an xychart as the legacy format and drops its series.
PLUGIN_VERSION = "11.6.0"


def build_variable(name: str, label: str, options_sql: str) -> dashboard.QueryVariable:
    """`options_sql` selects ordered (label, value) rows. Values are keys or numbers, not names."""
    # Grafana 13 raises an error on a variable without rows.
    query = (
        f"WITH options (__text, __value) AS (\n{cleandoc(options_sql)}\n)\n"
        "SELECT __text, __value FROM options\n"
        "UNION ALL SELECT 'none', '-1' WHERE NOT EXISTS (SELECT FROM options)"
    )
    return (
        dashboard.QueryVariable(name)
        .label(label)
        .query(query)
        .refresh(VariableRefresh.ON_DASHBOARD_LOAD)
        .sort(VariableSort.DISABLED)
        .allow_custom_value(False)
    )


def select_all_options(query_variable: dashboard.QueryVariable) -> dashboard.QueryVariable:
    all_option = VariableOption(text=["All"], value=["$__all"])
    return query_variable.multi(True).include_all(True).current(all_option)


def assemble_dashboard(
    prefix: str,
    name: str,
    title: str,
    variables: Sequence[dashboard.QueryVariable],
    panels: Sequence[Any],
    show_time_picker: bool = False,
) -> Dashboard:
    """Lay out `panels` in order on the 24-column grid, with UID `prefix`-`name`."""
    datasource = DataSourceRef(type_val=PLUGIN_ID, uid=prefix)
    navigation = (
        dashboard.DashboardLink("Dashboards")
        .type(DashboardLinkType.DASHBOARDS)
        .tags([prefix])
        .include_vars(True)
    )
    builder = (
        dashboard.Dashboard(title)
        .uid(f"{prefix}-{name}")
        .tags([prefix])
        .time("now-24h", "now")
        .timepicker(dashboard.TimePicker().hidden(not show_time_picker))
        .refresh("30s")
        .link(navigation)
        .variables([query_variable.datasource(datasource) for query_variable in variables])
    )
    for panel_id, panel in enumerate(panels, start=1):
        model = panel.id(panel_id).datasource(datasource).build()
        model.plugin_version = PLUGIN_VERSION
        for target in model.targets:
            target.datasource = datasource
        builder.with_panel(panel)
    return builder.build()
