"""`compare`, `list`, `tag`, `note` and `delete`, and the tables of `Results`."""

import csv
import io
import shutil
import sys
from datetime import timedelta
from html import escape

import pytest

import tidetune
from tests.dashboards.factories import INJECTION_TEXT, make_search
from tests.recorded_searches import PRUNING, STRUCTURED_VALUES, make_annotated_search
from tests.runners import ROOT, invoke_cli
from tidetune.storage.record.repository import RecordRepository


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    monkeypatch.setenv("TIDETUNE_STORE", str(tmp_path / "store"))
    repository = RecordRepository()
    searches = [
        make_annotated_search("river"),
        make_search("harbour"),
        make_search("2026", metric="error", direction="min"),
        make_search("busy", running_count=2),
    ]
    for index, (search, rows) in enumerate(searches):
        search.fingerprint, search.versions = "f" * 64, {"torch": f"2.1{index}"}
        search.created_at -= 86400 * (3 - index)
        repository.create(search, rows)
    return repository


def list_names(*filters):
    return [search["name"] for search in invoke_cli("list", *filters, "--json").json]


def test_references_select_trials():
    best = {name: tidetune.results(name).best()["number"] for name in ("river", "harbour", "2026")}
    for arguments, expected in [
        (["river", 0, 3], [("river", 0), ("river", 3)]),
        (["river:3", "harbour:baseline"], [("river", 3), ("harbour", 0)]),
        (["river", "harbour:best", "2026"], list(best.items())),
        (["river", "2026:best"], [("river", best["river"]), ("2026", best["2026"])]),
    ]:
        result = invoke_cli("compare", *arguments, "--json").json
        assert list(zip(result["searches"], result["trials"], strict=True)) == expected
    assert tidetune.compare_trials(tidetune.results("river"), "2026") == result
    assert tidetune.results("river").compare([0, 1])["params"]["hidden"] == [*STRUCTURED_VALUES[:2]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["river"], "at least two"),
        (["river:x", "harbour"], "river:best"),
        (["river:99", "harbour"], "no trial 99"),
        (["river", "harbor"], "Did you mean harbour"),
        (["river", *range(101)], "1 to 100"),
    ],
)
def test_invalid_reference_is_rejected(arguments, message):
    assert message in invoke_cli("compare", *arguments).expect_error()


def test_comparison_table_names_differences_and_incomparable_scores():
    output = invoke_cli("compare", "river", "harbour").out
    for fragment in ("2.10", "2.11", "better", "epochs", "Score by epoch", "recorded without"):
        assert fragment in output
    assert "not comparable" not in output
    output = invoke_cli("compare", "river", "2026:best").out
    assert output.startswith("The scores are not comparable. The objectives differ")


def test_pruning_reason_is_shown():
    reason = "0.61 at epoch 3 missed the cut-off 0.7 among 9 trials: it ranked low"
    assert f"Trial 7 pruned: f1 {reason}." in invoke_cli("trials", "river").out
    assert reason in invoke_cli("compare", "river", 0, 7).out
    assert invoke_cli("trials", "river", "--json").json[7]["pruning"] == PRUNING
    rows = list(csv.DictReader(io.StringIO(invoke_cli("trials", "river", "--csv").out)))
    assert (rows[7]["pruning.cutoff"], rows[7]["params.hidden"]) == ("0.7", '{"kind": "=1+1"}')


def test_tables_show_structured_values_as_json():
    for arguments in (["trials", "river"], ["compare", "river", 0, 1, 2]):
        output = invoke_cli(*arguments).out
        assert all(text in output for text in ("[128, 64]", '{"kind": "=1+1"}', "null"))


def test_search_without_a_baseline_or_loss(repository):
    search, rows = make_search("function")
    search.spec["baseline"] = None
    for row in rows:
        vars(row).get("metrics", {}).pop("loss", None)
    repository.create(search, rows)
    assert tidetune.results("function").best()["baseline"] is None
    assert "baseline" not in invoke_cli("trials", "function").out
    assert "no baseline" in invoke_cli("compare", "function:baseline", "river").expect_error()
    assert "no dataset is recorded for function" in invoke_cli("compare", "function", "river").out


