"""A training function's resume state: one ZIP archive, so that it is committed atomically."""

import io
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path

from tidetune.storage.checkpoint_files import iter_files, write_files
from tidetune.storage.stores import check_format_version

FORMAT_VERSION = 1
_PROGRESS = "progress.json"


@dataclass
class Progress:
    epoch: int = 0
    best_epoch: int = 0
    best_metrics: dict[str, float] | None = None
    """The best of all epochs, which the pruner compares."""
    checkpoint_epoch: int = 0
    checkpoint_metrics: dict[str, float] | None = None
    """The best of the epochs that had a `checkpoint`, which is the trial's result."""
    best_directory: Path | None = None
    """The checkpoint of `checkpoint_epoch`, if it could be kept."""


def dump_state(progress: Progress, latest_directory: Path) -> bytes:
    directories = {"latest": latest_directory}
    best_name = None
    if progress.best_directory:
        best_name = "latest" if progress.best_directory == latest_directory else "best"
        directories[best_name] = progress.best_directory
    content = vars(progress) | {"best_directory": best_name, "format_version": FORMAT_VERSION}
    with io.BytesIO() as buffer:
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(_PROGRESS, json.dumps(content))
            for prefix, directory in directories.items():
                for name, file_content in iter_files(directory):
                    archive.writestr(f"{prefix}/{name}", file_content)
        return buffer.getvalue()


def load_state(state: bytes, parent: Path) -> tuple[Progress, Path]:
    """Extract `state` under `parent`. Return it with the directory to resume from."""
    with zipfile.ZipFile(io.BytesIO(state)) as archive:

        def extract_directory(prefix: str, directory: Path) -> Path:
            names = [name for name in archive.namelist() if name.startswith(f"{prefix}/")]
            write_files(directory, ((name.partition("/")[2], archive.read(name)) for name in names))
            return directory

        content = json.loads(archive.read(_PROGRESS))
        check_format_version(content, FORMAT_VERSION, "The trial's resume state")
        del content["format_version"]
        progress = Progress(**content | {"best_directory": None})
        if best_name := content["best_directory"]:  # a copy: the function may edit the other
            progress.best_directory = extract_directory(best_name, parent / "best")
        return progress, extract_directory("latest", parent / "resume")
