"""Runs the tidetune programs in the README and the migration pages, without Ray."""

import ast
import re

import pytest

import tidetune
from tests.runners import ROOT
from tests.tidetune.functions.helpers import search_source


@pytest.mark.parametrize(
    "page", ["README.md", "docs/migration/optuna.md", "docs/migration/ray-tune.md"]
)
def test_program_finds_the_optimum(page, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tidetune, "search", lambda config: search_source(config, tmp_path))
    programs = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    exec(programs[-1], {"__name__": "__main__"})
    assert ast.literal_eval(capsys.readouterr().out)["x"] == pytest.approx(2, abs=0.5)