def test_list_filters():
    invoke_cli("tag", "harbour", "keep", "x")
    invoke_cli("tag", "busy", "keep")
    assert list_names() == ["river", "harbour", "2026", "busy"]
    assert list_names("--tag", "keep") == ["harbour", "busy"]
    assert list_names("--tag", "keep", "--tag", "x") == ["harbour"]
    assert list_names("--tag", INJECTION_TEXT) == list_names("--model", "script") == ["river"]
    assert list_names("--state", "running", "--state", "failed") == ["busy"]
    assert list_names("--name", "*R") == list_names("--older-than", "36h") == ["river", "harbour"]
    assert list_names("--newer-than", "36h", "--name", "us") == ["busy"]
    assert len(tidetune.list_searches(tags="keep", newer_than=timedelta(days=1))) == 1
    assert "No search matches" in invoke_cli("list", "--tag", "none").out
    assert "succeeded" in invoke_cli("list", "--state", "done").expect_error()
    assert "7d" in invoke_cli("list", "--older-than", "week").expect_error()


def test_list_skips_a_corrupt_record_with_a_warning(repository):
    repository.store.put("searches/harbour/record.sqlite", b"not a database" * 100)
    result = invoke_cli("list", "--json")
    assert (len(result.json), result.err.startswith("Skipped harbour:")) == (3, True)


def test_tags_and_notes_are_printed_literally():
    assert invoke_cli("tag", "busy", "[bold]x", "y", "--json").json["tags"] == ["[bold]x", "y"]
    assert invoke_cli("tag", "busy", "y", "--remove").out == "Tags of busy: [bold]x\n"
    invoke_cli("note", "busy", "[red]a\x1b[2J")
    assert invoke_cli("note", "busy", "--json").json["note"] == "[red]a\x1b[2J"
    assert invoke_cli("note", "busy").out == "[red]a\\x1b[2J\n"
    output = invoke_cli("list", "--name", "busy").out
    assert output.split()[-2:] == ["[bold]x", "[red]a\\x1b[2J"]
    assert invoke_cli("note", "busy", "").out == "No note.\n"


@pytest.mark.parametrize(
    ("options", "answer", "exit_code", "is_deleted"),
    [
        (["--dry-run", "--yes"], "y\n", 0, False),
        ([], "", 2, False),
        ([], "\n", 1, False),
        ([], "y\n", 0, True),
        (["--yes"], "", 0, True),
    ],
)
def test_delete_requires_confirmation(monkeypatch, options, answer, exit_code, is_deleted):
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
    result = invoke_cli("delete", "river", *options, "--json")
    assert (result.code, "river" not in list_names()) == (exit_code, is_deleted)
    assert exit_code or [plan["deleted"] for plan in result.json] == [is_deleted]


def test_released_searches_can_be_compared_tagged_and_deleted(tmp_path):
    store = shutil.copytree(ROOT / "tests/fixtures/release-0.2.0/store", tmp_path / "released")
    result = tidetune.compare_trials("maft-finished", "mfgcn-finished", store=store)
    assert not result["comparable"]
    assert tidetune.results("maft-finished", store=store).add_tags("old") == ["old"]
    tidetune.delete_searches(*(path.name for path in store.glob("searches/*")), store=store)
    assert list(store.iterdir()) == []


def test_dataframes_keep_values_and_types(monkeypatch):
    results = tidetune.results("river")
    frame, best = results.to_dataframe(), results.best()
    assert frame["params.hidden"].tolist()[:3] == list(STRUCTURED_VALUES)
    assert frame.loc[best["number"], ["score", "test.f1"]].tolist() == [
        best["score"],
        best["test"]["f1"],
    ]
    assert (frame["best_epoch"].dtype, frame["score"].dtype) == ("Int64", float)
    curve = results.to_dataframe("epochs").query("trial == 0")["metrics.f1"]
    assert curve.tolist() == [row["f1"] for row in results.curve(0)]
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(tidetune.InputError, match=r"\.\[pandas\]"):
        results.to_dataframe()


def test_notebook_html_escapes_text(repository):
    page = tidetune.results("river")._repr_html_()
    assert page.count("<tr>") == 9
    assert escape("<script>") in page
    assert "<script>" not in page
    repository.create(*make_search("empty", 0))
    assert "0 of 4 trials" in tidetune.results("empty")._repr_html_()
    assert tidetune.results("empty").to_dataframe().empty


def test_reports_are_written_from_python(tmp_path):
    single = tidetune.results("harbour").report(tmp_path / "one.html").read_text()
    both = tidetune.report("harbour", "busy", out=tmp_path / "two.html").read_text()
    assert ["harbour" in page.partition("</title>")[0][-200:] for page in (single, both)] == [
        True
    ] * 2
    assert single != both
