"""Runs all variable and panel SQL as the read-only role, and compares it with the record."""

import json
import statistics
from collections import Counter, defaultdict
from itertools import accumulate
from math import log10

import pytest
from pytest import approx

from tests.dashboards.cli_runner import run_cli
from tests.dashboards.factories import INJECTION_TEXT
from tests.dashboards.grafana.searches import (
    COMPLETE_SEARCHES,
    get_search_selection,
    make_grafana_searches,
)
from tests.dashboards.grafana.viewer import (
    READER_PASSWORD,
    DashboardViewer,
    connect_as_reader,
    make_query_runner,
)
from tidetune.dashboards.grafana.definitions import build_dashboards
from tidetune.dashboards.urls import get_dashboard_url
from tidetune.storage.record.database import Database, parse_url
from tidetune.storage.record.readonly_role import READER_ROLE, create_reader_role
from tidetune.storage.record.views import get_search_key

SEARCH_NAMES = list(make_grafana_searches())


@pytest.fixture(
    params=SEARCH_NAMES, ids=lambda name: "injection" if name == INJECTION_TEXT else name
)
def record(request, records):
    return records.open(request.param)


@pytest.fixture
def viewer(record, query):
    return DashboardViewer(query, "Search", search=get_search_key(record.name))


def parse_trial_number(label):
    return int(label.split()[0].removeprefix("#"))


def format_value(value):
    return value if isinstance(value, str) else json.dumps(value)


def test_every_query_runs(record, query):
    for dashboard in build_dashboards():
        viewer = DashboardViewer(
            query, dashboard, search=get_search_selection(dashboard, record.name)
        )
        nonempty = {
            panel["title"]
            for panel, values in viewer.iter_panels()
            if any(viewer.query_panel(panel, values))
        }
        assert all(viewer.options.values())
        if record.name in COMPLETE_SEARCHES:
            assert nonempty == {panel["title"] for panel in dashboard["panels"]}


def test_empty_record_yields_placeholder_options(database):
    create_reader_role(Database.from_url(parse_url(database)), READER_ROLE, READER_PASSWORD)
    with connect_as_reader(database) as connection:
        for dashboard in build_dashboards():
            viewer = DashboardViewer(make_query_runner(connection), dashboard)
            for name, options in viewer.options.items():
                assert options == ({"any": "-any"} if name == "tags" else {"none": "-1"})
            nonempty = [
                panel["title"]
                for panel, values in viewer.iter_panels()
                if any(viewer.query_panel(panel, values))
            ]
            assert nonempty in ([], ["Totals"])


def test_sql_in_variables_matches_no_rows(query):
    for dashboard in build_dashboards():
        overrides = {entry["name"]: "x' OR 'a'='a" for entry in dashboard["templating"]["list"]}
        viewer = DashboardViewer(query, dashboard, **overrides)
        for panel, values in viewer.iter_panels():
            results = viewer.query_panel(panel, values)
            assert not any(results[0][0].values() if panel["title"] == "Totals" else results)


def test_dashboard_url_selects_search(record, viewer):
    search_key = get_dashboard_url("http://127.0.0.1:3000", record.name).partition("var-search=")[2]
    assert viewer.options["search"][record.name] == search_key


@pytest.mark.parametrize("name", ["finished", "running", "empty", "two-objectives"])
def test_rows_equal_trials_json(name, query, record_url):
    cli_trials = json.loads(run_cli("trials", name, "--db", record_url, "--json").stdout)
    (rows,) = DashboardViewer(query, "Search", search=name).query_by_title("All trials")
    keys = ("number", "state", "score", "best_epoch", "epochs", "params", "metrics", "checkpoint")
    panel_trials = [dict(zip(keys, row.values(), strict=True)) for row in rows]
    for trial in panel_trials:
        trial.update(params=json.loads(trial["params"]), metrics=json.loads(trial["metrics"]))
    cli_trials.sort(key=lambda trial: trial["number"])
    assert panel_trials == [{name: trial[name] for name in keys} for trial in cli_trials]


def test_search_list_and_summary_match_record(record, query, viewer):
    search, trials = record.get_search(), record.get_trials()
    (rows,) = DashboardViewer(query, "Searches").query_by_title("Searches")
    (row,) = [row for row in rows if row["Search"] == search.name]
    ((summary,),) = viewer.query_by_title("${search")
    scores = {trial.number: trial.score for trial in trials}
    has_baseline = search.spec["baseline"] is not None
    finished = sum(trial.is_finished for trial in trials)
    expected = {
        "State": search.state,
        "Trials": f"{finished} of {search.budget}",
        "Verdict": search.verdict,
        "Best trial": search.best,
        "Best": scores.get(search.best),
        "Baseline": scores.get(0) if has_baseline else None,
        "Objective": f"{search.metric} ({search.direction})",
        "Compute": approx(sum(run.seconds for run in [*trials, *record.get_confirmations()])),
    }
    assert summary == expected == {name: row[name] for name in expected}
    if search.best is not None and has_baseline:
        assert row["Gain"] == approx(trials[search.best].merit - trials[0].merit)
        assert row["Progress"] == approx(finished / search.budget)


