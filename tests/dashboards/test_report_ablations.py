"""The report's ablations and screened candidates, in Chromium."""

import pytest

from tests.dashboards.browser import open_page
from tests.dashboards.factories import INJECTION_TEXT, SEARCHED_PARAMS, make_search
from tidetune.core.ablation import WINNER, AblationPlan, TableSpec, Variant
from tidetune.core.rows import AblationRow, AblationRunRow
from tidetune.dashboards.report import write_report
from tidetune.storage.record.repository import RecordRepository


def make_ablation_rows(trial, epochs):
    plan = AblationPlan({"layers": 2}, assessor=None)
    lines = [plan.add_variant(f"layers={n}", str(n), Variant({"layers": n})) for n in (1, 2, 4, 8)]
    plan.tables = [
        TableSpec(
            "layers", INJECTION_TEXT, ["f1"], lines, INJECTION_TEXT, costs=True, charted=["f1"]
        )
    ]
    costs = {WINNER: {"parameters": 1234, "latency_ms": 0.5, "memory_mb": 2.0}}
    yield AblationRow(trial, epochs, plan.build_layout(), costs, "cpu")
    for repeat in (0, 1):
        counts = {
            "confusions": [{"classes": [INJECTION_TEXT, "b"], "counts": [[3, repeat], [0, 2]]}],
            "reliability": {"rows": [0, 4], "confidence": [0, 3.0], "correct": [0, 1 + repeat]},
        }
        for variant, f1 in ((WINNER, 0.8), ("layers=1", 0.4)):
            scores = {"overall": {"f1": f1 + repeat / 10}}
            yield AblationRunRow(trial, epochs, variant, repeat, "completed", scores, counts)
        yield AblationRunRow(trial, epochs, "layers=4", repeat, "failed", error=INJECTION_TEXT)


def test_report_renders_and_escapes_ablations_and_screening(browser, tmp_path):
    search, rows = make_search("harbour")
    params = dict.fromkeys(SEARCHED_PARAMS, INJECTION_TEXT)
    entry = {"cohort": 0, "params": params, "error": None, "nominated": True}
    search.screened = [entry | {"screened_metrics": {"f1": 0.25}}]
    rows += [
        *make_ablation_rows(search.best, 6),
        *make_ablation_rows(search.best, 9),
        *make_ablation_rows(search.best + 1, 6),
    ]
    RecordRepository(tmp_path).create(search, rows)
    path = write_report(RecordRepository(tmp_path).open("harbour"), tmp_path / "report.html")
    with open_page(browser, path) as page:

        def get_traces(chart):
            return page.evaluate("id => document.getElementById(id).data", f"ablation-0-{chart}")

        assert page.locator(".heading h1").all_inner_texts() == [
            f"Ablations of trial {search.best}, {epochs} epochs" for epochs in (9, 6)
        ]
        card = page.locator(".ablation").first
        assert card.locator("h2").text_content() == INJECTION_TEXT
        assert [line.split("\t") for line in card.locator("tbody tr").all_inner_texts()] == [
            ["1", "0.450 ± 0.071", "-", "-", "-", "2"],
            ["2 *", "0.850 ± 0.071", "1,234", "0.50", "2.00", "2"],
            ["4", "-", "-", "-", "-", "2 failed"],
        ]
        (sweep,) = get_traces("sweep-0")
        assert (sweep["x"], sweep["y"]) == ([1, 2, 4], pytest.approx([0.45, 0.85, None]))
        assert get_traces("confusion-0")[0]["text"] == [[6, 1], ["", 4]]
        assert [(trace["x"], trace["y"]) for trace in get_traces("reliability")] == [
            ([0.75], [0.375])
        ] * 2
        assert "screened f1" in page.inner_text("#screened thead")
        assert page.locator("#screened td").all_text_contents()[:3] == [
            "nominated",
            "0.2500",
            INJECTION_TEXT,
        ]
        assert page.evaluate("window.hacked") is None
