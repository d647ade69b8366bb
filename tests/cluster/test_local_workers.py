"""One search on a local Ray instance, whose task records the process that runs each trial."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace
from typing import ClassVar

import pytest

from tests.runners import ROOT, build_blob_config
from tests.toys import Blobs
from tidetune.storage.record.repository import RecordRepository

IS_TORCH_PRELOADED = "torch" in sys.modules
SECRET = "secret-access-key-of-the-test"
DRIVER_SCRIPT = """
import json, sys, tidetune
tidetune.search(json.loads(sys.argv[1]), store=sys.argv[2])
print("torch" in sys.modules)
"""


class StickyErrorBlobs(Blobs):
    """Simulates a sticky CUDA error: after it, every run in the same process fails."""

    settings: ClassVar = Blobs.settings | {"index": 0}
    is_broken = False

    def build(self, settings):
        from tidetune.training.trial_runner import Worker

        if settings["index"] == 1:
            StickyErrorBlobs.is_broken = True
            Worker._is_device_broken = lambda worker: True
        if StickyErrorBlobs.is_broken:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return super().build(settings)

    def details(self, outputs, rows, fitted):
        import psutil
        import ray

        return {
            "pid": os.getpid(),
            "is_torch_preloaded": IS_TORCH_PRELOADED,
            "parent_command": " ".join(psutil.Process().parent().cmdline()),
            "visible_devices": os.environ["CUDA_VISIBLE_DEVICES"],
            "has_secret": os.environ.get("AWS_SECRET_ACCESS_KEY") == SECRET,
            "runtime_env": ray.get_runtime_context().get_runtime_env_string(),
        }


@pytest.fixture(scope="module")
def search(blobs, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    content = build_blob_config(
        blobs,
        model=f"{__name__}:StickyErrorBlobs",
        space={"index": [0, 1, 2, 3]},
        sampler="grid",
        budget={"epochs": 1},
        resources={"gpus": 0, "concurrent": 1},
    )
    process = subprocess.run(
        [sys.executable, "-c", DRIVER_SCRIPT, json.dumps(content), store],
        cwd=ROOT,
        env=os.environ | {"AWS_SECRET_ACCESS_KEY": SECRET},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return SimpleNamespace(
        trials=RecordRepository(store).open("toy").get_trials(), output=process.stdout
    )


def test_driver_does_not_import_torch(search):
    assert search.output == "False\n"


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_workers_are_forked_after_the_imports(search):
    details = search.trials[0].details
    assert details["is_torch_preloaded"]
    assert "serve_requests" in details["parent_command"]


def test_gpus_0_hides_gpus_from_the_task(search):
    assert search.trials[0].details["visible_devices"] == ""


def test_credentials_are_not_in_the_runtime_environment(search):
    details = search.trials[0].details
    assert details["has_secret"]
    assert "env_vars" in details["runtime_env"]
    assert SECRET not in details["runtime_env"]


def test_worker_is_replaced_after_a_sticky_error(search):
    (failed,) = (row for row in search.trials if row.state != "completed")
    assert (failed.params["index"], failed.state) == (1, "failed")
    assert "device-side assert" in failed.error
    before, after = search.trials[: failed.number], search.trials[failed.number + 1 :]
    assert after
    assert {row.details["pid"] for row in before}.isdisjoint(row.details["pid"] for row in after)
