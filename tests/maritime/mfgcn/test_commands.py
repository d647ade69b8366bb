import json
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.csv
import pytest

from benchmarks.mfgcn_quality import (
    compare_methods,
    evaluate_approach_baselines,
    evaluate_boosting_baselines,
)
from tests.maritime.mfgcn.helpers import build_encounters, build_log
from tidetune.maritime.mfgcn.importer.ais_import import write_segments
from tidetune.storage.datasets.reader import open_dataset


@pytest.fixture
def tidetune(tmp_path):
    def run_cli(*arguments, expected=0):
        command = [sys.executable, "-m", "tidetune", *map(str, arguments)]
        environment = os.environ | {"TIDETUNE_STORE": str(tmp_path / "runs")}
        process = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert process.returncode == expected, process.stderr
        return json.loads(process.stdout) if "--json" in arguments else process.stderr

    return run_cli


def test_generate_writes_dataset_and_contact_sheet(tidetune, tmp_path):
    options = ["--segments", 20, "--sheet", tmp_path / "sheet.png", "--json"]
    summary = tidetune("data", "generate", "mfgcn", tmp_path / "data", *options)
    assert (summary["model"], summary["rows"]) == ("mfgcn", 20)
    assert (tmp_path / "sheet.png").exists()


def test_import_requires_timezone_for_naive_timestamps(tidetune, tmp_path):
    fixes = build_log(*build_encounters(12)).positions.select(
        ["vessel", "time", "lat", "lon", "sog", "cog"]
    )
    local_times = fixes["time"].cast(pa.int64()).cast(pa.timestamp("s"))
    pyarrow.csv.write_csv(fixes.set_column(1, "time", local_times), tmp_path / "log.csv")
    command = ["data", "import", "mfgcn", tmp_path / "data", "--ais", tmp_path / "log.csv"]
    assert "--timezone" in tidetune(*command, expected=2)
    summary = tidetune(*command, "--timezone", "Europe/Paris", "--json")
    assert all(classes["close_quarters"] for classes in summary["classes"].values())


@pytest.mark.parametrize("preset", ["mfgcn", "mfgcn-quick"])
def test_presets_search_paper_hyperparameters(tidetune, preset):
    samples = tidetune("check", preset, "--samples", 20, "--no-estimate", "--json")["samples"]
    for name in ("interval", "graphs", "edge_threshold", "pooling"):
        assert len({sample[name] for sample in samples}) > 1


def test_baselines_fit_separable_task(tmp_path):
    log = build_log(*build_encounters(10), *build_encounters(6, first=10, abeam=100))
    dataset = write_segments(tmp_path / "data", log)
    results = evaluate_boosting_baselines(dataset, {"window": 2, "features": "key"})
    for method, by_task in (results | evaluate_approach_baselines(dataset)).items():
        assert by_task["close_quarters"]["f1"] > 0.9, method


@pytest.mark.slow
def test_quick_search_outperforms_baselines_on_seine_holdout(tidetune, tmp_path, seine_logs):
    first, second, test_log = seine_logs
    logs = ["--ais", first, "--ais", second, "--test-ais", test_log, "--timezone", "Europe/Paris"]
    tidetune("data", "import", "mfgcn", tmp_path / "seine", *logs)
    tidetune("search", "mfgcn-quick", "--data", tmp_path / "seine")
    results = compare_methods(
        open_dataset(tmp_path / "seine"), tidetune("best", "mfgcn-quick", "--json")
    )
    ap = {method: by_task["close_quarters"]["ap"] for method, by_task in results.items()}
    baseline_aps = ap["closest approach"], ap["gradient boosting on five features"]
    assert ap["MF-GCN, tuned"] > max(0.7, *baseline_aps)
