"""Each benchmark runs end to end with `--tiny`. No test asserts a timing."""

import json
import subprocess
import sys

import pytest

from benchmarks.__main__ import COMPARISONS
from benchmarks.harness.process_profiler import ROOT

# search-efficiency needs recorded learning curves, from `--set curves=DIR`.
TESTED_SEPARATELY = ("mfgcn-trials", "maft-search", "mfgcn-search", "spill", "search-efficiency")


def run_tiny_benchmark(name, *options):
    command = [sys.executable, "-m", "benchmarks", name, "--tiny", "--json", *options]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_mfgcn_trials_trains_every_epoch_in_both_systems():
    result = run_tiny_benchmark("mfgcn-trials")
    assert result["ratio"] == pytest.approx(result["ours"] / result["stock"], rel=0.01)
    assert result["unit"] == "trials per hour"
    assert "cores" in result["hardware"]
    for system in ("ours", "stock"):
        (run,) = result["details"][system]
        assert (run["trials"], run["epochs"]) == (2, 4)
        assert 0 < result["scores"][system][0]["best_ap"] <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["maft-search", "mfgcn-search"])
def test_search_comparison_runs_selected_seeds_with_overrides(name):
    result = run_tiny_benchmark(
        name, "--set", "seeds=[3]", "--set", 'search={"budget": {"trials": 1}, "sampler": "random"}'
    )
    (ours,), (stock,) = result["details"]["ours"], result["details"]["stock"]
    assert (ours["trials"], ours["epochs"], stock["trials"]) == (1, 2, 2)
    assert result["ratio"] >= 0
    assert all(scores["loss"] > 0 for (scores,) in result["scores"].values())


@pytest.mark.slow
def test_spill_benchmark_decodes_each_shard_once():
    details = run_tiny_benchmark("spill")["details"]
    assert details["spilled"][0]["decodes"] == details["shards"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in COMPARISONS if name not in TESTED_SEPARATELY])
def test_result_has_documented_keys(name):
    result = run_tiny_benchmark(name)
    assert {"ours", "stock", "unit", "ratio", "hardware"} <= result.keys()
    assert result["repeats"]["ours"]
    assert result["details"]
