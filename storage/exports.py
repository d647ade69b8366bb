"""The export directory of a model: checksum-verified reads and atomic writes."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tidetune.core.errors import InputError, StorageError
from tidetune.core.utils.atomic_write import reserve_temporary_path
from tidetune.storage.stores import LocalStore, check_format_version, check_writable

FORMAT_VERSION = 1
MANIFEST = "export.json"
WEIGHTS, MODEL_CARD, ONNX = "weights.safetensors", "README.md", "model.onnx"


@dataclass(frozen=True)
class ExportMetadata:
    """The model metadata in `export.json`."""

    model: str
    """maft, mfgcn or module:Class."""
    settings: dict[str, Any]
    info: dict[str, Any]
    """The `info` of the training dataset."""
    fitted: dict[str, Any]
    """The result of the task's `fit` on validation data, on the uncalibrated output scale."""
    output_kind: str
    classes: list[str]
    temperature: float
    thresholds: dict[str, float]
    """Decision thresholds on the calibrated probability scale."""
    stand_ins: dict[str, Any]
    """A placeholder value for each label column, used to decode unlabeled rows."""
    data: dict[str, Any]
    origin: dict[str, Any]
    scores: dict[str, Any]


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _compute_manifest_digest(manifest: Mapping[str, Any]) -> str:
    return _compute_digest(json.dumps(manifest, sort_keys=True).encode())


def resolve_local_path(location: str | Path) -> Path:
    if "://" in str(location):
        raise InputError(f"{location} is a remote URI. Give a local path.")
    return Path(location).expanduser().resolve()


def read_export(location: str | Path) -> tuple[ExportMetadata, dict[str, bytes]]:
    """Return the metadata and each safetensors file by name, after verifying their SHA-256."""
    store = LocalStore(resolve_local_path(location))
    export, digests = _read_manifest(store)
    files = {}
    for name in (name for name in digests if name.endswith(".safetensors")):
        try:
            files[name] = store.get(name)
        except FileNotFoundError:
            raise _build_corruption_error(store, f"{name} is missing") from None
        if _compute_digest(files[name]) != digests[name]:
            raise _build_corruption_error(store, f"{name} does not match its SHA-256")
    return export, files


def read_export_metadata(location: str | Path, model: str) -> ExportMetadata:
    """Return the metadata of an export of `model`, without reading its weights."""
    export, _ = _read_manifest(LocalStore(resolve_local_path(location)))
    if export.model != model:
        raise InputError(f"The export at {location} is {export.model}. Give one of {model}.")
    return export


def _read_manifest(store: LocalStore) -> tuple[ExportMetadata, dict[str, str]]:
    if not store.exists(MANIFEST):
        raise InputError(
            f"There is no exported model at {store.uri}: it has no {MANIFEST}. "
            "Check the path, or make one with `tidetune export NAME --out DIR`."
        )
    try:
        manifest = json.loads(store.get(MANIFEST))
        check_format_version(manifest, FORMAT_VERSION, f"The export at {store.uri}")
        if manifest.pop("sha256") != _compute_manifest_digest(manifest):
            raise _build_corruption_error(store, f"{MANIFEST} does not match its SHA-256")
        del manifest["format_version"]
        digests = dict(manifest.pop("files"))
        if WEIGHTS not in digests or any(Path(name).name != name for name in digests):
            raise _build_corruption_error(store, f"{MANIFEST} has an invalid `files` list")
        return ExportMetadata(**manifest), digests
    except ValueError, KeyError, TypeError:
        raise _build_corruption_error(store, f"{MANIFEST} cannot be read") from None


def _build_corruption_error(store: LocalStore, problem: str) -> InputError:
    return InputError(
        f"The export at {store.uri} is corrupt or modified: {problem}. "
        "Copy it again, or export it again."
    )


def check_destination(location: str | Path, overwrite: bool) -> Path:
    """Require `location` to be new, empty or, with `overwrite`, an existing export."""
    path = resolve_local_path(location)
    if os.path.isfile(path):
        raise InputError(f"{path} is a file. Give a new or empty directory.")
    if path == Path.cwd() or os.path.ismount(path):
        raise InputError(f"An export cannot replace {path}. Give a new directory inside it.")
    check_writable(LocalStore(path.parent))
    entries = set(os.listdir(path)) if os.path.isdir(path) else set()
    if not entries:
        return path
    try:
        export_files = {MANIFEST, *_read_manifest(LocalStore(path))[1]}
    except InputError:
        export_files = set()
    if unknown_files := sorted(entries - export_files):
        raise InputError(
            f"{path} contains {unknown_files[0]}, which is not part of a valid export and "
            "will not be replaced. Give a new or empty directory."
        )
    if not overwrite:
        raise InputError(
            f"There is already an export at {path}. Choose another path, or pass --overwrite."
        )
    return path


def write_export(
    location: str | Path,
    export: ExportMetadata,
    files: Mapping[str, bytes],
    overwrite: bool = False,
) -> Path:
    """Write to a temporary directory and rename it, so that the export appears atomically."""
    path = check_destination(location, overwrite)
    digests = {name: _compute_digest(content) for name, content in files.items()}
    metadata = {"format_version": FORMAT_VERSION, "files": digests, **asdict(export)}
    # JSON converts keys to strings, so compute the digest after a round trip.
    manifest = json.loads(json.dumps(metadata))
    manifest["sha256"] = _compute_manifest_digest(manifest)
    with reserve_temporary_path(path) as temporary:
        backup = temporary.with_name(f"{temporary.name}.old")
        try:
            for name, content in {
                **files,
                MANIFEST: json.dumps(manifest, indent=1).encode(),
            }.items():
                LocalStore(temporary).put(name, content)
            if overwrite and path.exists():
                path.rename(backup)
            temporary.rename(path)  # fails if another process has written to `path`
        except OSError as error:
            raise StorageError(f"Cannot write {path}: {error.strerror}. Choose another.") from error
        finally:
            if backup.exists() and not path.exists():
                backup.rename(path)
            shutil.rmtree(backup, ignore_errors=True)
    return path
