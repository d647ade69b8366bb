"""Shards beyond the memory limit are spilled to disk, and so are decoded once."""

import gc
import json
import os
import pickle
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tests.clusters import Cluster
from tests.runners import ROOT, build_blob_config, run_cli, write_search_file
from tests.toys import Blobs, CountedBlobs
from tidetune.core.task_loader import apply_task_defaults
from tidetune.training import spill
from tidetune.training.local_runner import LocalRunner
from tidetune.training.shard_cache import ShardCache
from tidetune.training.spill import SpillDirectory

MEMORY_LIMIT = 10_000
ARRAYS = {"x": np.arange(1000, dtype=np.uint8)}


class ScaledBlobs(CountedBlobs):
    view_settings = ("width",)

    def view(self, arrays, settings, training):
        return arrays | {"x": arrays["x"] * settings["width"]}


@pytest.fixture(autouse=True)
def spill_parent(tmp_path, monkeypatch):
    """Overrides the filesystem type, because `tmp_path` is on tmpfs on some machines."""
    monkeypatch.setenv(spill.DIRECTORY_VARIABLE, str(tmp_path / "spill"))
    monkeypatch.setattr(psutil, "disk_partitions", lambda _: [])
    return tmp_path / "spill"


@pytest.fixture
def decode_log(tmp_path, monkeypatch):
    monkeypatch.setenv("DECODE_LOG", str(tmp_path / "decodes"))
    return tmp_path / "decodes"


def set_disk_size(monkeypatch, directory, size):
    def get_disk_usage(_):
        used = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
        return SimpleNamespace(total=size, free=size - used)

    monkeypatch.setattr(shutil, "disk_usage", get_disk_usage)


def train_widths(runner):
    return [runner.train_model({"width": width}, epochs=2) for width in (2, 3, 2)]


@pytest.mark.parametrize("task", [CountedBlobs, ScaledBlobs])
@pytest.mark.parametrize("limit", [1, MEMORY_LIMIT])
def test_each_shard_is_decoded_once_with_unchanged_results(
    blobs, decode_log, spill_parent, task, limit
):
    runner = LocalRunner(task, blobs, memory_limit=limit)
    results = train_widths(runner)
    assert len(decode_log.read_text()) == len(blobs.shards)
    (directory,) = spill_parent.iterdir()
    assert any(directory.glob("view-*/*")) == (task is ScaledBlobs)
    assert not any(path.stat().st_mode & 0o077 for path in [directory, *directory.rglob("*")])

    reference = LocalRunner(task, blobs, memory_limit=limit)
    reference.shards._cache = ShardCache(reference.task, blobs)._cache  # never spills
    assert results == train_widths(reference)

    del runner
    gc.collect()
    assert not any(spill_parent.iterdir())


def test_data_within_limit_is_not_written(blobs, spill_parent):
    runner = LocalRunner(Blobs, blobs, memory_limit=10**6)
    runner.train_model({}, epochs=1)
    assert not spill_parent.exists()


@pytest.mark.parametrize("cause", ["nearly full", "tmpfs", "Not a directory"])
def test_unusable_disk_warns_once_and_keeps_results(
    blobs, decode_log, spill_parent, monkeypatch, caplog, cause
):
    expected = LocalRunner(Blobs, blobs, memory_limit=MEMORY_LIMIT).train_model({}, epochs=2)
    gc.collect()
    if cause == "nearly full":
        set_disk_size(monkeypatch, spill_parent, MEMORY_LIMIT)
    elif cause == "tmpfs":
        mount = SimpleNamespace(mountpoint=str(spill_parent.parent), fstype="tmpfs")
        monkeypatch.setattr(psutil, "disk_partitions", lambda _: [mount])
    else:
        decode_log.touch()
        monkeypatch.setenv(spill.DIRECTORY_VARIABLE, str(decode_log / "spill"))
    runner = LocalRunner(CountedBlobs, blobs, memory_limit=MEMORY_LIMIT)
    assert runner.train_model({}, epochs=2) == expected
    assert len(decode_log.read_text()) > len(blobs.shards)
    (message,) = caplog.messages
    assert cause in message
    assert spill.DIRECTORY_VARIABLE in message
    assert runner.shards.get_stats(blobs.shards, ())[0].spill_error == message


def test_failed_write_leaves_no_partial_file(spill_parent, monkeypatch):
    def write_partially(file, arrays):
        file.write(b"partial")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(spill, "_write_file", write_partially)
    directory = SpillDirectory()
    directory.write_arrays(("a", None), ARRAYS)
    assert "No space left on device" in directory.error
    assert not any(path.is_file() for path in spill_parent.rglob("*"))


