"""Submit, monitor and stop search jobs. A job reads its configuration from the record."""

import json
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tidetune.api.config_loader import load_config
from tidetune.api.datasets import open_recorded_dataset
from tidetune.api.preflight import build_checks
from tidetune.api.results import Results, summarize_search
from tidetune.cluster.launchers.code_bundle import build_code_bundle
from tidetune.cluster.launchers.ray_jobs import STOP_TIMEOUT_SECONDS, TERMINAL_STATUSES, JobsApi
from tidetune.core.errors import InputError, StorageError, UnavailableError
from tidetune.core.observer import Observer
from tidetune.core.registry import BUILTIN_TASKS
from tidetune.core.rows import HEARTBEAT_TIMEOUT_SECONDS, SearchRow
from tidetune.core.utils.retry import call_with_retry
from tidetune.search_spaces.config import SearchConfig
from tidetune.search_spaces.schema import Resources
from tidetune.storage.datasets.plain_parquet import list_data_files
from tidetune.storage.record.reader import find_local_driver
from tidetune.storage.record.repository import RecordRepository

START_TIMEOUT = 90
_ERROR_PREFIX = "Error: "


def submit_search(
    source: str,
    address: str,
    repository: RecordRepository,
    observer: Observer,
    *,
    name: str | None = None,
    data: str | None = None,
    trials: int | None = None,
    overrides: Sequence[str] = (),
) -> Results:
    """Block until the job claims the search. If the job fails first, release `name`."""
    api, job_id = JobsApi(address), _generate_job_id()
    config = load_config(
        source, repository, name=name, data=data, trials=trials, overrides=overrides
    )
    name = config.name
    _run_preflight(repository, config, api, observer)
    repository.check_name_available(name)
    repository.create(
        replace(config.to_row(repository.store.uri), job={"address": api.address, "id": job_id})
    )
    _dispatch_search(
        api, job_id, repository, config, observer, rollback=lambda: repository.delete_search(name)
    )
    return Results(repository, name)


def resubmit_search(
    config: SearchConfig, address: str, repository: RecordRepository, observer: Observer
) -> Results:
    api, job_id, name = JobsApi(address), _generate_job_id(), config.name
    previous_row = repository.open(name).get_search()
    _run_preflight(repository, config, api, observer)
    if previous_row.fingerprint:
        open_recorded_dataset(previous_row, config.spec, repository.store, observer)
    changes = {"state": "pending", "job": {"address": api.address, "id": job_id}}
    changes |= config.get_resume_columns()
    repository.acquire_writer(name, **changes)
    old_values = {column: getattr(previous_row, column) for column in changes}
    _dispatch_search(
        api,
        job_id,
        repository,
        config,
        observer,
        rollback=lambda: repository.acquire_writer(name, **old_values),
    )
    return Results(repository, name)


def run_cluster_checks(
    api: JobsApi, repository: RecordRepository, config: SearchConfig | None, data: str | None
) -> str:
    """Submit a job that runs only the startup checks, without a search."""
    job_id = _generate_job_id()
    _run_job(api, job_id, repository, config, data, search=None, has_started=lambda: False)
    if api.is_active(job_id):
        api.stop_job(job_id)
        raise InputError(f"The cluster did not run a check within {START_TIMEOUT} s. See its log.")
    return "every node can access the store and the data, and the head can reach the database"


def _generate_job_id() -> str:
    return f"tidetune-{uuid.uuid4().hex[:12]}"  # Ray rejects a reused job ID


def _run_preflight(
    repository: RecordRepository, config: SearchConfig, api: JobsApi, observer: Observer
) -> None:
    observer.stage("Checking the cluster, the store, the database and the data")
    for check in build_checks(repository, config, config.spec.data, api).values():
        check()


def _dispatch_search(
    api: JobsApi,
    job_id: str,
    repository: RecordRepository,
    config: SearchConfig,
    observer: Observer,
    rollback: Callable[[], Any],
) -> None:
    name = config.name

    def has_started() -> bool:
        return repository.open(name).get_search().state != "pending"

    observer.stage(f"Waiting up to {START_TIMEOUT} s for the cluster to start {name}")
    try:
        _run_job(api, job_id, repository, config, config.spec.data, name, has_started)
    except InputError, StorageError:
        with suppress(StorageError):
            if not has_started():
                rollback()
        raise


