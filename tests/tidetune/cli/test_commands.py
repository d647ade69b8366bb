"""The read-only commands, on a search that ran in this process."""

import csv
import io
import subprocess
import sys

import pytest

from tests.runners import ROOT, build_blob_config, invoke_cli, search_in_process, write_search_file
from tests.toys import Blobs, write_blobs


@pytest.fixture(scope="module")
def store(blobs, tmp_path_factory):
    class TextParamTask(Blobs):
        settings = Blobs.settings | {"note": "plain"}

    store = tmp_path_factory.mktemp("store")
    content = build_blob_config(blobs, model=TextParamTask, confirm={"finalists": 2, "seeds": 2})
    content["space"]["note"] = ["=1+1", "[bold]x"]
    search_in_process(content, blobs, store)
    return store


@pytest.fixture(autouse=True)
def _store_environment(store, monkeypatch):
    monkeypatch.setenv("TIDETUNE_STORE", str(store))


def test_json_output_has_public_keys(blobs):
    trials, best = (
        invoke_cli("trials", "toy", "--json").json,
        invoke_cli("best", "toy", "--json").json,
    )
    common_keys = {"number", "params", "score", "checkpoint"}
    assert all(
        common_keys | {"state", "metrics", "best_epoch", "epochs"} <= t.keys() for t in trials
    )
    assert common_keys | {"test", "baseline", "verdict"} <= best.keys()
    assert best["baseline"]["score"] == trials[0]["score"]
    assert invoke_cli("status", "toy", "--json").json["state"] == "succeeded"
    assert [search["name"] for search in invoke_cli("list", "--json").json] == ["toy"]
    summary = invoke_cli("data", "show", blobs.uri, "--json").json
    assert (summary["rows"], summary["splits"]["test"]) == (800, 160)
    assert (summary["model"], summary["fingerprint"]) == ("blobs", blobs.fingerprint)


def test_tables_show_results_without_interpreting_markup():
    best = invoke_cli("best", "toy").out
    assert all(
        fragment in best
        for fragment in ("Verdict:", "(baseline)", "test accuracy", "No importances")
    )
    assert "[bold]x" in invoke_cli("trials", "toy").out
    assert invoke_cli("logs", "toy").out.count("Trial ") == 8


def test_csv_escapes_formulas():
    rows = list(csv.DictReader(io.StringIO(invoke_cli("trials", "toy", "--csv").out)))
    assert {row["params.note"] for row in rows} == {"plain", "'=1+1", "[bold]x"}
    assert [float(row["score"]) for row in rows] == [
        trial["score"] for trial in invoke_cli("trials", "toy", "--json").json
    ]


def test_compare_lists_only_differing_params():
    assert set(invoke_cli("compare", "toy", 0, 1, "--json").json["params"]) == {
        "width",
        "lr",
        "note",
    }
    assert "no trial 99" in invoke_cli("compare", "toy", 0, 99).expect_error()


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["list"],
        ["trials", "toy"],
        ["best", "toy"],
        ["compare", "toy:best", "toy:baseline"],
        ["delete", "toy", "--dry-run"],
        ["status", "toy"],
        ["check", "maft", "--json"],
    ],
)
def test_read_only_commands_import_neither_torch_nor_ray(arguments):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tidetune", *arguments],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "ray"}


def test_invalid_input_is_rejected_without_writing_to_store(blobs, store, tmp_path):
    initial_paths = sorted(store.rglob("*"))
    file = write_search_file(tmp_path / "s.yaml", build_blob_config(blobs))
    assert "already used" in invoke_cli("search", file).expect_error()
    assert (
        "no dataset at"
        in invoke_cli("search", file, "--name", "b", "--data", tmp_path / "no").expect_error()
    )
    assert "lacks aerial" in invoke_cli("search", "maft-quick", "--data", blobs.uri).expect_error()
    assert "no search named 'tyo'" in invoke_cli("best", "tyo").expect_error()
    assert sorted(store.rglob("*")) == initial_paths


def test_resume_rejects_changed_dataset_or_space(tmp_path, monkeypatch):
    dataset = write_blobs(tmp_path / "data", groups=50)
    content = build_blob_config(dataset, budget={"trials": 2})
    search_in_process(write_search_file(tmp_path / "s.yaml", content), dataset, tmp_path)
    resume = ("resume", "toy", "--store", tmp_path)
    assert "already has 2 trials" in invoke_cli(*resume, "--trials", 1).expect_error()
    write_search_file(tmp_path / "s.yaml", content | {"space": content["space"] | {"width": 3}})
    assert "space.width in" in invoke_cli(*resume).expect_error()
    write_blobs(tmp_path / "data", groups=50, seed=1, overwrite=True)
    assert (
        f"data of toy has changed: {dataset.uri}"
        in invoke_cli(*resume, "--as-recorded").expect_error()
    )
    monkeypatch.setattr(Blobs, "settings", Blobs.settings | {"dropout": 0.2})
    assert "default for dropout" in invoke_cli(*resume, "--as-recorded").expect_error()
    assert invoke_cli("status", "toy", "--store", tmp_path, "--json").json["state"] == "succeeded"


def test_check_estimates_stored_bytes(blobs, tmp_path):
    content = build_blob_config(blobs, space={"width": 1000}, keep=2)
    summary = invoke_cli(
        "check", write_search_file(tmp_path / "s.yaml", content), "--json", "--estimate"
    ).json
    float_count = 1000 * (8 + 1 + 4 + 2) + 2
    assert summary["estimate"]["stored_bytes"] == pytest.approx(2 * 4 * float_count, rel=0.01)


def test_doctor_reports_each_failure_and_fix(bucket, tmp_path):
    unreachable_url = "postgresql://me:hunter2@127.0.0.1:1/trials"
    outcome = invoke_cli(
        "doctor", "--store", f"{bucket}-not", "--db", unreachable_url, "--data", tmp_path / "no"
    )
    assert "store, database, data" in outcome.expect_error()
    assert all(
        fix in outcome.out for fix in ("Create it", "Check that it is running", "Check the path")
    )
    assert "hunter2" not in outcome.out
    assert invoke_cli("doctor", "--store", bucket, "--json").json["ok"]


def test_example_has_fewer_than_60_lines():
    assert len((ROOT / "examples/loitering.py").read_text().splitlines()) < 60
