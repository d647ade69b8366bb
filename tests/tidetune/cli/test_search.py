"""`tidetune search` on a real local Ray."""

import shutil
import subprocess
import sys
import textwrap
from contextlib import suppress

import psutil
import pyarrow as pa
import pytest

import tidetune
from tests.runners import (
    ROOT,
    build_blob_config,
    invoke_cli,
    run_cli,
    start_cli,
    wait_for_cli,
    write_search_file,
)
from tests.servers import wait_until
from tidetune.core.splits import SPLIT_PARTS
from tidetune.storage.stores import open_store


def get_ip_addresses(process):
    """Return the local and remote IP addresses of `process` and its descendants."""
    addresses = set()
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            for connection in member.net_connections():
                addresses |= {addr.ip for addr in (connection.laddr, connection.raddr) if addr}
    return addresses


def test_search_decodes_shards_once_uses_loopback_and_stops_cleanly(blobs, tmp_path):
    content = build_blob_config(blobs, model="tests.toys:CountedBlobs", budget={"trials": 20})
    content["space"]["pause"] = 0.25
    location, log = ("--store", tmp_path), tmp_path / "decoded"
    search = start_cli(
        "search",
        write_search_file(tmp_path / "s.yaml", content),
        *location,
        environment={"DECODE_LOG": str(log)},
    )
    addresses = set()

    def has_five_trials():
        addresses.update(get_ip_addresses(psutil.Process(search.pid)))
        assert search.poll() is None, wait_for_cli(search).err
        outcome = invoke_cli("trials", "toy", "--json", *location)
        return outcome.code == 0 and len(outcome.json) >= 5

    wait_until(has_five_trials, 120)
    assert "already running" in invoke_cli("resume", "toy", *location).expect_error()
    children = psutil.Process(search.pid).children(recursive=True)
    workers = [child for child in children if is_alive(child) and child.name().startswith("ray::")]
    assert {worker.nice() for worker in workers} == {psutil.Process().nice()}
    assert invoke_cli("stop", "toy", "--json", *location).json["state"] == "stopped"
    assert "tidetune resume" in wait_for_cli(search).expect_error(code=1)
    wait_until(lambda: not any(map(is_alive, children)), 20, "the end of Ray's processes")
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert len(log.read_text()) == len(blobs.shards)

    resumed = run_cli(
        "resume", "toy", "--trials", 28, *location, environment={"DECODE_LOG": str(log)}
    )
    assert resumed.code == 0, resumed.err
    assert "is the winner" in resumed.out
    assert all(
        line.startswith(
            ("Trial", "Checking", "Starting", "Decoding", "Searching", "Scoring", "Writing")
        )
        for line in resumed.err.splitlines()
    )
    assert len(log.read_text()) == 2 * len(blobs.shards)
    states = [trial["state"] for trial in invoke_cli("trials", "toy", "--json", *location).json]
    assert (len(states), set(states)) == (28, {"completed", "pruned"})


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
def test_search_on_real_assets_with_s3_and_postgresql(shared_data, bucket, database):
    logs = [
        shared_data / "ais_noaa/NYHarbor_2020_06_30_first_hour.csv.gz",
        shared_data / "ais_nmea/ais_vernon_20160331.log.gz",
    ]
    generation = run_cli(
        *("data", "generate", "maft", f"{bucket}/data", "--groups", 60, "--image-size", 32),
        *("--ships", shared_data / "aerial", "--audio", shared_data / "acoustic/deepship"),
        *(argument for log in logs for argument in ("--ais", log)),
    )
    assert generation.code == 0, generation.err
    assert "synthesised" in generation.out
    location = ("--store", f"{bucket}/runs", "--db", database)
    options = (
        "--trials",
        6,
        "--set",
        "budget.epochs=2",
        "--set",
        "keep=2",
        "--set",
        "confirm=false",
    )
    best = run_cli(
        "search", "maft-quick", "--data", f"{bucket}/data", "--json", *options, *location
    ).json
    checkpoints = [
        t["checkpoint"]
        for t in invoke_cli("trials", "maft-quick", "--json", *location).json
        if t["checkpoint"]
    ]
    assert len(checkpoints) == 2
    assert {f"{bucket}/runs/{key}" for key in open_store(f"{bucket}/runs").list_sizes()} == {
        f"{bucket}/runs/searches/maft-quick/report.html",
        *(
            f"{uri}/{name}"
            for uri in checkpoints
            for name in ("manifest.json", "weights.safetensors")
        ),
    }
    assert tidetune.results("maft-quick", db=database).score()["macro_f1"] == best["score"]


