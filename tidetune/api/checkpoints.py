"""Locate and download the checkpoint of a recorded trial. Imports neither torch nor Ray."""

from pathlib import Path
from typing import Any

from tidetune.core.errors import InputError, SearchFailedError
from tidetune.core.rows import SearchRow, TrialRow
from tidetune.storage.checkpoint_files import publish_files
from tidetune.storage.checkpoints import CheckpointStore, open_checkpoint
from tidetune.storage.record.repository import RecordRepository


def require_task(search: SearchRow, action: str) -> None:
    """Raise InputError if `search` ran a training function, whose model tidetune cannot build."""
    if "function" in search.origin:
        raise InputError(
            f"`{action}` needs a Task class, and {search.name} searched the training function "
            f"{search.model}. Get its files with `tidetune download {search.name}`, and load "
            "them with your own code."
        )


def open_checkpoints(repository: RecordRepository, name: str) -> CheckpointStore:
    search_id = repository.open(name).get_search().origin.get("id")
    return CheckpointStore(repository.with_search_store(name).store, name, search_id)


def get_checkpoint_identity(search: SearchRow, trial: TrialRow) -> dict[str, Any]:
    """Return the manifest values that bind a checkpoint to `trial`."""
    return {
        "settings": trial.params,
        "fingerprint": search.fingerprint,
        "epoch": trial.best_epoch,
        "search_id": search.origin.get("id"),
    }


def get_checkpoint_uri(repository: RecordRepository, name: str, trial: TrialRow) -> str:
    if trial.checkpoint:
        return open_checkpoints(repository, name).get_uri(trial.number)
    cause = f"only the best are retained. `tidetune trials {name}` shows which"
    if "function" in repository.open(name).get_search().origin:
        cause = f"a function must pass `checkpoint` to `trial.report`, and {cause}"
    raise InputError(f"Trial {trial.number} has no checkpoint: {cause}.")


def check_restorable(trial: TrialRow, replayed_score: float) -> None:
    if replayed_score != trial.score:
        raise SearchFailedError(
            f"The replay scored {replayed_score}, not {trial.score}, so the weights differ and "
            "were not stored. Replay on the kind of processor, and with the versions, "
            "that ran the trial: `tidetune best --json` lists those."
        )


def download_checkpoint(
    repository: RecordRepository, name: str, trial: TrialRow, out: str | Path
) -> Path:
    if "://" in str(out):
        raise InputError(f"Cannot download to {out}. Name a local directory.")
    identity = get_checkpoint_identity(repository.open(name).get_search(), trial)
    _, files = open_checkpoint(get_checkpoint_uri(repository, name, trial), identity)
    publish_files(directory := Path(out).expanduser(), files)
    return directory
