"""The Compare searches dashboard agrees with `tidetune.analysis.comparison`."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.special import stdtrit

from tests.dashboards.factories import INJECTION_TEXT, make_search
from tests.dashboards.grafana.searches import make_grafana_searches
from tests.dashboards.grafana.viewer import DashboardViewer
from tidetune.analysis.comparison import compare_searches, compute_best_so_far
from tidetune.analysis.comparison_interval import compare_test_scores
from tidetune.core.rows import TrialRow
from tidetune.dashboards.grafana.definitions.compare_searches import MAX_SEARCHES
from tidetune.storage.record.views import get_search_key
from tidetune.training.bootstrap_summary import summarize_bootstrap

SEARCH_NAMES = list(make_grafana_searches())[-MAX_SEARCHES:]
SELECTIONS = {
    "comparable": ["finished", "running", "abandoned"],
    "other-objectives": ["finished", "two-objectives", INJECTION_TEXT],
    "other-data": ["finished", "1.10"],
    "no-dataset": ["finished", "function"],
    "no-winner": ["empty", "failed"],
    "all": SEARCH_NAMES,
}


@pytest.fixture(params=SELECTIONS.values(), ids=list(SELECTIONS))
def searches(request, records):
    """The selected searches with their trials, in the dashboard's order: latest first."""
    entries = [(r.get_search(), r.get_trials()) for r in map(records.open, request.param)]
    return sorted(entries, key=lambda entry: -entry[0].created_at)


@pytest.fixture
def viewer(query, searches):
    return open_dashboard(query, [search.name for search, _ in searches])


@pytest.fixture
def create_search(records):
    """Creates or replaces a temporary search, and returns it as it was stored."""
    names = set()

    def create_search(search, rows=()):
        names.add(search.name)
        records.delete_search(search.name)
        records.create(search, rows)
        return records.open(search.name)

    yield create_search
    for name in names:
        records.delete_search(name)


def open_dashboard(query, names):
    return DashboardViewer(query, "Compare searches", search=list(map(get_search_key, names)))


def get_statements(viewer):
    return [row["Statement"] for row in viewer.query_by_title("Comparability")[0]]


def get_table(viewer, title):
    """Return each row's values in search order, parsed from JSON where possible."""
    table = {}
    for name, _, text in map(dict.values, viewer.query_by_title(title)[0]):
        table.setdefault(name, []).append(parse_cell(text))
    return table


def parse_cell(value):
    try:
        return json.loads(value)
    except ValueError, TypeError:
        return None if value == "-" else value


def test_statement_has_the_reasons_for_incomparability(searches, viewer):
    reasons = compare_searches(searches)["reasons"]
    (statement,) = get_statements(viewer)
    if reasons:
        assert statement == " ".join(["Scores are not comparable.", *reasons])
    else:
        assert statement.startswith("Scores are comparable")


def test_search_without_confirmation_is_not_comparable(query, records, create_search):
    search, other_search = (records.open("finished").get_search() for _ in range(2))
    search.name, search.spec["confirm"] = "unconfirmed", None
    create_search(search)
    (reason,) = compare_searches([(search, []), (other_search, [])])["reasons"]
    viewer = open_dashboard(query, ["finished", "unconfirmed"])
    assert get_statements(viewer) == [f"Scores are not comparable. {reason}"]


def test_statement_reports_one_or_too_many_searches(query, create_search):
    assert get_statements(open_dashboard(query, ["function"])) == ["Select two or more searches."]
    names = [f"many-{index}" for index in range(MAX_SEARCHES + 2)]
    for index, name in enumerate(names):
        search, _ = make_search(name, 0)
        search.created_at = index
        create_search(search)
    viewer = open_dashboard(query, names)
    assert get_statements(viewer)[1] == "Showing the latest 10 of 12 searches."
    assert [row["Search"] for row in query_winners(viewer)] == names[:1:-1]


def query_winners(viewer):
    (panel,) = [panel for panel in viewer.dashboard["panels"] if panel["title"] == "Winners"]
    return viewer.query_panel(panel, viewer.values)[0]


def test_winners_match_record(searches, viewer):
    for row, (search, trials) in zip(query_winners(viewer), searches, strict=True):
        winner = None if search.best is None else trials[search.best]
        test = (winner and winner.test) or {"metrics": {}, "intervals": {}}
        expected = {
            "Search": search.name,
            "State": search.state,
            "Best trial": search.best,
            "Best": winner and winner.score,
            "Baseline": trials[0].score if trials and search.name != "function" else None,
            "Verdict": search.verdict,
            "Test": test["metrics"].get(search.metric),
            "Tags": ", ".join(search.tags),
            "Note": search.note,
        }
        assert {name: row[name] for name in expected} == expected
        assert [row["Low"], row["High"]] == test["intervals"].get(search.metric, [None, None])


def test_differences_match_python(searches, viewer):
    comparison = compare_searches(searches)
    assert get_table(viewer, "What differs") == {
        f"{section}: {name}": list(map(parse_cell, values))
        for section, table in comparison["differences"].items()
        for name, values in table.items()
    }
    assert get_table(viewer, "Winners' differing") == {
        name: list(map(parse_cell, values)) for name, values in comparison["winner_params"].items()
    }