def test_undecodable_row_is_rejected_without_writing_to_store(tmp_path):
    from tidetune.maritime.maft.generate import generate_dataset

    valid_dataset = generate_dataset(tmp_path / "good", groups=20, image_size=32, workers=1)

    def generate_tables():
        for split in SPLIT_PARTS:
            for table in valid_dataset.iter_tables(split):
                corrupt = pa.array([b"not an image"] * len(table), table["sar"].type)
                index = table.column_names.index("sar")
                yield split, table.set_column(index, "sar", corrupt) if split == "test" else table

    tidetune.write_dataset(tmp_path / "bad", "maft", generate_tables(), valid_dataset.info)
    options = ("--data", tmp_path / "bad", "--store", tmp_path / "store")
    message = run_cli("search", "maft", "--set", "space.pretrained=false", *options).expect_error()
    assert "test-" in message and "sar" in message
    assert not open_store(tmp_path / "store").list_sizes()


def test_script_defined_task_runs_with_conflicting_module_names(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    for name in ("storage", "cluster", "maritime", "dashboards", "search_spaces"):
        (tmp_path / f"{name}.py").write_text("OWNER = 'the user'")
    script = """
        import os, loitering, storage, tidetune

        class FailingTask(loitering.LoiteringTask):
            def build(self, settings):
                import cluster
                assert cluster.OWNER == storage.OWNER
                if settings["hidden"] == 5:
                    os._exit(1)
                if settings["hidden"] == 6 and not os.path.exists(marker):
                    open(marker, "w").close()
                    raise MemoryError
                return super().build(settings)

        marker = os.path.abspath("out-of-memory-raised")
        space = {"hidden": [5, 6, 7], "lr": 0.02}
        search = {"model": FailingTask, "data": "ships.parquet", "space": space, "sampler": "grid"}
        results = tidetune.search(search | {"budget": {"epochs": 2}, "confirm": False})
        print(*(trial["state"] for trial in results.trials()))
        print(type(results.load(model=FailingTask)).__name__)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    subprocess.run([sys.executable, "loitering.py"], cwd=tmp_path, check=True)
    process = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.stdout.split() == ["completed", "failed", "completed", "completed", "Net"], (
        process.stderr
    )


@pytest.mark.gpu
def test_search_uses_gpu_by_default(blobs, tmp_path):
    file = write_search_file(tmp_path / "s.yaml", build_blob_config(blobs))
    assert run_cli("search", file, "--store", tmp_path, "--json").json["device"] != "cpu"


def test_driver_releases_finished_tune_trials(blobs, tmp_path):
    script = """
        import gc, sys, tidetune

        class TrialCounter(tidetune.Observer):
            def trial_ended(self, row):
                if row.number == 59:
                    from ray.tune.experiment import Trial
                    gc.collect()
                    print(sum(type(obj) is Trial for obj in gc.get_objects()))

        tidetune.search(sys.argv[1], store=sys.argv[2], observer=TrialCounter())
    """
    content = build_blob_config(blobs, budget={"trials": 60, "epochs": 1})
    file = write_search_file(tmp_path / "s.yaml", content)
    arguments = [sys.executable, "-c", textwrap.dedent(script), file, tmp_path]
    process = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert 0 < int(process.stdout) < 20


def test_ray_session_preserves_sigterm_handler():
    script = """
        import signal
        from tidetune.cluster.runtime.session import open_ray_session

        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with open_ray_session():
            print(signal.getsignal(signal.SIGTERM) is signal.default_int_handler)
    """
    arguments = [sys.executable, "-c", textwrap.dedent(script)]
    process = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    assert process.stdout.split() == ["True"], process.stderr
