"""Delete searches."""

from pathlib import Path
from typing import Any

from tidetune.storage.deletion import DeletionPlan, apply_deletions, plan_deletions
from tidetune.storage.record.repository import RecordRepository


def delete_searches(
    *names: str,
    dry_run: bool = False,
    keep_data: bool = False,
    store: str | Path | None = None,
    db: str | None = None,
) -> list[dict[str, Any]]:
    """Delete the record, checkpoints and report of each search, and return what was removed.

    A dataset that tidetune generated or copied into the store goes with its last search, unless
    `keep_data`. `dry_run` changes nothing. If any search has not ended, none is deleted.
    """
    repository = RecordRepository(store, db)
    plans = plan_deletions(repository, names, keep_data)
    if not dry_run:
        apply_deletions(repository, plans)
    return [_plan_to_dict(plan) | {"deleted": not dry_run} for plan in plans]


def _plan_to_dict(plan: DeletionPlan) -> dict[str, Any]:
    dataset = {"uri": f"{plan.store.uri}/{plan.dataset}", "bytes": sum(plan.dataset_files.values())}
    return {
        "name": plan.name,
        "trial_count": plan.trial_count,
        "store": plan.store.uri,
        "file_count": len(plan.files),
        "bytes": sum(plan.files.values()),
        "dataset": dataset if plan.dataset else None,
        "kept": plan.kept,
    }