def test_test_metrics_match_record(searches, viewer):
    (rows,) = viewer.query_by_title("Winners' test metrics")
    assert {(row["search"], row["metric"]): row["value"] for row in rows} == {
        (search.name, metric): value
        for search, trials in searches
        if search.best is not None
        for metric, value in (trials[search.best].test or {}).get("metrics", {}).items()
    }


def test_best_so_far_matches_python(searches, viewer):
    (rows,) = viewer.query_by_title("Best so far")
    assert [row["compute"] for row in rows] == sorted(row["compute"] for row in rows)
    for search, trials in searches:
        expected = compute_best_so_far(trials)
        points = [row for row in rows if row["search"] == f"{search.name} ({search.metric})"]
        assert [point["compute"] for point in points] == approx(expected["seconds"])
        assert [point["value"] for point in points] == expected["score"]


def test_curves_match_winners_epochs(searches, viewer, records):
    epochs = [
        (search, epoch)
        for search, _ in searches
        if search.best is not None
        for epoch in records.open(search.name).get_epochs([search.best])
    ]
    names = {name for _, epoch in epochs for name in epoch.metrics}
    assert set(viewer.options["metric"]) == {"the objective", *names}
    for option, key in viewer.options["metric"].items():
        (rows,) = viewer.query_by_title("Winners' curves", metric=key)
        assert {(row["search"], row["epoch"]): row["value"] for row in rows} == {
            (f"{search.name} #{search.best} ({name})", epoch.epoch): epoch.metrics[name]
            for search, epoch in epochs
            for name in [search.metric if option == "the objective" else option]
            if name in epoch.metrics
        }


def assert_pair_matches(row, pair, names):
    assert [row["Search"], row["Minus"]] == names
    assert [row["Difference"], row["Test groups"]] == approx([pair["difference"], pair["groups"]])
    assert [row["Low"], row["High"]] == approx([pair["low"], pair["high"]], abs=1e-6)
    better = {"first": f"{names[0]} is better.", "second": f"{names[1]} is better."}
    conclusion = better.get(pair["better"], "Neither is clearly better.")
    assert row["Result"] == (pair["reason"] or conclusion)


def test_paired_differences_match_python(searches, viewer):
    pairs = sorted(compare_searches(searches)["paired"], key=lambda p: p["difference"] is None)
    for row, pair in zip(viewer.query_by_title("Paired")[0], pairs, strict=True):
        names = [searches[pair[side]][0].name for side in ("first", "second")]
        assert_pair_matches(row, pair, names)


@pytest.fixture(scope="module")
def pair_viewer(query, records):
    yield open_dashboard(query, ["pair-0", "pair-1"])
    for name in ("pair-0", "pair-1"):
        records.delete_search(name)


@settings(max_examples=40, derandomize=True)
@given(
    direction=st.sampled_from(["max", "min"]),
    group_count=st.sampled_from([1, 2, 5, 6, 11, 12, 40, 5000]),
    gap=st.sampled_from([-0.25, 0, 2**-7, 0.25]),
    noise=st.sampled_from([0, 0.01]),
    undefined_count=st.sampled_from([0, 0, 99, 100]),
    defect=st.none(),
)
@example("max", 5, 0.25, 0, 0, None)
@example("max", 6, 0.25, 0, 0, None)
@example("max", 40, 0.25, 0.01, 0, "no resamples")
@example("max", 40, 0.25, 0.01, 0, "other groups")
@example("max", 40, 0.25, 0.01, 0, "fewer resamples")
@example("max", 40, 0.25, 0.01, 0, "undefined score")
def test_paired_interval_matches_python(
    records, pair_viewer, direction, group_count, gap, noise, undefined_count, defect
):
    rng, winners = np.random.default_rng(0), []
    shared_noise = rng.normal(0, 0.05, 200)
    for index, score in enumerate([0.5, 0.5 + gap]):
        search, _ = make_search(f"pair-{index}", 0, direction=direction)
        search.fingerprint, search.best, search.created_at = "a" * 64, 0, -index
        own_defect, scores = index and defect, score + shared_noise + rng.normal(0, noise, 200)
        scores[: index * undefined_count] = np.nan
        scores = scores[: 100 if own_defect == "fewer resamples" else None].tolist()
        groups = np.arange(group_count) + (own_defect == "other groups")
        test = {"metrics": {"f1": None if own_defect == "undefined score" else score}}
        if own_defect != "no resamples":
            test |= summarize_bootstrap({"f1": scores}, groups)
        records.delete_search(search.name)
        records.create(search, [TrialRow(0, {}, 0, "completed", test=test)])
        winners.append((search, records.open(search.name).get_trial(0)))
    ((row,),) = pair_viewer.query_by_title("Paired")
    assert_pair_matches(row, compare_test_scores(*winners), ["pair-0", "pair-1"])


def test_t_quantile_matches_scipy(query):
    degrees = list(itertools.chain(range(1, 200), [10**3, 10**7]))
    rows = query(f"SELECT tidetune_get_t_quantile(n) AS t FROM unnest(ARRAY{degrees}) AS n")
    assert [row["t"] for row in rows] == approx(stdtrit(degrees, 0.975).tolist(), rel=1e-5)