def _run_job(
    api: JobsApi,
    job_id: str,
    repository: RecordRepository,
    config: SearchConfig | None,
    data: str | None,
    search: str | None,
    has_started: Callable[[], bool],
) -> None:
    """Submit and wait for `has_started`, job exit or timeout. Raise if the job fails first."""
    # The probe blob distinguishes a shared store from a node-local directory with the same path.
    blobs = [(repository.store.uri, f".probe-{job_id}")]
    if data:
        source, keys = list_data_files(data)
        blobs.append((source.uri, keys[0]))
    job_spec = {
        "job": job_id,
        "search": search,
        "store": repository.store.uri,
        "db": repository.redacted_url,
        "blobs": blobs,
        "resources": (config.spec.resources if config else Resources()).model_dump(mode="json"),
    }
    model = config.spec.model if config else None
    code = build_code_bundle(
        model.partition(":")[0] if model and model not in BUILTIN_TASKS else None
    )
    repository.store.put(blobs[0][1], b"")
    api.submit_job(job_id, ["-P", "-m", "tidetune.cli.job_entrypoint", json.dumps(job_spec)], code)
    deadline = time.monotonic() + START_TIMEOUT
    while not has_started() and api.is_active(job_id):
        if time.monotonic() > deadline:
            return  # the job removes the probe when it starts
        time.sleep(0.25)
    repository.store.delete(blobs[0][1])
    info = api.get_job(job_id) or {}
    if not has_started() and info.get("status") != "SUCCEEDED":
        log = api.get_logs(job_id).strip()
        if _ERROR_PREFIX in log and info.get("driver_exit_code") == 2:
            raise InputError(log.rpartition(f"\n{_ERROR_PREFIX}")[2].removeprefix(_ERROR_PREFIX))
        raise StorageError(
            "The job failed before the search started. Check that tidetune's dependencies are "
            f"installed on the cluster. Its log ends:\n{(log or info.get('message', ''))[-1500:]}"
        )


_LOG_RETRY_TIMEOUT_SECONDS = 60


def _create_client(search: SearchRow, address: str | None) -> JobsApi | None:
    return JobsApi(address or search.job["address"]) if search.job else None


def get_status(
    repository: RecordRepository, name: str, address: str | None = None
) -> dict[str, Any]:
    """Read the status from the record. Query the cluster only if the search is pending."""
    record = repository.open(name)
    result, search = summarize_search(record), record.get_search()
    if search.state != "pending":
        return result
    if search.job and (api := _create_client(search, address)):
        with suppress(UnavailableError):
            job = api.get_job(search.job["id"]) or {"status": "LOST"}
            if job["status"] in ("PENDING", "RUNNING"):
                return result
            if (latest := summarize_search(repository.open(name)))["state"] != "pending":
                return latest
            state = {"FAILED": "failed", "STOPPED": "stopped"}.get(job["status"], "interrupted")
            return result | {"state": state, "error": job.get("message")}
    is_stale = time.time() - search.heartbeat_at > HEARTBEAT_TIMEOUT_SECONDS
    return result | {"state": "interrupted"} if is_stale else result


def stream_job_log(search: SearchRow, address: str | None, follow: bool) -> Iterator[str]:
    """Yield the job's log incrementally. With `follow`, poll until the job ends."""
    api = _create_client(search, address)
    assert api is not None and search.job is not None
    job_id, offset = search.job["id"], 0
    while True:
        timeout = _LOG_RETRY_TIMEOUT_SECONDS if follow and offset else 0
        job_info, log = call_with_retry(
            lambda: (api.get_job(job_id), api.get_logs(job_id)), timeout
        )
        if job_info is None:
            raise UnavailableError(f"The cluster at {api.address} no longer has the job {job_id}.")
        yield log[offset:]
        offset = max(offset, len(log))
        if not follow or job_info["status"] in TERMINAL_STATUSES:
            return
        time.sleep(1)


def get_exit_code(search: SearchRow) -> int:
    """Return the exit code of a submitted search whose job has ended."""
    assert search.job is not None
    job = JobsApi(search.job["address"]).get_job(search.job["id"]) or {}
    return 0 if job.get("status") == "SUCCEEDED" else 2 if job.get("driver_exit_code") == 2 else 1


def stop_search(repository: RecordRepository, name: str, address: str | None = None) -> None:
    """Stop the search or its ablation, and block until its resources are released."""
    search = repository.open(name).get_search()
    if search.state == "pending":
        # Ray cannot stop a pending job. The job exits when it reads state="stopped".
        with suppress(InputError):  # a driver claimed the search concurrently
            repository.acquire_writer(name, state="stopped", finished_at=time.time())
    elif not search.has_active_driver:
        return
    # An ablation never runs as a Ray job, even if its search was submitted as one.
    api, driver = (
        None if search.ablating else _create_client(search, address),
        find_local_driver(search),
    )
    if api is None and search.has_active_driver:
        if driver is None:
            raise InputError(
                f"The search {name} runs on another machine (driver {search.driver}). "
                f"Press Ctrl-C or run `tidetune stop {name}` there."
            )
        driver.terminate()
    deadline = time.monotonic() + STOP_TIMEOUT_SECONDS + 8
    stop_requested = False
    while time.monotonic() < deadline:
        if api and search.job:
            state = (api.get_job(search.job["id"]) or {"status": TERMINAL_STATUSES[0]})["status"]
            if state in TERMINAL_STATUSES or (state == "PENDING" and search.state == "pending"):
                return
            if not stop_requested:
                api.stop_job(search.job["id"])
            stop_requested = state == "RUNNING"
        elif search.state == "pending" or find_local_driver(search) is None:
            return
        time.sleep(0.2)
    raise StorageError(f"The search {name} was asked to stop, but has not yet. See `status`.")
