"""Detects a dependency release that breaks or deprecates something that tidetune uses."""

import subprocess
import sys

# A new interpreter is required, because a module emits its warnings on the first import only.
SCRIPT = """
import importlib, pkgutil, sys
import tidetune

def import_submodules(package):
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        if not module.name.endswith(".__main__"):
            imported = importlib.import_module(module.name)
            if module.ispkg:
                import_submodules(imported)

import_submodules(tidetune)
assert {"tidetune.maritime.mfgcn.task", "tidetune.cluster.runtime.driver"} <= sys.modules.keys()

from tidetune.training.local_runner import LocalRunner
from tidetune.maritime.maft import generate as maft
from tidetune.maritime.maft.task import MaftTask
from tidetune.maritime.mfgcn import generate as mfgcn
from tidetune.maritime.mfgcn.task import MfgcnTask

maft_data = maft.generate_dataset("maft", groups=12, image_size=32, workers=1)
mfgcn_data = mfgcn.generate_dataset("mfgcn", segments=12, abnormal_share=0.5)
cases = (MaftTask, maft_data, {"pretrained": False}), (MfgcnTask, mfgcn_data, {})
for task, dataset, params in cases:
    trainer = LocalRunner(task, dataset).create_trainer(params, epochs=1)
    before = trainer.evaluator.copy_weights()
    trainer.train_step(next(trainer.train_loader.iter_batches(8)))
    after = trainer.evaluator.copy_weights()
    assert all(weight.isfinite().all() for weight in after.values())
    print(task.__name__, any(not before[name].equal(after[name]) for name in before))
"""


def test_all_modules_import_and_both_models_train_with_warnings_as_errors(tmp_path):
    # Grafana's SDK deprecates the classic dashboard schema, which is the one that `push` can send.
    options = ["-W", "error", "-W", "ignore:Prefer using dashboardv2:DeprecationWarning"]
    command = [sys.executable, *options, "-c", SCRIPT]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == ["MaftTask True", "MfgcnTask True"]
