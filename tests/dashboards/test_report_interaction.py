"""Filters, the view state, exports and effects of the report. Most tests share one page load."""

import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect
from ruamel.yaml import YAML

from tests.dashboards.browser import (
    PHONE,
    download_csv,
    get_card_titles,
    get_table,
    get_traces,
    get_trial_numbers,
    has_horizontal_overflow,
    open_page,
    swipe_up,
    wait_until_drawn,
)
from tests.dashboards.factories import make_annotated_search, make_function_search
from tidetune.dashboards.report import write_report
from tidetune.dashboards.report.text import format_yaml
from tidetune.storage.record.repository import RecordRepository

FORMULA = '=HYPERLINK("x"),\n1'


def write_search_report(directory, search, rows):
    repository = RecordRepository(directory)
    repository.create(search, rows)
    return write_report(repository.open(search.name), directory / "report.html")


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    search, rows = make_annotated_search("harbour")
    rows[5].error = FORMULA
    first_pruned, second_pruned, *_ = (row for row in rows[:24] if row.state == "pruned")
    first_pruned.pruning, second_pruned.pruning["cutoff"] = None, None
    return write_search_report(tmp_path_factory.mktemp("store"), search, rows)


@pytest.fixture(scope="module")
def record(report_path):
    return RecordRepository(report_path.parent).open("harbour")


@pytest.fixture(scope="module")
def shared_page(browser, report_path):
    permissions = ["clipboard-read", "clipboard-write"]
    with open_page(browser, report_path, width=900, permissions=permissions) as page:
        yield page


def set_fragment(page, fragment):
    page.evaluate(
        """(fragment) => {
            history.replaceState(null, "", `#${fragment}`);
            dispatchEvent(new Event("hashchange"));
        }""",
        fragment,
    )


@pytest.fixture
def page(shared_page):
    set_fragment(shared_page, "")
    return shared_page


def get_matching_numbers(record, predicate):
    return [trial.number for trial in record.get_trials(ranked=True) if predicate(trial)]


def drag_axis(page, key, start, end, sideways_pixels=0):
    """Drag along the vertical axis `key`, between fractions of its length from the top."""
    page.locator("#parallel").scroll_into_view_if_needed()
    x, top, length = page.locator(f".axis[data-key='{key}'] .rule").evaluate(
        "rule => (({x, y, height}) => [x, y, height])(rule.getBoundingClientRect())"
    )
    page.mouse.move(x, top + start * length)
    page.mouse.down()
    page.mouse.move(x + sideways_pixels, top + end * length, steps=2)
    page.mouse.up()


def test_drag_along_axis_filters_only_that_axis(page, record):
    drag_axis(page, "params.layers", -0.02, 0.5)
    expected = get_matching_numbers(record, lambda trial: trial.params["layers"] >= 5)
    assert page.inner_text("#filter-names") == ": layers"
    assert (
        page.inner_text("#row-range") == f"1\N{EN DASH}10 of {len(expected)} that pass the filter"
    )
    assert get_trial_numbers(page) == expected[:10]

    drag_axis(page, "params.pooling", 0.1, -0.02, sideways_pixels=-200)
    expected = get_matching_numbers(
        record, lambda trial: trial.params["layers"] >= 5 and trial.params["pooling"] == "mean"
    )
    assert expected and get_trial_numbers(page) == expected
    assert page.locator("#parallel .brush").count() == 2

    drag_axis(page, "params.layers", 0.5, 0.5)
    assert page.inner_text("#filter-names") == ": pooling"
    page.click("#clear-filter")
    assert page.inner_text("#row-range") == "1\N{EN DASH}10 of 24"


def test_keyboard_alone_filters_sorts_and_selects(page, record):
    page.evaluate("document.querySelector('.filters').open = false")
    page.focus("#download-csv")
    for key in ("Tab", "Enter", "Tab", "Space", *["Tab"] * 6):
        page.keyboard.press(key)
    page.keyboard.type("1e-")
    assert page.get_by_label("lr min").get_attribute("aria-invalid") == "true"
    page.keyboard.type("3")
    expected = get_matching_numbers(
        record, lambda trial: trial.state == "completed" and trial.params["lr"] >= 1e-3
    )
    assert get_trial_numbers(page) == expected[:10]

    page.focus("#sort-number")
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    assert get_trial_numbers(page) == sorted(expected, reverse=True)[:10]
    page.focus(f"#select-{max(expected)}")
    page.keyboard.press("Space")
    assert get_table(page, "#comparison")[""][-1] == f"#{max(expected)}"


