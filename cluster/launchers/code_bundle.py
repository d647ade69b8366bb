"""Packages the code for a job: tidetune and the source of a custom task."""

import ast
import io
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

import tidetune
from tidetune.core.errors import InputError
from tidetune.core.utils.code_fingerprint import iter_imports

MAX_BYTES = 50 * 2**20


def build_code_bundle(task_module: str | None) -> bytes:
    """Return a deterministic zip file, so that the cluster deduplicates identical code."""
    files = dict(_iter_package_files()) | dict(_iter_task_files(task_module) if task_module else ())
    if sum(path.stat().st_size for path in files.values()) > MAX_BYTES:
        raise InputError(
            f"The source of {task_module} is over {MAX_BYTES // 2**20} MiB. "
            "Put the task in a smaller package, and install the rest on the cluster."
        )
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zip_file:
        for name, path in sorted(files.items()):
            zip_file.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return archive.getvalue()


def _iter_package_files() -> Iterator[tuple[str, Path]]:
    root = Path(tidetune.__path__[0])
    for path in root.rglob("*", recurse_symlinks=True):  # a checkout links its subpackages
        name = path.relative_to(root.parent).as_posix()
        if path.is_file() and "/." not in name and "/__pycache__/" not in name:
            yield name, path


def _iter_task_files(module: str) -> Iterator[tuple[str, Path]]:
    """Yield the package of `module` and its imports from the same directory. Only Python source is
    included: other files may be large or contain secrets."""
    top_name = module.partition(".")[0]
    top_module = sys.modules[top_name]
    root = Path(
        top_module.__path__[0] if hasattr(top_module, "__path__") else str(top_module.__file__)
    ).parent
    installed = root.name in ("site-packages", "dist-packages")
    pending, seen = [top_name], {top_name, "tidetune"}
    while pending:
        name = pending.pop()
        for path in [*root.glob(f"{name}.py"), *root.glob(f"{name}/**/*.py")]:
            yield path.relative_to(root).as_posix(), path
            imported = set() if installed else _parse_imports(path) - seen
            pending += imported
            seen |= imported


def _parse_imports(path: Path) -> set[str]:
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError:
        return set()  # the task was imported successfully without this file
    return {name.partition(".")[0] for name in iter_imports(tree, package="")}
