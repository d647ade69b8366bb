import csv
import re
import shlex
import statistics

import pytest
from typer.main import get_command

from tests.runners import ROOT, invoke_cli, run_cli
from tidetune.cli.main import app

PAGES = [
    *(ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")),
    *sorted((ROOT / "docs").rglob("*.md")),
]


def test_first_search_tutorial_runs_and_confirms_best_trial(tmp_path):
    page = (ROOT / "docs/tutorial/first-search.md").read_text()
    for language, text in re.findall(r"```(console|yaml)\n(.*?)```", page, re.DOTALL):
        if language == "yaml":
            (tmp_path / "harbour.yaml").write_text(text)
            continue
        for line in text.splitlines():
            outcome = run_cli(*shlex.split(line.removeprefix("$ tidetune ")), cwd=tmp_path)
            assert outcome.code == 0, line + outcome.err
    best = invoke_cli("best", "harbour", "--json", "--store", tmp_path / "tidetune-runs").json
    # TPE's suggestions depend on the completion order of the two workers.
    assert best["verdict"] in ("better", "no_clear_winner")
    assert (best["confirmation"]["seeds"], len(best["confirmation"]["finalists"]) > 0) == (3, True)
    for name in ("harbour.html", "scenes.png", "why.html"):
        assert (tmp_path / name).stat().st_size
    predictions = list(csv.DictReader((tmp_path / "predictions.csv").read_text().splitlines()))
    accuracy = statistics.mean(row["prediction"] == row["label"] for row in predictions)
    assert accuracy == pytest.approx(best["test"]["accuracy"], abs=0.01)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in get_anchors(target), f"{path}#{anchor}"


def get_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_commands_and_options_exist(page):
    blocks = re.findall(r"```(?:console|sh|bash)\n(.*?)```", page.read_text(), re.DOTALL)
    script = "".join(blocks).replace("\\\n", "")
    for line in re.findall(r"(?:^|[$|] |ray )tidetune (.*)", script, re.MULTILINE):
        tokens, subcommand = shlex.split(line, comments=True), get_command(app)
        while hasattr(subcommand, "commands"):
            subcommand = subcommand.commands[tokens.pop(0)]
        known_options = {name for option in subcommand.params for name in option.opts}
        assert {token for token in tokens if token.startswith("--")} <= known_options, line