def test_leaderboard_matches_record(record, viewer):
    search, trials = record.get_search(), record.get_trials(ranked=True)
    ranking, numeric_values, text_values = viewer.query_by_title("Leaderboard")
    assert [(row["trial\\name"], row["State"], row["Score"]) for row in ranking] == [
        (trial.number, trial.state, trial.score) for trial in trials
    ]
    assert [row["trial\\name"] for row in ranking if "best" in row["Role"]] == [
        trial.number for trial in trials if trial.number == search.best
    ]
    cells = {(row["trial"], row["name"]): row["value"] for row in text_values}
    cells |= {(row["trial"], row["name"]): row["value"] for row in numeric_values}
    expected = {}
    text_names = {
        name
        for name in search.searched
        if any(type(trial.params[name]) not in (int, float, type(None)) for trial in trials)
    }
    for trial in trials:
        values = {name: trial.params[name] for name in search.searched} | trial.metrics
        values.pop(search.metric, None)
        for name, value in values.items():
            is_text = name in text_names
            expected[trial.number, name] = format_value(value) if is_text else value
    assert cells == expected


def test_best_so_far_is_cumulative_optimum(record, viewer):
    scored = [trial for trial in record.get_trials() if trial.score is not None]
    best_trials = accumulate(
        scored, lambda a, b: b if b.merit is not None and b.merit > a.merit else a
    )
    assert viewer.query_by_title("Best so far") == [
        [
            {"Trial": trial.number, "Score": trial.score, "Best so far": best_trial.score}
            for trial, best_trial in zip(scored, best_trials, strict=True)
        ]
    ]


def test_learning_curves_match_epoch_metrics(record, viewer):
    ranked = record.get_trials(ranked=True)
    assert next(iter(viewer.options["metric"])) == record.get_search().metric
    numbers = {0, *(trial.number for trial in ranked[:10])}
    numbers |= {trial.number for trial in ranked if trial.state == "running"}
    for metric, value in viewer.options["metric"].items():
        (rows,) = viewer.query_by_title("Learning curves", metric=value)
        assert [row["epoch"] for row in rows] == sorted(row["epoch"] for row in rows)
        assert {(parse_trial_number(row["trial"]), row["epoch"]): row["value"] for row in rows} == {
            (row.trial, row.epoch): row.metrics.get(metric) for row in record.get_epochs(numbers)
        }


def test_param_panels_match_trial_scores(query, records):
    viewer, trials = (
        DashboardViewer(query, "Search", search="finished"),
        records.open("finished").get_trials(),
    )
    scored = [trial for trial in trials if trial.score is not None]
    assert list(viewer.options["setting"]) == ["log10 of lr", "layers", "dropout"]
    for label, value in viewer.options["setting"].items():
        completed, others = viewer.query_by_title("Score against", setting=[value])
        name, transform = label.split()[-1], log10 if "log10" in label else float
        points = [
            (parse_trial_number(row["Trial"]), *list(row.values())[:2])
            for row in completed + others
        ]
        assert sorted(points) == [
            (t.number, approx(transform(t.params[name])), t.score) for t in scored
        ]
        assert len(completed) == sum(trial.state == "completed" for trial in trials)

    by_choice = defaultdict(list)
    for trial in records.open("finished").get_trials(ranked=True):
        for name in ("pooling", "bias") if trial.score is not None else ():
            by_choice[f"{name} = {format_value(trial.params[name])}"].append(trial.score)
    assert {row.pop("Choice"): row for row in viewer.query_by_title("Score by choice")[0]} == {
        choice: {"Best": scores[0], "Median": approx(statistics.median(scores))}
        for choice, scores in by_choice.items()
    }


def test_pareto_panel_matches_record(query, records):
    viewer = DashboardViewer(query, "Search", search="two-objectives")
    measured_trials = [
        t for t in records.open("two-objectives").get_trials() if "latency_ms" in t.metrics
    ]
    for rows, on_front in zip(viewer.query_by_title("Pareto front"), (True, False), strict=True):
        assert len(rows) > 1
        assert [tuple(row.values()) for row in rows] == sorted(
            (t.metrics["latency_ms"], t.score, f"#{t.number}")
            for t in measured_trials
            if t.pareto == on_front
        )


def test_confirmation_panels_match_record(record, viewer):
    search, trials = record.get_search(), record.get_trials()
    finalists = (search.confirmation or {}).get("finalists", [])
    (rows,), (points,) = (
        viewer.query_by_title("Finalists"),
        viewer.query_by_title("Confirmation intervals"),
    )
    for row, finalist in zip(rows, finalists, strict=True):
        assert [row[name.capitalize()] for name in ("mean", "difference", "low", "high")] == [
            finalist[name] for name in ("mean", "difference", "low", "high")
        ]
        interval = [point["difference"] for point in points if point["trial"] == f"#{row['Trial']}"]
        assert interval == [finalist["low"], finalist["difference"], finalist["high"]]
    if finalists:
        assert viewer.query_by_title("Reason") == [[{"Reason": search.confirmation["reason"]}]]
        metric, best = search.metric, trials[search.best].test
        assert list(viewer.query_by_title("Test split")[0][0].values()) == [
            metric,
            best["metrics"][metric],
            *best["intervals"][metric],
            trials[0].test["metrics"][metric],
        ]


