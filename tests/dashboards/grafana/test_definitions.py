"""Dashboard JSON: schema validation, and invariants that the schemas do not cover."""

import copy
import itertools
import json
import re
import subprocess
import sys

import jsonschema
import pytest

from tests.dashboards.grafana import contracts
from tidetune.dashboards.grafana.definitions import build_dashboards
from tidetune.dashboards.urls import get_dashboard_url

DASHBOARDS = build_dashboards()
parametrize_dashboards = pytest.mark.parametrize(
    "dashboard", DASHBOARDS, ids=lambda dashboard: dashboard["uid"]
)


def validate_dashboard(dashboard):
    contracts.validate_schema(dashboard, "dashboard", "Dashboard")
    for panel in dashboard["panels"]:
        panel_type, field_config = panel["type"], panel["fieldConfig"]
        contracts.validate_schema(panel["options"], panel_type, "Options")
        if panel_type == "stat":
            continue
        defaults = field_config["defaults"]["custom"]
        contracts.validate_schema(defaults, panel_type, "FieldConfig")
        for override in field_config["overrides"]:
            custom = {
                change["id"].removeprefix("custom."): change["value"]
                for change in override["properties"]
                if change["id"].startswith("custom.")
            }
            contracts.validate_schema(defaults | custom, panel_type, "FieldConfig")
    for panel in dashboard["panels"]:
        for override in panel["fieldConfig"]["overrides"]:
            for change in override["properties"]:
                if not change["id"].startswith(("custom.", "links")):
                    contracts.validate_schema(
                        {change["id"]: change["value"]}, "dashboard", "FieldConfig"
                    )


@contracts.requires_contracts
@parametrize_dashboards
def test_dashboard_matches_schema(dashboard):
    validate_dashboard(dashboard)


@contracts.requires_contracts
def test_validation_rejects_misspelled_override():
    dashboard = copy.deepcopy(DASHBOARDS[0])
    misspelled = {"id": "custom.hiden", "value": True}
    dashboard["panels"][1]["fieldConfig"]["overrides"][0]["properties"].append(misspelled)
    with pytest.raises(jsonschema.ValidationError, match="hiden"):
        validate_dashboard(dashboard)


@parametrize_dashboards
def test_panels_have_metadata_and_do_not_overlap(dashboard):
    panels, cells = dashboard["panels"], []
    assert len({panel["id"] for panel in panels}) == len(panels)
    for panel in panels:
        assert panel["pluginVersion"] == "11.6.0"
        assert {target["datasource"]["uid"] for target in panel["targets"]} == {"tidetune"}
        x, y, width, height = (panel["gridPos"][name] for name in "xywh")
        assert x + width <= 24
        cells += itertools.product(range(x, x + width), range(y, y + height))
    assert len(set(cells)) == len(cells)


@parametrize_dashboards
def test_variable_quoting_matches_cardinality(dashboard):
    variables = dashboard["templating"].get("list", [])
    queries = [variable["query"] for variable in variables]
    queries += [target["rawSql"] for panel in dashboard["panels"] for target in panel["targets"]]
    sql = "\n".join(queries)
    for variable in variables:
        name = variable["name"]
        expected_sql = f"ARRAY[${{{name}}}]::text[]" if variable["multi"] else f"= '${{{name}}}'"
        assert expected_sql in sql
        sql = sql.replace(expected_sql, "")
    assert not re.findall(r"\$(?!__)\S+", sql)


def test_links_reference_existing_dashboards_and_variables():
    by_uid = {dashboard["uid"]: dashboard for dashboard in DASHBOARDS}
    links = re.findall(r'"url": "/d/([\w-]+)\?([^"]+)"', json.dumps(DASHBOARDS))
    assert {uid for uid, _ in links} == by_uid.keys() - {
        "tidetune-searches",
        "tidetune-compare-searches",
    }
    for uid, parameters in links:
        variable_names = {variable["name"] for variable in by_uid[uid]["templating"]["list"]}
        assert set(re.findall(r"var-(\w+)", parameters)) <= variable_names
    for dashboard in DASHBOARDS:
        assert (
            [link["tags"] for link in dashboard["links"]] == [dashboard["tags"]] == [["tidetune"]]
        )


def test_dashboard_url_keeps_subpath_and_strips_credentials():
    assert (
        get_dashboard_url("https://me:secret@lab.example/grafana/", "harbour-1.2")
        == "https://lab.example/grafana/d/tidetune-search?var-search=harbour-1.2"
    )


def test_urls_and_report_do_not_import_torch_ray_or_grafana_sdk():
    script = (
        "import sys, tidetune.dashboards.urls, tidetune.dashboards.report;"
        "print({'torch', 'ray', 'grafana_foundation_sdk'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
