"""The report, in Chromium. `open_page` fails on any console error or network request."""

import json
import re
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect

from tests.dashboards.browser import (
    get_card_titles,
    get_table,
    get_traces,
    get_trial_numbers,
    open_page,
)
from tests.dashboards.cli_runner import run_cli
from tests.dashboards.factories import INJECTION_TEXT, make_search
from tidetune.dashboards.report import chart_data, render_report, write_report
from tidetune.storage.record.repository import RecordRepository


@pytest.fixture
def report_page(browser, records, tmp_path):
    @contextmanager
    def open_page_for(name):
        with open_page(browser, write_report(records.open(name), tmp_path / "report.html")) as page:
            yield page

    return open_page_for


def test_summary_and_charts_match_record(report_page, records):
    record = records.open("two-objectives")
    search, trials = record.get_search(), record.get_trials()
    (winner,) = [
        entry for entry in search.confirmation["finalists"] if entry["number"] == search.best
    ]
    with report_page(search.name) as page:
        assert page.inner_text("h1") == (
            f"Trial {search.best} beats the baseline by {winner['difference']:.4f} in f1"
        )
        interval = f"90% interval {winner['low']:+.4f} to {winner['high']:+.4f}"
        assert interval in page.inner_text("#difference")
        assert len(get_card_titles(page)) == 11

        (front,) = [trace for trace in get_traces(page, "front") if trace["name"] == "front"]
        assert list(zip(front["x"], front["y"], strict=True)) == sorted(
            (trial.metrics["latency_ms"], trial.score) for trial in trials if trial.pareto
        )
        details = trials[search.best].test["details"]
        counts = [[count or 0 for count in row] for row in get_traces(page, "confusion")[0]["text"]]
        assert counts == details["confusion"]["counts"]
        assert {entry["name"]: entry["y"] for entry in get_traces(page, "precision")} == {
            name: curve["precision"] for name, curve in details["precision_recall"].items()
        }
        assert get_traces(page, "importances")[0]["x"] == list(search.importances.values())


def test_leaderboard_sorts_and_paginates(report_page, records):
    ranked = records.open("finished").get_trials(ranked=True)
    scored = [trial for trial in ranked if trial.score is not None]

    def get_first_page(trials, key):
        return [trial.number for trial in sorted(trials, key=key)][:10]

    with report_page("finished") as page:
        assert get_trial_numbers(page) == [trial.number for trial in ranked[:10]]
        page.click("#next")
        assert get_trial_numbers(page) == [trial.number for trial in ranked[10:20]]
        for heading, expected in [
            ("lr", get_first_page(ranked, lambda trial: trial.params["lr"])),
            ("lr", get_first_page(ranked, lambda trial: -trial.params["lr"])),
            ("pooling", get_first_page(ranked, lambda trial: trial.params["pooling"])),
            ("f1", get_first_page(scored, lambda trial: -trial.score)),
            ("f1", get_first_page(scored, lambda trial: trial.score)),
        ]:
            page.click(f"#leaderboard th button:text-is('{heading}')")
            assert get_trial_numbers(page) == expected


def test_selection_updates_comparison(report_page, records):
    record = records.open("finished")
    best, top_trial = record.get_trial(record.get_search().best), record.get_trials(ranked=True)[0]
    with report_page("finished") as page:
        assert get_table(page, "#comparison")[""] == [f"#{best.number} best", "#0 baseline"]
        page.check(f"tr[data-trial='{top_trial.number}'] input")
        table, selected = get_table(page, "#comparison"), (best, record.get_trial(0), top_trial)
        validation = get_table(page, "#comparison tbody:has-text('validation')")
        assert validation["f1"] == [f"{trial.score:.4f}" for trial in selected]
        assert table["layers"] == [str(trial.params["layers"]) for trial in selected]
        assert validation["tug: f1"] == [
            f"{t.details['per_class']['tug']['f1']:.4f}" for t in selected
        ]
        assert table["checkpoint"][2] == top_trial.checkpoint
        assert "batch" not in table

        page.select_option("#curve-metric", "loss")
        expect(page.locator("#curves .ytitle")).to_have_text("loss")
        losses = [row.metrics["loss"] for row in record.get_epochs([top_trial.number])]
        assert get_traces(page, "curves")[-1]["y"] == pytest.approx(losses, rel=1e-4)

        page.uncheck(f"tr[data-trial='{best.number}'] input")
        assert get_table(page, "#comparison")[""] == ["#0 baseline", f"#{top_trial.number}"]
        page.click("#clear-selection")
        assert get_table(page, "#comparison") == {}

        expect(page.locator("#progress .legend")).not_to_contain_text("#")
        page.locator("#progress").scroll_into_view_if_needed()
        point = page.locator("#progress .scatterlayer .trace").nth(1).locator(".point").first
        point.click(force=True)
        expect(page.locator("#comparison thead")).to_have_text(f"#{top_trial.number}")


