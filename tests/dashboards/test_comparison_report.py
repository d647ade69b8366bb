"""The report of several searches: the command, the Python function and the page."""

import pytest

from tests.dashboards.browser import (
    PHONE,
    get_table,
    get_traces,
    has_horizontal_overflow,
    open_page,
)
from tests.dashboards.factories import (
    INJECTION_TEXT,
    make_annotated_search,
    make_function_search,
    make_search,
)
from tests.runners import invoke_cli
from tidetune import InputError, report
from tidetune.storage.record.repository import RecordRepository


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    directory = tmp_path_factory.mktemp("store")
    repository = RecordRepository(directory, f"sqlite:///{directory}/record.sqlite")
    search, rows = make_annotated_search(INJECTION_TEXT, test_score=0.9)
    search.tags, search.note, search.versions = [INJECTION_TEXT], INJECTION_TEXT, {"ray": "2.62"}
    search.spec["space"]["lr"], search.origin["code"] = {"log": [0.001, 0.1]}, {"task.py": "c0de"}
    for entry in (
        (search, rows),
        make_annotated_search("harbour"),
        make_annotated_search("repeat", test_score=0.801),
        make_annotated_search("river", fingerprint="b" * 64),
        make_function_search("function"),
        make_search("empty", 0),
    ):
        repository.create(*entry)
    return repository.redacted_url


def test_command_compares_winners_progress_curves_and_origins(browser, db, tmp_path):
    path, names = tmp_path / "both.html", ["harbour", INJECTION_TEXT]
    assert invoke_cli("report", *names, "--db", db, "--out", path).out == f"{path}\n"
    records = [RecordRepository(db=db).open(name) for name in names]
    winners = [record.get_search().best for record in records]
    with open_page(browser, path) as page:
        assert page.inner_text("h1") == f"{INJECTION_TEXT} beats harbour on the test split"
        assert "-0.1 (95% interval -0.1" in page.inner_text("#pairs")
        assert get_traces(page, "intervals")[0]["x"] == [pytest.approx(-0.1)]

        table = get_table(page, "#winners")
        assert table[""] == names and table["test score"] == ["0.8000", "0.9000"]
        assert table["winner"] == [f"trial {number}" for number in winners]
        assert table["tags"][1] == table["note"][1] == INJECTION_TEXT
        assert page.evaluate("window.hacked") is None and page.locator("b").count() == 0

        differences = get_table(page, "#differences")
        assert differences["lr"] == ['{"log": [1e-05, 0.03]}', '{"log": [0.001, 0.1]}']
        assert differences["ray"] == ["2.61", "2.62"] and differences["task.py"][1] == "c0de"
        assert "Data: no recorded difference" in differences

        traces = zip(get_traces(page, "progress-0"), get_traces(page, "winner-curves"), strict=True)
        for record, number, (progress, curve) in zip(records, winners, traces, strict=True):
            trials = record.get_trials(ranked=True)
            assert progress["x"][-1] == sum(trial.epochs for trial in trials)
            assert progress["y"][-1] == trials[0].score
            scores = [epoch.score for epoch in record.get_epochs([number])]
            assert curve["y"] == pytest.approx(scores, rel=1e-4)


def test_different_data_and_objectives_are_not_comparable(browser, db, tmp_path):
    path = report("harbour", "river", "function", "empty", out=tmp_path / "all.html", db=db)
    with open_page(browser, path, **PHONE) as page:
        assert page.inner_text("h1") == "The scores are not comparable"
        assert "The objectives differ" in page.inner_text("#reasons")
        assert page.locator("#intervals").count() == 0
        assert [len(get_traces(page, f"progress-{index}")) for index in (0, 1)] == [2, 1]
        assert get_table(page, "#winners")["winner"][2:] == ["trial 3", "none"]
        assert not has_horizontal_overflow(page)


@pytest.mark.parametrize(
    ("names", "headline"),
    [
        (["harbour", "repeat"], "No search is shown to be the best"),
        (["harbour", "repeat", INJECTION_TEXT], "beats the other searches on the test split"),
        (["harbour", INJECTION_TEXT, "river"], "Some scores are not comparable"),
    ],
)
def test_headline_claims_only_what_every_pair_shows(db, tmp_path, monkeypatch, names, headline):
    monkeypatch.chdir(tmp_path)
    assert report(*names, db=db).name == "comparison.html"
    assert f"{headline}</h1>" in (tmp_path / "comparison.html").read_text()


def test_report_replaces_only_earlier_reports(db, tmp_path):
    path = tmp_path / "page.html"
    path.write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        report("harbour", "river", out=path, db=db)
    report("harbour", "river", out=path, db=db, overwrite=True)
    assert "Leaderboard" in report("harbour", out=path, db=db).read_text()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["harbour", "harbor"], "Did you mean harbour?"),
        (["harbour", "harbour"], "harbour is named twice"),
        (list(map(str, range(21))), "1 to 20 searches, and 21 were named"),
    ],
)
def test_command_rejects_invalid_names(db, tmp_path, names, message):
    result = invoke_cli("report", *names, "--db", db, "--out", tmp_path / "page.html")
    assert message in result.expect_error() and not (tmp_path / "page.html").exists()