@pytest.mark.parametrize("name", ["finished", INJECTION_TEXT], ids=["finished", "injection"])
def test_compare_dashboard_matches_record(name, query, records):
    record = records.open(name)
    trials = [record.get_trial(number) for number in (0, record.get_search().best, 5, 7)]
    numbers = [str(trial.number) for trial in trials]
    viewer = DashboardViewer(query, "Compare trials", search=get_search_key(name), trials=numbers)

    def get_cells(title):
        (rows,) = viewer.query_by_title(title)
        return {
            (next(iter(row.values())), parse_trial_number(row["trial"])): row["value"]
            for row in rows
        }

    differing = [s for s in trials[0].params if len({trial.params[s] for trial in trials}) > 1]
    assert "batch" not in differing
    assert get_cells("Differing hyperparameters") == {
        (param, t.number): format_value(t.params[param]) for param in differing for t in trials
    }
    assert get_cells("Validation metrics") == {
        (metric, t.number): value for t in trials for metric, value in t.metrics.items()
    }
    assert get_cells("Per-class results") == {
        (f"{class_name}: {metric}", trial.number): value
        for trial in trials
        for class_name, class_metrics in trial.details.get("per_class", {}).items()
        for metric, value in class_metrics.items()
    }
    assert get_cells("Learning curves") == {
        (row.epoch, row.trial): row.score for row in record.get_epochs([t.number for t in trials])
    }
    assert {
        parse_trial_number(row["Trial"]): row["Checkpoint"]
        for row in viewer.query_by_title("Checkpoints")[0]
    } == {trial.number: trial.checkpoint or "not retained" for trial in trials}


def test_cluster_dashboard_matches_record(record, query):
    viewer, trials = (
        DashboardViewer(query, "Cluster", search=get_search_key(record.name)),
        record.get_trials(),
    )
    by_device = defaultdict(list)
    for row in record.get_epochs():
        by_device[row.node, row.device].append(row)
    assert {
        tuple(row.values())[:2]: tuple(row.values())[2:]
        for row in viewer.query_by_title("Nodes")[0]
    } == {
        device_key: approx(
            (
                len(rows),
                sum(row.seconds for row in rows),
                statistics.mean(row.samples_per_second for row in rows),
                max(row.memory_bytes for row in rows),
                sum(row.wait_seconds for row in rows) / sum(row.seconds for row in rows),
            )
        )
        for device_key, rows in by_device.items()
    }
    peaks = defaultdict(float)
    for row in viewer.query_by_title("Memory")[0]:
        peaks[row["metric"]] = max(peaks[row["metric"]], row["value"])
    assert peaks == {
        " ".join(device_key): max(r.memory_bytes for r in rows)
        for device_key, rows in by_device.items()
    }

    hours_per_step = 26 / 100
    rates = [row["value"] for row in viewer.query_by_title("Trials per hour")[0]]
    assert sum(rates) * hours_per_step == approx(sum(t.is_finished for t in trials), rel=1e-4)

    failed = [trial for trial in trials if trial.state in ("failed", "diverged", "interrupted")]
    assert {row["Trial"]: row["Error"] for row in viewer.query_by_title("Failures")[0]} == {
        trial.number: trial.error for trial in failed
    }
    assert {row["Cause"]: row["Trials"] for row in viewer.query_by_title("Causes")[0]} == Counter(
        (trial.error or trial.state).splitlines()[0] for trial in failed
    )


def test_timeline_has_contiguous_band_per_trial(query, records):
    (rows,) = DashboardViewer(query, "Cluster", search="running").query_by_title("Timeline")
    timestamps = sorted({row["time"] for row in rows})
    for trial in records.open("running").get_trials():
        band = [row for row in rows if f" #{trial.number} " in row["trial"]]
        first = timestamps.index(band[0]["time"])
        assert band[0]["time"].timestamp() == approx(trial.started_at, abs=0.002)
        assert [row["time"] for row in band] == timestamps[first : first + len(band)]
        assert [row["value"] for row in band] == [trial.state] * (len(band) - 1) + [None]


def test_cluster_dashboard_filters_by_time_range(query, records, record_url):
    epochs = records.open("finished").get_epochs()
    since, until = round(epochs[20].at), round(epochs[70].at)
    with connect_as_reader(record_url) as connection:
        viewer = DashboardViewer(
            make_query_runner(connection, since, until), "Cluster", search="finished"
        )
        epoch_count = sum(row["Epochs"] for row in viewer.query_by_title("Nodes")[0])
    assert epoch_count == sum(since <= row.at <= until for row in epochs)