def test_report_handles_minimized_objective(report_page, records):
    trials = records.open("1.10").get_trials(ranked=True)
    with report_page("1.10") as page:
        (line,) = [trace for trace in get_traces(page, "progress") if trace["mode"] == "lines"]
        assert line["y"] == sorted(line["y"], reverse=True)
        assert line["y"][-1] == trials[0].score
        assert re.fullmatch(
            r"Trial \d+ beats the baseline by 0\.\d+ in error", page.inner_text("h1")
        )
        assert page.inner_text("#difference .statistic").startswith("-")


@pytest.mark.parametrize(
    ("name", "message", "card_count"),
    [
        ("empty", "No trial has completed yet", 0),
        ("failed", "The search failed. No trial succeeded.", 2),
        ("running", "still running", 9),
    ],
)
def test_report_renders_search_without_verdict(report_page, name, message, card_count):
    with report_page(name) as page:
        assert message in page.inner_text("#summary")
        assert len(get_card_titles(page)) == card_count


def test_unconfirmed_best_trial_shows_test_interval(report_page, records):
    search, rows = make_search("quick")
    search.verdict, search.confirmation = "unconfirmed", {"reason": "It is `off`, <b>so</b>."}
    records.create(search, rows)
    with report_page("quick") as page:
        assert page.inner_text("h1") == f"Trial {search.best} leads, unconfirmed"
        assert page.inner_text(".reason") == "It is off, <b>so</b>."
        assert [trace["x"] for trace in get_traces(page, "intervals")] == [
            [rows[number].test["metrics"]["f1"]] for number in (search.best, 0)
        ]


def test_names_and_values_are_escaped(report_page):
    with report_page(INJECTION_TEXT) as page:
        assert page.evaluate("window.hacked") is None
        assert page.title().startswith(INJECTION_TEXT)
        for selector in ("h1", ".reason", ".name", "#leaderboard thead", "#comparison", "footer"):
            assert INJECTION_TEXT in page.text_content(selector), selector
        for chart in ("parallel", "curves", "importances", "confusion", "precision", "intervals"):
            assert """it's "x" <script>""" in page.text_content(f"#{chart}"), chart
        assert page.locator("b, main script, tspan[style*='bold']").count() == 0


def parse_payload(html):
    return json.loads(re.search(r'id="payload">(.*?)</script>', html, re.DOTALL)[1])


@settings(max_examples=15)
@given(st.lists(st.sampled_from([*"<>&'\"$\\\u2028é", "</script>", "<!--", "{{ 7 }}"]), min_size=1))
def test_payload_round_trips_special_characters(tmp_path_factory, fragments):
    text, records = "".join(fragments), RecordRepository(tmp_path_factory.mktemp("store"))
    records.create(*make_search("odd", 6, 1, extra_text=text))
    data = parse_payload(render_report(records.open("odd")))
    assert text in data["settings"]
    assert text in [trial.get("error") for trial in data["trials"]]


def test_payload_omits_details_of_low_ranked_trials(records, monkeypatch):
    monkeypatch.setattr(chart_data, "MAX_DETAILED_RANK", 1)
    record = records.open("two-objectives")
    trials, entries = record.get_trials(ranked=True), parse_payload(render_report(record))["trials"]
    expected = {
        0,
        trials[0].number,
        record.get_search().best,
        *(t.number for t in trials if t.pareto),
    }
    assert {trial["number"] for trial in entries if "results" in trial} == expected
    assert [len(dict(trial["curves"]).get("f1", [])) for trial in entries] == [
        trial.epochs for trial in trials
    ]


def test_equal_values_of_different_types_stay_distinct(tmp_path):
    search, rows = make_search("types")
    for trial in rows[:12]:
        trial.params = trial.params | {"batch": 1.0 if trial.number == search.best else 1}
    RecordRepository(tmp_path).create(search, rows)
    html = render_report(RecordRepository(tmp_path).open("types"))
    assert {trial["settings"][-1] for trial in parse_payload(html)["trials"]} == {1, "1.0"}
    assert '<li>batch <span class="old">1 →</span> <strong>1.0</strong>' in html


def test_report_command_writes_output_file(records, record_url, tmp_path):
    output_path = tmp_path / "new" / "report.html"
    assert (
        run_cli("report", "finished", "--db", record_url, "--out", output_path).stdout
        == f"{output_path}\n"
    )
    assert output_path.read_text() == render_report(records.open("finished"))
    result = run_cli("report", "finished", "--db", record_url, "--out", tmp_path, exit_code=2)
    assert "Cannot write" in result.stderr