def test_url_restores_filters_sort_order_selection_and_dropdowns(page):
    def get_view():
        expect(page.locator("#curves .ytitle")).to_have_text("loss")
        return (
            page.inner_html("#leaderboard"),
            page.inner_html("#comparison"),
            page.inner_html("#parallel"),
            page.input_value("[id='min.params.layers']"),
        )

    page.uncheck("tr[data-trial]:has(.tag.best) input")
    page.locator("#leaderboard input:not(:checked)").last.check()
    drag_axis(page, "params.layers", -0.02, 0.8)
    page.click("#leaderboard th button:text-is('lr')")
    page.click("#next")
    page.select_option("#curve-metric", "loss")
    expected = get_view()
    assert page.inner_text("#row-range").startswith("11\N{EN DASH}")
    page.reload()
    wait_until_drawn(page)
    assert get_view() == expected


def test_invalid_url_state_is_ignored(page, record):
    set_fragment(page, "select=999-x-0-0&sort=nothing&page=-4&min.params.lr=abc&only.gone=1")
    assert get_trial_numbers(page) == get_matching_numbers(record, bool)[:10]
    assert get_table(page, "#comparison")[""] == ["#0 baseline"]


def test_winner_is_copied_as_yaml(page, record):
    page.click("#copy-yaml")
    expect(page.locator("#copy-status")).to_have_text("Copied.")
    copied = yaml.safe_load(page.evaluate("navigator.clipboard.readText()"))
    assert repr(copied) == repr(record.get_trial(record.get_search().best).params)


_AMBIGUOUS_TEXT = st.sampled_from(["no", "on", "1e3", "09", "0o7", "null", "---", "a: b", "é\n"])
_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | _AMBIGUOUS_TEXT
_KEYS = st.sampled_from(["lr", "y", "on", "a b", "null"])


@settings(max_examples=40, derandomize=True)
@given(st.dictionaries(_KEYS, _SCALARS | st.lists(_SCALARS) | st.dictionaries(_KEYS, _SCALARS)))
def test_yaml_keeps_types_in_versions_1_1_and_1_2(params):
    text = format_yaml(params)
    assert repr(yaml.safe_load(text)) == repr(YAML(typ="safe").load(text)) == repr(params)


def test_csv_has_every_matching_trial_in_full_precision_and_no_formula(page, record):
    trials, rows = record.get_trials(ranked=True), download_csv(page)
    assert [(int(row["number"]), float(row["params.lr"])) for row in rows] == [
        (trial.number, trial.params["lr"]) for trial in trials
    ]
    assert float(rows[0]["score"]) == trials[0].score and rows[0]["params.batch"] == "32"
    set_fragment(page, 'only.state="failed"')
    assert [row["error"] for row in download_csv(page)] == [f"'{FORMULA}"]


def test_pruned_trial_gives_epoch_score_and_cutoff(page, record):
    legacy, multi_objective, trial, *_ = (t for t in record.get_trials() if t.state == "pruned")
    set_fragment(page, 'only.state="pruned"')
    cutoff, count = trial.pruning["cutoff"], trial.pruning["trial_count"]
    for number, expected in {
        legacy.number: f"a best f1 of {legacy.score:.4f}. The cut-off was not recorded.",
        multi_objective.number: "trials: its curve was too low.",
        trial.number: f"f1 {trial.score:.4f}, among {count} trials: its curve was too low. "
        f"The cut-off was {cutoff:.4f}.",
    }.items():
        page.click(f"#reason-{number}")
        reason = page.inner_text(f"tr[data-trial='{number}'] .outcome:visible")
        assert reason.startswith("Pruned after epoch 3, with ") and reason.endswith(expected)
    page.check(f"#select-{trial.number}")
    assert get_table(page, "#comparison")["reason"][-1] == reason
    expect(page.locator("#curves .legend")).to_contain_text("cut-off")
    assert get_traces(page, "curves")[-1]["y"] == [cutoff]


def test_every_test_metric_is_beside_the_baseline(page, record):
    best = record.get_trial(record.get_search().best)
    table = get_table(page, "#test-results")
    assert list(table) == ["metric", "f1", "recall", "ece"]
    assert table["metric"][:3] == [f"trial {best.number}", "baseline", "difference"]
    interval = "{:.4f} to {:.4f}".format(*best.test["intervals"]["recall"])
    assert table["recall"][:4] == ["0.5400", "0.7000", "-0.1600", interval]


def test_per_class_results_name_their_split(page, record):
    best = record.get_trial(record.get_search().best)
    splits = {"validation data": best.details, "test split": best.test["details"]}
    for split, details in splits.items():
        table = get_table(page, f"#comparison tbody:has-text('Per class, on the {split}')")
        assert table["tug: f1"][0] == f"{details['per_class']['tug']['f1']:.4f}"
    assert "on the test split" in page.inner_text("#confusion-card .note")


