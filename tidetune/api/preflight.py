"""Preflight checks, run before a submission and by `tidetune doctor`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tidetune.cluster.launchers.ray_jobs import JobsApi
from tidetune.cluster.runtime.resources import Capacity
from tidetune.core.errors import InputError, StorageError
from tidetune.search_spaces.config import SearchConfig
from tidetune.search_spaces.schema import Resources
from tidetune.storage.datasets.plain_parquet import list_data_files
from tidetune.storage.datasets.reader import MANIFEST, open_dataset
from tidetune.storage.record.repository import RecordRepository
from tidetune.storage.stores import check_writable
from tidetune.training.input_checks import check_searchable

Check = Callable[[], str]
"""Returns a status message, or raises InputError with the cause and the fix."""


def build_checks(
    repository: RecordRepository, config: SearchConfig | None, data: str | None, api: JobsApi | None
) -> dict[str, Check]:
    """Return the checks that can run on this machine, ordered fastest first."""
    resources = config.spec.resources if config else Resources()
    by_name: dict[str, Check] = {}
    if api:
        by_name["cluster"] = lambda: f"{api.address} runs Ray {api.get_ray_version()}"
    by_name["resources"] = partial(_check_resources, resources, api)
    by_name["store"] = partial(_check_store, repository)
    by_name["database"] = partial(_check_database, repository)
    if data:
        by_name["data"] = partial(_check_data, data, config)
    return {name: partial(_wrap_storage_error, check) for name, check in by_name.items()}


def run_check(name: str, check: Check) -> dict[str, Any]:
    try:
        return {"check": name, "ok": True, "message": _wrap_storage_error(check)}
    except InputError as error:
        return {"check": name, "ok": False, "message": str(error)}


def _wrap_storage_error(check: Check) -> str:
    try:
        return check()
    except StorageError as error:
        raise InputError(str(error)) from error


def _check_resources(resources: Resources, api: JobsApi | None) -> str:
    if api:
        nodes = api.list_nodes()
    else:
        from tidetune.training.devices import get_local_node  # deferred: imports torch

        nodes = [get_local_node()]
    cpus, gpus = (sum(node.get(kind, 0) for node in nodes) for kind in ("CPU", "GPU"))
    description = f"{len(nodes)} node(s) with {cpus:g} CPUs and {gpus:g} GPUs"
    try:
        slot_count = Capacity.from_nodes(resources, nodes).count_slots(nodes)
        return f"{description}; {slot_count} trials at once"
    except InputError:
        # The autoscaler's node types are visible only inside the cluster, so the job checks them.
        if api is None or api.is_fixed_size():
            raise
        return f"{description}; no trial fits until an autoscaler adds a node"


def _check_store(repository: RecordRepository) -> str:
    check_writable(repository.store)
    return f"{repository.store.uri} is writable"


def _check_database(repository: RecordRepository) -> str:
    if repository.shared_database is None:
        return "SQLite, in the store"
    return f"{repository.redacted_url} is reachable and has {len(repository.list_names())} searches"


def _check_data(location: str, config: SearchConfig | None) -> str:
    keys = list_data_files(location)[1]
    if keys != [MANIFEST]:
        return f"{location} has {len(keys)} plain Parquet file(s)"
    dataset = open_dataset(location)
    if config:
        check_searchable(config, dataset)
    return f"{dataset.uri} has all of its {len(dataset.shards)} files"
