import json
import runpy
from pathlib import Path

import numpy as np
import pytest

from benchmarks.__main__ import main
from benchmarks.harness.curve_tasks import load_curve_tasks


@pytest.fixture
def curves(tmp_path):
    """Two table tasks whose loss falls towards the distance from a point."""
    configurations = np.exp(np.random.default_rng(0).uniform(-5, 0, (200, 2)))
    space = {name: {"type": "float", "low": np.exp(-5), "high": 1, "log": True} for name in "ab"}
    tasks, tables = [], {}
    for name, center in ("first", -1), ("second", -4):
        distances = np.linalg.norm(np.log(configurations) - center, axis=1)
        tables[name] = table = distances[:, None] + 1 / np.arange(1, 11)
        task = {"name": name, "family": "taskset", "direction": "min", "max_epochs": 10}
        values = {"best_value": table.min(), "median_final_value": np.median(table[:, -1])}
        tasks.append(task | values | {"space": space})
    np.savez(tmp_path / "taskset.npz", configurations=configurations, **tables)
    (tmp_path / "tasks.json").write_text(json.dumps(tasks))
    return tmp_path


def test_regret_is_reported_by_budget_and_family(curves, capsys):
    assignments = [f"curves={curves}", "seeds=1", "processes=1", "warm_start=related"]
    main(["search-efficiency", "--json", *(f"--set={item}" for item in assignments)])
    result = json.loads(capsys.readouterr().out)
    assert {budget: list(entry) for budget, entry in result["regret"].items()} == {
        "10": ["all", "taskset"],
        "30": ["all", "taskset"],
    }
    assert 0 <= result["regret"]["30"]["all"] <= result["regret"]["10"]["all"] < 0.5
    assert list(result["details"]) == ["tidetune", "random", "stock", "warm_start"]


def test_reader_agrees_with_reference_reader(shared_data):
    directory = Path(shared_data).with_name("curves")
    expected_tasks = runpy.run_path(str(directory / "curves.py"))["load_tasks"](directory)
    rng = np.random.default_rng(0)
    for task, expected in zip(load_curve_tasks(directory), expected_tasks, strict=True):
        params = {name: rng.uniform(item["low"], item["high"]) for name, item in task.space.items()}
        curve = task.compute_curve(params)
        assert curve == expected.get_curve(params)
        assert task.compute_regrets(curve[-1]) == pytest.approx(expected.get_regret(curve[-1]))