@settings(max_examples=50, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.dictionaries(
        st.text(),
        hnp.arrays(
            hnp.boolean_dtypes() | hnp.integer_dtypes() | hnp.floating_dtypes(),
            hnp.array_shapes(min_dims=0, min_side=0),
        ),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from([np.asarray, np.transpose, lambda array: np.asarray(np.flip(array))]),
)
def test_pickled_copy_maps_identical_read_only_arrays(arrays, change_layout):
    arrays = {name: change_layout(array) for name, array in arrays.items()}
    directory = SpillDirectory()
    directory.write_arrays(("a", None), arrays)
    mapped = pickle.loads(pickle.dumps(directory)).read_arrays(("a", None))
    directory.remove()
    assert list(mapped) == list(arrays)
    for name, array in mapped.items():
        np.testing.assert_array_equal(array, arrays[name], strict=True)
        assert np.isfortran(array) == np.isfortran(arrays[name])
        assert not array.flags.writeable


def test_old_views_are_evicted_before_decoded_shards(spill_parent, monkeypatch):
    set_disk_size(monkeypatch, spill_parent, 8000)
    directory, keys = SpillDirectory(), [("a", (("width", width),)) for width in range(20)]
    directory.write_arrays(("a", None), ARRAYS)
    for timestamp, key in enumerate(keys):
        directory.write_arrays(key, ARRAYS)
        os.utime(directory._get_path(key).parent, (timestamp, timestamp))
    assert directory.error is None
    assert directory.read_arrays(("a", None))
    assert [key for key in keys if directory.read_arrays(key)] == keys[-4:]


@pytest.fixture
def disk_parent(spill_parent, monkeypatch):
    """`spill_parent` for subprocesses, which see its real filesystem type."""
    monkeypatch.undo()
    monkeypatch.setenv(spill.DIRECTORY_VARIABLE, str(spill_parent))
    directory = SpillDirectory()
    directory.write_arrays(("a", None), ARRAYS)
    directory.remove()
    if directory.error:
        pytest.skip(directory.error)
    return spill_parent


def test_next_run_removes_files_of_killed_process_only(blobs, disk_parent):
    code = (
        "import numpy; from tidetune.training.spill import SpillDirectory; d = SpillDirectory(); "
        "d.write_arrays(('a', None), {'x': numpy.ones(9)}); print(flush=True); input()"
    )
    task = apply_task_defaults(Blobs)(blobs.info)
    (unrelated := disk_parent / "tidetune-spill-notes").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, **pipes) as process:
        process.stdout.readline()
        ShardCache(task, blobs)
        assert len(list(disk_parent.glob("*/decoded/*"))) == 1
        process.kill()
    ShardCache(task, blobs)
    assert list(disk_parent.iterdir()) == [unrelated]


def test_ray_search_decodes_once_and_removes_spill(blobs, disk_parent, decode_log, tmp_path):
    content = build_blob_config(
        blobs,
        model="tests.toys:CountedBlobs",
        budget={"trials": 6, "epochs": 3},
        resources={"memory": 40_000, "concurrent": 1},
    )
    file = write_search_file(tmp_path / "search.yaml", content)
    os.utime(disk_parent, (0, 0))
    outcome = run_cli("search", file, "--store", tmp_path / "store")
    assert outcome.code == 0, outcome.err
    assert len(decode_log.read_text()) == len(blobs.shards)
    assert disk_parent.stat().st_mtime > 0  # a spill directory was created
    assert not any(disk_parent.iterdir())


NODE_SCRIPT = """
import json, os, sys
from pathlib import Path
import ray
from tidetune.cluster.runtime.nodes import create_node_affinity, get_live_nodes
from tidetune.cluster.runtime.resources import Capacity
from tidetune.cluster.runtime.shard_actors import ShardPool
from tidetune.core.task_loader import TaskSource
from tidetune.search_spaces.schema import Resources
from tidetune.storage.datasets.reader import open_dataset

ray.init(log_to_driver=False)
dataset, (actor_node, worker_node) = open_dataset(sys.argv[1]), sys.argv[2:]
capacity, nodes = Capacity(Resources(memory=10_000), 0), {actor_node: get_live_nodes()[actor_node]}
pool = ShardPool(TaskSource("tests.toys:CountedBlobs"), dataset, capacity, nodes)

@ray.remote(scheduling_strategy=create_node_affinity(worker_node))
def read_epoch(pool, shards):
    row_ids = [int(n) for arrays in pool.iter_arrays(shards, ()) for n in arrays["id"]]
    return sorted(row_ids), len(list(Path(os.environ["TIDETUNE_SPILL_DIR"]).glob("*/*/*")))

epochs = [ray.get(read_epoch.remote(pool, dataset.shards)) for _ in range(2)]
modules = ray.get(pool.actors[0].__ray_call__.remote(lambda _: list(sys.modules)))
pool.close()
print(json.dumps([epochs, modules]))
"""


@pytest.mark.slow
def test_node_without_actor_spills_locally_and_is_cleaned(blobs, disk_parent, decode_log):
    with Cluster() as cluster:
        node_ids = [
            cluster.add_node(
                num_cpus=1, env_vars={spill.DIRECTORY_VARIABLE: str(disk_parent / name)}
            )["id"]
            for name in ("actor", "worker")
        ]
        output = subprocess.check_output(
            [sys.executable, "-c", NODE_SCRIPT, blobs.uri, *node_ids],
            cwd=ROOT,
            env=os.environ | cluster.environment | {"RAY_ADDRESS": cluster.head["gcs"]},
        )
    epochs, actor_modules = json.loads(output.splitlines()[-1])
    for row_ids, file_count in epochs:
        assert row_ids == list(range(800))
        assert file_count >= len(blobs.shards) - 2
    assert len(decode_log.read_text()) == len(blobs.shards)
    assert sorted(path.name for path in disk_parent.rglob("*")) == ["actor", "worker"]
    unneeded = {"torch", "ray.tune", "optuna", "sqlalchemy", "tidetune.search_spaces.schema"}
    assert unneeded & set(actor_modules) == set()
