"""The package as users install it, outside the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.runners import ROOT

UV = (sys.executable, "-m", "uv", "--quiet")
SMALL_DATA = {
    "maft-quick": "{groups: 20, image_size: 32}",
    "mfgcn-quick": "{segments: 40, abnormal_share: 0.8}",
}


def get_small_options(preset):
    overrides = ("budget={trials: 2, epochs: 1}", "confirm=false", f"generate={SMALL_DATA[preset]}")
    return [f"--set={override}" for override in overrides]


def run_process(*arguments, **options):
    process = subprocess.run(arguments, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def build_requirement(source, origin):
    """Copy the checkout to `source`, and return a wheel or a git URL for it."""
    files = run_process("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).exists(), files.splitlines()):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name, follow_symlinks=False)
    if origin == "wheel":
        run_process(sys.executable, "-m", "build", "--no-isolation", cwd=source)
        return next(source.glob("dist/*.whl"))
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        run_process("git", *step, cwd=source)
    return f"git+{source.as_uri()}"


def install_package(directory, origin, *options):
    venv, requirement = directory / "venv", build_requirement(directory / "source", origin)
    run_process(*UV, "venv", "--python", sys.executable, venv)
    run_process(*UV, "pip", "install", "--python", venv, *options, requirement, cwd=directory)
    return venv


def test_installed_package_is_not_shadowed_by_user_modules(tmp_path):
    venv, project = install_package(tmp_path, "wheel", "--no-deps"), tmp_path / "project"
    # A .pth path reuses the dependencies without activating the checkout's editable-install hook.
    site_packages = next(venv.glob("lib/*/site-packages"))
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (project / "cluster").mkdir(parents=True)
    for module in ("storage.py", "cluster/__init__.py"):
        (project / module).write_text("raise SystemExit('the module of the user was imported')")
    script = "import tidetune.storage; print(tidetune.storage.__file__)"
    assert run_process(venv / "bin/python", "-c", script, cwd=project).startswith(str(venv))
    options = get_small_options("maft-quick")
    output = run_process(venv / "bin/tidetune", "search", "maft-quick", *options, cwd=project)
    assert "is the winner" in output


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("origin", "full_preset"), [("wheel", "maft-quick"), ("git", "mfgcn-quick")]
)
def test_quick_presets_run_in_a_new_environment(tmp_path, origin, full_preset):
    """The environment has only the declared dependencies, at their latest releases."""
    search = (install_package(tmp_path, origin) / "bin/tidetune", "search", "--json")
    (other_preset,) = SMALL_DATA.keys() - {full_preset}
    options = get_small_options(other_preset)
    assert json.loads(run_process(*search, other_preset, *options, cwd=tmp_path))["checkpoint"]
    best = json.loads(run_process(*search, full_preset, cwd=tmp_path))
    assert best["verdict"] == "better"
    assert best["test"][best["metric"]] > best["baseline"]["test"][best["metric"]]
    print(full_preset, best["test"], best["baseline"]["test"], best["confirmation"])
