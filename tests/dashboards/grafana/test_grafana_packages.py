"""Runs query results through Grafana's interpolation, transformation, format and link code."""

import json
import os
import subprocess
import tempfile
from datetime import datetime
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.dashboards.factories import INJECTION_TEXT
from tests.dashboards.grafana.searches import (
    COMPLETE_SEARCHES,
    get_search_selection,
    make_grafana_searches,
)
from tests.dashboards.grafana.viewer import DashboardViewer, interpolate_variables
from tidetune.dashboards.grafana.definitions import build_dashboards
from tidetune.storage.record.views import get_search_key

pytestmark = pytest.mark.grafana

# @grafana/sql is AGPL-licensed, so PACKAGES are test-only and installed outside the checkout.
PACKAGES = ("@grafana/data@13.2.3", "@grafana/scenes@9.2.2", "@grafana/sql@13.2.3", "jsdom@31.3.0")


def install_packages():
    directory = Path(tempfile.gettempdir(), f"tidetune-test-grafana-{os.geteuid()}")
    marker_path = directory / "complete"
    if not marker_path.exists() or marker_path.read_text() != str(PACKAGES):
        options = ["--no-audit", "--no-fund", "--ignore-scripts", "--no-package-lock"]
        subprocess.run(["npm", "install", "--prefix", directory, *options, *PACKAGES], check=True)
        marker_path.write_text(str(PACKAGES))
    return directory / "node_modules"


def build_frame(ref_id, rows):
    """Build a data frame. Empty `rows` produce no fields, as in Grafana's data source."""
    field_types = {str: "string", datetime: "time", int: "number", float: "number"}
    fields = []
    for name in rows[0] if rows else ():
        values = [row[name] for row in rows]
        field_type = next(
            (field_types[type(value)] for value in values if value is not None), "string"
        )
        fields.append({"name": name, "type": field_type, "values": values})
    return {"refId": ref_id, "fields": fields}


def build_job(viewer, panel, values):
    variables = [
        {
            "name": name,
            "value": values[name],
            "multi": variable["multi"],
            "includeAll": variable["includeAll"],
        }
        | {"text": next((t for t, v in viewer.options[name].items() if v == values[name]), "")}
        for variable in viewer.dashboard["templating"].get("list", [])
        for name in [variable["name"]]
    ]
    ref_ids = [target["refId"] for target in panel["targets"]]
    frames = list(map(build_frame, ref_ids, viewer.query_panel(panel, values), strict=True))
    return {"panel": panel, "variables": variables, "frames": frames, "values": values}


