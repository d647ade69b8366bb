"""Entry point of a submitted job on the head node. Its one argument is the job spec as JSON."""

import json
import os
import sys
from typing import Any

from tidetune.api.config_loader import load_recorded_config
from tidetune.cli.commands.search import show_final_results
from tidetune.cli.errors import handle_cli_errors
from tidetune.cli.rendering.console import log_line
from tidetune.cli.rendering.progress import show_live_progress
from tidetune.cluster.runtime.resources import Capacity
from tidetune.cluster.runtime.session import open_ray_session
from tidetune.core.errors import InputError, StorageError
from tidetune.search_spaces.schema import Resources
from tidetune.storage.record.database import parse_url
from tidetune.storage.record.repository import RecordRepository
from tidetune.storage.stores import check_writable


def _open_records(job_spec: dict[str, Any]) -> RecordRepository:
    """Open the spec's `db`. It has no password, so prefer this node's matching `TIDETUNE_DB`."""
    db, node_db = job_spec["db"], os.environ.pop("TIDETUNE_DB", None)
    if db and node_db:
        expected, actual = parse_url(db), parse_url(node_db)
        if (expected.username, expected.database) == (actual.username, actual.database):
            db = node_db
    return RecordRepository(job_spec["store"], db)


def _run_preflight_checks(job_spec: dict[str, Any]) -> RecordRepository:
    from tidetune.cluster.runtime.nodes import (
        check_storage_access,
        get_autoscaler_nodes,
        get_live_nodes,
    )

    Capacity.from_nodes(
        Resources(**job_spec["resources"]), [*get_live_nodes().values(), *get_autoscaler_nodes()]
    )
    check_storage_access(job_spec["blobs"])
    try:
        repository = _open_records(job_spec)
        check_writable(repository.store)
        repository.store.delete(job_spec["blobs"][0][1])
        repository.list_names()
    except (InputError, StorageError) as error:
        raise InputError(
            f"The head node cannot access the store or the database. {error} "
            "Secrets are never uploaded: set them in the head node's environment."
        ) from error
    return repository


@handle_cli_errors()
def main(job_spec: dict[str, Any]) -> None:
    with open_ray_session(), show_live_progress() as observer:
        repository = _run_preflight_checks(job_spec)
        if job_spec["search"] is None:
            return
        from tidetune.api.search import run_recorded_search

        row = repository.open(job_spec["search"]).get_search()
        if row.state != "pending" or (row.job or {}).get("id") != job_spec["job"]:
            log_line(f"The search {row.name} was stopped or resumed before this job started.")
            sys.exit(1)
        results = run_recorded_search(repository, load_recorded_config(row), observer)
    show_final_results(results, as_json=False)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
