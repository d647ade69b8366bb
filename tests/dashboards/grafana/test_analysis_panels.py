"""Tags, notes, importances, marginal effects, pruning reasons, and a training function's search."""

import json
from math import log10

import pytest
from pytest import approx

from tests.dashboards.factories import INJECTION_TEXT
from tests.dashboards.grafana.searches import COMPLETE_SEARCHES, make_grafana_searches
from tests.dashboards.grafana.viewer import DashboardViewer
from tidetune.storage.record.views import get_search_key

parametrize_complete = pytest.mark.parametrize("name", COMPLETE_SEARCHES, ids=["two", "injection"])


def query_rows(query, name, title, dashboard="Search", **variables):
    viewer = DashboardViewer(query, dashboard, search=get_search_key(name), **variables)
    return [tuple(row.values()) for row in viewer.query_by_title(title)[0]]


def get_label(effect):
    return effect["name"] + (f" ({effect['condition']})" if effect["condition"] else "")


def get_effects(records, name):
    effects = records.open(name).get_search().effects["hyperparameters"]
    return sorted(effects, key=lambda effect: -effect["importance"])


def test_search_list_shows_tags_and_notes(query, records):
    viewer = DashboardViewer(query, "Searches")
    searches = [records.open(name).get_search() for name in make_grafana_searches()]
    (rows,) = viewer.query_by_title("Searches")
    assert {row["Search"]: (row["Tags"], row["Note"]) for row in rows} == {
        search.name: (", ".join(search.tags), search.note) for search in searches
    }
    assert set(viewer.options["tags"]) == {"any", *(tag for s in searches for tag in s.tags)}


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        (["river"], {"finished", *COMPLETE_SEARCHES}),
        (["any", "river", "1.10"], set(COMPLETE_SEARCHES)),
        ([INJECTION_TEXT], {INJECTION_TEXT}),
        (["frozen", "1.10"], set()),
    ],
)
def test_tag_filter_requires_every_selected_tag(query, tags, expected):
    keys = [DashboardViewer(query, "Searches").options["tags"][tag] for tag in tags]
    viewer = DashboardViewer(query, "Searches", tags=keys)
    assert {row["Search"] for row in viewer.query_by_title("Searches")[0]} == expected
    assert viewer.query_by_title("Totals")[0][0]["Searches"] == len(expected)
    options = DashboardViewer(query, "Compare searches", tags=keys).options["search"]
    assert set(options) == (expected or {"none"})


@parametrize_complete
def test_importances_have_intervals_for_each_branch(name, query, records):
    assert query_rows(query, name, "Importances") == [
        (get_label(effect), effect["importance"], effect["low"], effect["high"])
        for effect in get_effects(records, name)
    ]


def test_record_without_effects_has_importances_only(query, records):
    importances = records.open("finished").get_search().importances
    assert query_rows(query, "finished", "Importances") == [
        (name, importance, None, None) for name, importance in importances.items()
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("function", ["There are too few trials (6) to estimate importances."]),
        ("finished", ["This search was recorded without intervals or marginal effects."]),
        ("running", ["Importances have not been computed."]),
        (
            "two-objectives",
            [
                "The optimum of layers is at the low edge of its range. Try [0, 8].",
                "The optimum of lr (synthetic) is at the high edge of its range. Try [1e-05, 0.3].",
            ],
        ),
    ],
)
def test_notes_give_reason_or_edges(name, expected, query):
    assert query_rows(query, name, "Notes") == [(note,) for note in expected]


def test_notes_confirm_interior_optima(query, records):
    search = records.open("two-objectives").get_search()
    search.name = "interior"
    for effect in search.effects["hyperparameters"]:
        effect["edge"] = None
    records.create(search, [])
    rows = query_rows(query, "interior", "Notes")
    records.delete_search("interior")
    assert rows == [("No optimum is at the edge of its range.",)]


@parametrize_complete
def test_marginal_effects_match_record(name, query, records):
    viewer = DashboardViewer(query, "Search", search=get_search_key(name))
    curves, choices = {}, []
    for effect in get_effects(records, name):
        points = list(zip(*effect["marginal"].values(), strict=True))
        if effect["name"] in ("lr", "layers"):
            prefix, transform = ("log10 of ", log10) if effect["log"] else ("", float)
            curves[prefix + get_label(effect)] = [(approx(transform(x)), *y) for x, *y in points]
        else:
            choices += [
                (get_label(effect), x if isinstance(x, str) else json.dumps(x), *y)
                for x, *y in points
            ]
    assert list(viewer.options["effect"]) == list(curves)
    for label, position in viewer.options["effect"].items():
        assert query_rows(query, name, "Marginal effect:", effect=[position]) == curves[label]
    assert query_rows(query, name, "Marginal effect of choices") == choices


@pytest.mark.parametrize("name", ["finished", "1.10", "two-objectives"])
def test_pruning_reasons_match_record(name, query, records):
    expected = []
    for trial in records.open(name).get_trials():
        if trial.state != "pruned":
            continue
        values = [(trial.pruning or {}).get(k) for k in ("epoch", "score", "cutoff", "trial_count")]
        epoch, score, cutoff, trial_count = values
        if trial.pruning is None:
            reason = "The reason was not recorded."
        elif cutoff is None:
            reason = f"At epoch {epoch}, among {trial_count} trials: its curve was too low."
        else:
            reason = (
                f"At epoch {epoch}, its score of {score:g} missed the cut-off of {cutoff:g} "
                f"among {trial_count} trials: its curve was too low."
            )
        expected.append((trial.number, *values, reason))
    assert query_rows(query, name, "Why trials were pruned") == expected
    trials = ["0", str(expected[0][0])]
    rows = query_rows(query, name, "Trials", "Compare trials", trials=trials)
    assert [row[-1] for row in rows] == [None, expected[0][-1]]


def test_trial_zero_is_ordinary_without_a_baseline(query):
    viewer = DashboardViewer(query, "Search", search="function")
    assert {row["Role"] for row in viewer.query_by_title("Leaderboard")[0]} == {"", "best"}
    assert viewer.query_by_title("${search")[0][0]["Baseline"] is None
    assert "#0" in {row["trial"] for row in viewer.query_by_title("Learning curves")[0]}
    (rows,) = DashboardViewer(query, "Searches").query_by_title("Searches")
    assert [row["Gain"] for row in rows if row["Search"] == "function"] == [None]


def test_lists_mappings_and_null_are_choices(query):
    assert {row[0] for row in query_rows(query, "function", "Score by choice")} == {
        "hidden = [64]",
        "hidden = [128, 64]",
        'schedule = {"kind": "cosine", "period": 2}',
        "schedule = null",
        "schedule = null?",
        "depth = null",
    }
    rows = query_rows(query, "function", "Differing", "Compare trials", trials=["0", "1"])
    assert [row[2] for row in rows] == [
        *("4", "null"),
        *("[128, 64]", "[64]"),
        *("null", '{"kind": "cosine", "period": 2}'),
    ]