def test_trial_column_stays_when_table_scrolls_sideways(page):
    cells = page.locator("#leaderboard tbody tr").first.locator("td")
    before = [cells.nth(index).bounding_box()["x"] for index in (0, 1)]
    page.locator("#leaderboard").evaluate("table => table.parentElement.scrollBy(100, 0)")
    assert [cells.nth(index).bounding_box()["x"] for index in (0, 1)] == [
        before[0],
        before[1] - 100,
    ]


def test_each_trial_keeps_its_color(page, record):
    def get_colors():
        entries = "cells => cells.map(cell => [cell.textContent, cell.style.color])"
        return dict(page.locator("#comparison th[scope=col]").evaluate_all(entries))

    best = record.get_search().best
    first, second, *_ = (number for number in get_trial_numbers(page) if number not in (0, best))
    page.check(f"#select-{first}")
    before = get_colors()
    page.uncheck(f"#select-{best}")
    page.check(f"#select-{second}")
    assert get_colors()[f"#{first}"] == before[f"#{first}"]
    page.check(f"#select-{best}")
    assert get_colors().items() > before.items() and len(set(get_colors().values())) == 4


def test_effects_show_intervals_marginals_conditions_and_edges(page, record):
    effects = record.get_search().effects["hyperparameters"]
    effects.sort(key=lambda effect: -effect["importance"])
    bars = get_traces(page, "importances")[0]
    assert bars["x"] == [effect["importance"] for effect in effects]
    assert bars["error_x"]["array"] == pytest.approx([e["high"] - e["importance"] for e in effects])
    assert page.locator(".marginals figcaption").all_inner_texts()[:3] == [
        "layers",
        "lr if pooling == 'mean'",
        "lr if pooling != 'mean'",
    ]
    for index, effect in enumerate(effects):
        assert get_traces(page, f"marginal-{index}")[-1]["y"] == effect["marginal"]["score"]
    assert page.locator("#marginal-3 .xtick").all_text_contents() == ["mean", "max", "attention"]
    assert page.inner_text("#edges") == (
        "layers: the optimum is at the high end of its range. Try 4 to 16."
    )


def test_recommended_baseline_is_stated_plainly_and_page_works_on_phone(browser, tmp_path):
    search, rows = make_annotated_search("tie")
    search.best, search.verdict, search.confirmation["reason"] = 0, "no_clear_winner", None
    with open_page(browser, write_search_report(tmp_path, search, rows), **PHONE) as page:
        assert page.inner_text("h1") == "Keep the baseline: no trial was shown to beat it"
        statement = page.locator("#summary > div").first.inner_text()
        assert not re.search(r"trial \d|minus|baseline \d", statement, re.IGNORECASE)
        assert get_table(page, "#test-results")["metric"] == ["baseline", "baseline, 95% interval"]

        assert not has_horizontal_overflow(page)
        assert page.is_visible("#comparison th:text-is('tug: f1') >> nth=0")
        page.click("#comparison summary:text('Per class') >> nth=0")
        assert page.is_hidden("#comparison th:text-is('tug: f1') >> nth=0")
        for chart in ("#parallel", "#curves", "#progress", "#comparison"):
            assert swipe_up(page, chart) > 50, chart
        widths = page.locator(".chart .nsewdrag, #parallel .rule").evaluate_all(
            "areas => areas.map(area => area.getBoundingClientRect().width)"
        )
        assert len(widths) > 15 and min(widths) > 150


def test_function_search_without_baseline_data_loss_or_epochs(browser, tmp_path):
    path = write_search_report(tmp_path, *make_function_search("function"))
    with open_page(browser, path) as page:
        assert page.inner_text("h1") == "Trial 3 leads, unconfirmed"
        assert "baseline" not in page.inner_text("body").lower()
        assert not {"Learning curves", "Test results", "Marginal effects"} & get_card_titles(page)
        assert "too few trials" in page.inner_text("#importances-card")
        assert get_table(page, "#leaderboard")["5"][3:] == [
            "[128,64]",
            "null",
            "2.5",
            "\N{EN DASH}",
        ]
        axis = page.locator(".axis[data-key='params.hidden'] circle")
        assert axis.count() == 2

        page.click(".filters summary")
        page.get_by_label('{"kind":"cosine"}').check()
        assert sorted(get_trial_numbers(page)) == [0, 2, 4, 6]
        set_fragment(page, "select=1-3")
        assert "hidden" not in get_table(page, "#comparison")
        assert get_table(page, "#comparison")["x"] == ["0.5", "1.5"]
