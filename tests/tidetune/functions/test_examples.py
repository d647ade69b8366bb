"""The examples in examples/functions, several ranks for one trial, and a search on real Ray."""

import difflib
import os
import runpy
import shutil
import subprocess
import sys

import psutil
import pytest

import tidetune
from tests.runners import ROOT, SimulatedCrash
from tests.tidetune.functions.helpers import resume_function, search_function, search_source
from tidetune.cluster.runtime.resources import Capacity
from tidetune.core.errors import InputError
from tidetune.search_spaces.schema import Resources

EXAMPLES = ROOT / "examples/functions"
SHORT = ["budget.trials=2", "budget.epochs=4", "confirm=false", "save_every=0", "stopping=false"]
SCRIPT = """
import tidetune

def search(center):
    def objective(params, trial):
        assert open("relative.txt").read() == "found"
        if trial.number == 3:
            raise ValueError("a failure in user code")
        return {"loss": (params["x"] - center) ** 2}

    content = {"objective": {"loss": "min"}, "budget": {"trials": 20}}
    return tidetune.search(content | {"model": objective, "space": {"x": {"float": [-5, 5]}}})

search(2)
"""


@pytest.mark.parametrize("name", ["pytorch_mlp", "lightning_mlp", "sklearn_boosting"])
def test_example_is_a_small_edit_and_resumes(tmp_path, name):
    untuned, tuned = ((EXAMPLES / part / f"{name}.py").read_text() for part in ("untuned", ""))
    changes = difflib.ndiff(untuned.splitlines(), tuned.splitlines())
    assert sum(line.startswith("+ ") and bool(line[2:]) for line in changes) <= 6

    def crash_in_epoch_three(attempt, result):
        if result.epoch.epoch == 3:
            raise SimulatedCrash
        return result

    source = EXAMPLES / f"{name}.yaml"
    with pytest.raises(SimulatedCrash):
        search_source(source, tmp_path, overrides=SHORT, intercept=crash_in_epoch_three)
    first_epochs = tidetune.results(name, store=tmp_path).record.get_epochs()
    results = resume_function(None, tmp_path, name=name)
    assert results.record.get_epochs()[:2] == first_epochs  # with timestamps, so not repeated
    assert [(row["state"], row["epochs"]) for row in results.trials()] == [("completed", 4)] * 2
    scores = [
        row.score * (1 if name.endswith("mlp") else -1) for row in results.record.get_epochs([0])
    ]
    assert scores == sorted(scores) and scores[0] < scores[-1]
    assert any(results.download_checkpoint(tmp_path / "out").iterdir())


def test_distributed_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in EXAMPLES.glob("distributed_mlp.*"):
        shutil.copy(path, tmp_path)
    runpy.run_path("distributed_mlp.py", run_name="__main__")
    overrides = ["budget.trials=2", "budget.epochs=2", "confirm={seeds: 2, max_seeds: 2}"]
    overrides.append("start_from={width: 64, lr: 0.5}")
    best = search_source(tmp_path / "distributed_mlp.yaml", tmp_path, overrides=overrides).best()
    assert (best["number"], best["device"]) == (1, "2 x cpu")
    assert best["test"]["accuracy"] > 0.7 > best["baseline"]["test"]["accuracy"]


def test_ranks_share_a_group_and_recover_from_pruning_and_failure(tmp_path):
    def train(params, trial):
        import torch

        total = torch.tensor(trial.rank + 1.0)
        if (trial.number, trial.rank) == (4, 1):
            raise ValueError("only rank 1 fails")
        torch.distributed.all_reduce(total)
        for connection in psutil.Process().net_connections():
            assert connection.laddr.ip in ("127.0.0.1", "::1")
        for _ in range(trial.max_epochs):
            trial.report(
                {"error": trial.number % 5, "total": total, "pid": os.getpid()},
                lambda path: [
                    (path / n).write_text(str(trial.rank)) for n in ("a", f"r{trial.rank}")
                ],
            )

    children = set(psutil.Process().children())
    options = {"budget": {"trials": 6, "epochs": 3}, "stopping": {"after": 1}}
    results = search_function(train, tmp_path, resources={"processes": 2}, **options)
    trials = results.trials()
    assert [trial["state"] for trial in trials[3:]] == ["pruned", "failed", "completed"]
    assert trials[4]["error"].startswith("Rank 1: ValueError: only rank 1 fails (test_examples.py")
    assert trials[0]["metrics"]["pid"] == trials[3]["metrics"]["pid"]
    assert trials[5]["metrics"]["total"] == 3
    files = results.download_checkpoint(tmp_path / "out").iterdir()
    assert {path.name: path.read_text() for path in files} == {"a": "0", "r0": "0", "r1": "1"}
    assert set(psutil.Process().children()) <= children


def test_trial_reserves_a_gpu_for_each_process():
    nodes = [{"CPU": 16, "GPU": 5}, {"CPU": 16, "GPU": 1}]
    capacity = Capacity.from_nodes(Resources(processes=2), nodes)
    assert (capacity.get_resource_request()["GPU"], capacity.count_slots(nodes)) == (2, 2)
    with pytest.raises(InputError, match="no node has more than 5"):
        Capacity.from_nodes(Resources(gpus=6), nodes)


def test_closure_in_a_script_is_searched_on_ray_without_torch(tmp_path):
    # This shadows torch in every process, and records any attempt to import it.
    (tmp_path / "torch.py").write_text(
        f"open({str(tmp_path / 'imported')!r}, 'w'); raise ImportError"
    )
    (tmp_path / "relative.txt").write_text("found")
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=environment, check=True)
    assert not (tmp_path / "imported").exists()
    results = tidetune.results("objective", store=tmp_path / "tidetune-runs")
    assert results.summary()["trials"] == {"completed": 19, "failed": 1}
    assert 'script.py", line 8, in objective' in results.trials()[3]["error"]
    assert results.best()["params"]["x"] == pytest.approx(2, abs=0.5)