@pytest.fixture(scope="module")
def rendered(query):
    """The input and output of Grafana's packages for every panel of every synthetic search."""
    jobs = [
        build_job(viewer, panel, values) | {"search": name}
        for name in [*make_grafana_searches(), "it's unknown"]
        for dashboard in build_dashboards()
        for search_key in [
            get_search_selection(dashboard, name) if name != "it's unknown" else name
        ]
        for viewer in [
            DashboardViewer(query, dashboard, search=search_key, trials=["0", "3", "5", "7"])
        ]
        for panel, values in viewer.iter_panels()
    ]
    process = subprocess.run(
        ["node", Path(__file__).with_name("grafana_packages.cjs")],
        input=json.dumps(jobs, default=lambda value: round(1000 * value.timestamp())),
        env=os.environ | {"NODE_PATH": str(install_packages())},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    results = json.loads(process.stdout.splitlines()[-1])
    return [job | result for job, result in zip(jobs, results, strict=True)]


def get_columns(rendered, search, title):
    panel = next(
        result
        for result in rendered
        if result["search"] == search and result["title"].startswith(title)
    )
    (frame,) = panel["frames"]
    return {field["heading"]: field for field in frame}


def test_viewer_interpolation_matches_grafana(rendered):
    for result in rendered:
        targets = result["panel"]["targets"]
        assert result["sql"] == [
            interpolate_variables(target["rawSql"], result["values"]) for target in targets
        ]


def test_frame_schema_matches_panel_type(rendered):
    for result in rendered:
        panel_type, options = result["panel"]["type"], result["panel"]["options"]
        frames = [frame for frame in result["frames"] if frame]
        assert frames or result["search"] not in COMPLETE_SEARCHES, result["title"]
        assert len(frames) <= 1 or panel_type == "xychart", result["title"]
        for first, *rest in frames:
            field_types = [field["type"] for field in rest]
            if panel_type in ("trend", "state-timeline"):
                assert first["values"] == sorted(set(first["values"]))
            if panel_type == "trend":
                assert (first["name"], first["type"]) == (options["xField"], "number")
                assert set(field_types) == {"number"}
            elif panel_type == "barchart":
                assert (first["name"], set(field_types)) == (options["xField"], {"number"})
            elif panel_type == "xychart":
                assert (first["name"], first["type"], field_types) == (
                    "x",
                    "number",
                    ["number", "string"],
                )
                assert None not in first["values"] + rest[0]["values"]
            elif panel_type == "state-timeline":
                assert (first["type"], set(field_types)) == ("time", {"string"})


def test_every_override_matches_a_field(rendered):
    assert not [
        result["unmatchedOverrides"]
        for result in rendered
        if result["search"] in COMPLETE_SEARCHES and result["unmatchedOverrides"]
    ]


@pytest.mark.parametrize(
    "name", ["finished", "running", *COMPLETE_SEARCHES], ids=lambda name: name[:8]
)
def test_leaderboard_has_column_per_param_and_metric(name, rendered, records):
    table, record = get_columns(rendered, name, "Leaderboard"), records.open(name)
    trials = record.get_trials(ranked=True)
    assert list(table)[:6] == ["Trial", "Rank", "Role", "State", "Score", "Epochs"]
    assert table["Trial"]["values"] == [trial.number for trial in trials]
    assert table["Score"]["values"] == [trial.score for trial in trials]
    assert table["loss"]["values"] == [trial.metrics.get("loss") for trial in trials]
    for param in set(record.get_search().searched) - {"bias"}:
        values = [trial.params[param] for trial in trials]
        assert table[param]["values"] == ["null" if value is None else value for value in values]
    shaded = {heading for heading, field in table.items() if "background" in str(field["custom"])}
    assert {"Score", "lr", "loss"} <= shaded
    assert not {"Trial", "Rank", "pooling"} & shaded
    assert len(set(table["dropout"]["colors"])) > len(trials) / 2


def test_stopped_trial_curve_is_null_padded(rendered, records):
    curves = get_columns(rendered, "finished", "Learning curves: f1")
    assert curves["#0 baseline"]["values"] == [
        e.score for e in records.open("finished").get_epochs([0])
    ]
    curve_panels = [
        result
        for result in rendered
        if result["search"] == "finished" and "Learning" in result["title"]
    ]
    (stopped,) = [field for field in curve_panels[-1]["frames"][0] if field["name"] == "#7"]
    assert (
        stopped["values"]
        == [e.score for e in records.open("finished").get_epochs([7])] + [None] * 3
    )


def test_links_encode_search_and_trials(rendered, records):
    searches = get_columns(rendered, "finished", "Searches")
    names = searches["Search"]["values"]
    assert searches["Search"]["links"] == [
        f"/d/tidetune-search?var-search={get_search_key(n)}" for n in names
    ]
    for name, link in zip(names, searches["Compute"]["links"], strict=True):
        parameters, search = parse_qs(urlsplit(link).query), records.open(name).get_search()
        assert int(parameters["from"][0]) < 1000 * search.created_at < int(parameters["to"][0])
    for name in (INJECTION_TEXT, "1.10"):
        trials = get_columns(rendered, name, "Leaderboard")["Trial"]
        assert [parse_qs(urlsplit(link).query) for link in trials["links"]] == [
            {"var-search": [get_search_key(name)], "var-trials": [str(number), "0"]}
            for number in trials["values"]
        ]


def test_names_render_as_literal_text(rendered):
    assert {INJECTION_TEXT, "1.10"} <= set(
        get_columns(rendered, "finished", "Searches")["Search"]["texts"]
    )
    titles = [result["title"] for result in rendered if result["search"] == INJECTION_TEXT]
    assert {INJECTION_TEXT, f"Learning curves: m {INJECTION_TEXT}"} <= set(titles)
    assert {INJECTION_TEXT, "1.10"} <= set(
        get_columns(rendered, INJECTION_TEXT, "Leaderboard")[INJECTION_TEXT]["texts"]
    )


def test_tags_and_notes_render_as_literal_text(rendered):
    for title in ("Searches", "Winners"):
        table = get_columns(rendered, INJECTION_TEXT, title)
        index = table["Search"]["texts"].index(INJECTION_TEXT)
        assert table["Tags"]["texts"][index] == f"river, {INJECTION_TEXT}, 1.10"
        assert table["Note"]["texts"][index] == f"**{INJECTION_TEXT}**"
        assert table["Search"]["links"][index].endswith(f"={get_search_key(INJECTION_TEXT)}")


def test_compared_searches_have_a_column_or_series_each(rendered, records):
    searches = [records.open(name).get_search() for name in (INJECTION_TEXT, "finished", "1.10")]
    differences = get_columns(rendered, INJECTION_TEXT, "What differs")
    assert set(differences) == {"Item", *(search.name for search in searches)}
    index = differences["Item"]["texts"].index("versions: torch")
    curves = get_columns(rendered, INJECTION_TEXT, "Best so far against compute")
    for search in searches:
        assert differences[search.name]["texts"][index] == search.versions["torch"]
        scores = [v for v in curves[f"{search.name} ({search.metric})"]["values"] if v is not None]
        assert scores[-1] == records.open(search.name).get_trials(ranked=True)[0].score
