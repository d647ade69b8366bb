"""Export one trial of a recorded search."""

from pathlib import Path
from typing import Any

from tidetune.api.checkpoints import get_checkpoint_identity, get_checkpoint_uri
from tidetune.api.replay import load_config_and_dataset
from tidetune.core.rows import TrialRow
from tidetune.core.utils.progress import ProgressCallback
from tidetune.inference.exporter import export_checkpoint
from tidetune.inference.onnx_export import import_onnx_runtime
from tidetune.storage.checkpoints import read_checkpoint
from tidetune.storage.exports import check_destination
from tidetune.storage.record.repository import RecordRepository


def export_trial(
    repository: RecordRepository,
    name: str,
    trial: TrialRow,
    out: str | Path,
    refit: bool,
    onnx: bool,
    overwrite: bool,
    task_class: type | None,
    on_progress: ProgressCallback,
) -> dict[str, Any]:
    check_destination(out, overwrite)
    if onnx:
        import_onnx_runtime()
    search = repository.open(name).get_search()
    checkpoint = read_checkpoint(
        get_checkpoint_uri(repository, name, trial), get_checkpoint_identity(search, trial)
    )
    config, dataset = load_config_and_dataset(repository, name, task_class)
    return export_checkpoint(
        search, trial, checkpoint, config, dataset, out, refit, onnx, overwrite, on_progress
    )
