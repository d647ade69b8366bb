"""The `submit`, `status`, `logs`, `stop` and `doctor` commands."""

import sys
import time
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from tidetune.cli import options
from tidetune.cli.rendering.console import format_cell, log_line, print_json, print_line
from tidetune.cli.rendering.tables import (
    format_location_options,
    format_trial_line,
    log_dashboard_url,
)
from tidetune.core.errors import InputError, UnavailableError

if TYPE_CHECKING:
    from tidetune.api.results import Results
    from tidetune.storage.record.repository import RecordRepository


def submit_search(
    source: options.Source,
    address: Annotated[
        str, typer.Option("--address", help="The cluster's Jobs API, as http://HOST:8265.")
    ],
    wait: options.Wait = False,
    name: options.NewName = None,
    data: options.Data = None,
    trials: options.Trials = None,
    overrides: options.Overrides = None,
    store: options.StoreOption = None,
    db: options.DbOption = None,
    as_json: options.Json = False,
) -> None:
    """Run a search on a Ray cluster."""
    from tidetune.api import jobs
    from tidetune.cli.rendering.progress import show_live_progress
    from tidetune.storage.record.repository import RecordRepository

    with show_live_progress() as observer:
        results = jobs.submit_search(
            source,
            address,
            RecordRepository(store, db),
            observer,
            name=name,
            data=data,
            trials=trials,
            overrides=overrides or (),
        )
    show_submission(results, wait, as_json)


def show_submission(results: Results, wait: bool, as_json: bool) -> None:
    from tidetune.api import jobs

    name, location, search = (
        results.name,
        format_location_options(results.records),
        results.record.get_search(),
    )
    assert search.job is not None
    write_line, exit_code = log_line if as_json else print_line, 0
    write_line(
        f"Submitted {name} to {search.job['address']}. It runs independently of this machine."
    )
    for command in ("status {}", "logs {} --follow", "stop {}", "best {}"):
        write_line(f"  tidetune {command.format(name)}{location}")
    log_dashboard_url(name)
    if wait:
        try:
            for chunk in jobs.stream_job_log(search, None, follow=True):
                print(chunk, end="", file=sys.stderr if as_json else sys.stdout, flush=True)
        except KeyboardInterrupt:
            log_line(f"Detached. The search runs until `tidetune stop {name}{location}`.")
            sys.exit(1)
        exit_code = jobs.get_exit_code(search)
    if as_json:
        print_json(jobs.get_status(results.records, name))
    sys.exit(exit_code)


def show_status(
    name: options.Name,
    address: options.Address = None,
    store: options.StoreOption = None,
    db: options.DbOption = None,
    as_json: options.Json = False,
) -> None:
    """Show a search's state and progress."""
    from tidetune.api import jobs
    from tidetune.storage.record.repository import RecordRepository

    repository = RecordRepository(store, db)
    summary = jobs.get_status(repository, name, address)
    if as_json:
        print_json(summary)
        return
    counts = ", ".join(f"{count} {state}" for state, count in summary["trials"].items())
    print_line(f"{name}: {summary['state']}")
    print_line(
        f"Trials: {sum(summary['trials'].values())} of {summary['budget']}"
        + (counts and f" ({counts})")
    )
    if summary["best"] is not None:
        best = f"trial {summary['best']}, {summary['metric']} {format_cell(summary['score'])}"
        print_line(f"Best: {best} ({summary['verdict']})")
    if summary["error"]:
        print_line(f"Error: {summary['error']}")
    if summary["state"] in ("interrupted", "stopped"):
        address_option = f" --address {summary['job']['address']}" if summary["job"] else ""
        print_line(
            f"Continue it with: tidetune resume {name}{address_option}"
            f"{format_location_options(repository)}"
        )


def show_logs(
    name: options.Name,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Stream until it ends.")] = False,
    address: options.Address = None,
    store: options.StoreOption = None,
    db: options.DbOption = None,
) -> None:
    """Print a search's log."""
    from tidetune.api import jobs
    from tidetune.storage.record.repository import RecordRepository

    repository = RecordRepository(store, db)
    search = repository.open(name).get_search()
    if search.job:
        try:
            for chunk in jobs.stream_job_log(search, address, follow):
                print(chunk, end="", flush=True)
            return
        except UnavailableError as error:
            log_line(f"{error} Showing the log from the record:")
    _print_recorded_log(repository, name, follow)


def _print_recorded_log(repository: RecordRepository, name: str, follow: bool) -> None:
    printed: set[int] = set()
    while True:
        record = repository.open(name)
        search = record.get_search()
        finished = [
            row for row in record.get_trials() if row.is_finished and row.number not in printed
        ]
        for row in sorted(finished, key=lambda row: row.finished_at or 0):
            print_line(format_trial_line(row, search.searched))
            printed.add(row.number)
        if not follow or search.state != "running":
            break
        time.sleep(1)
    print_line(f"The search {name} is {search.state}. {search.error or ''}".strip())
    if "log" in search.origin:
        print_line(
            f"Ray's messages and tracebacks, on the driver's machine: {search.origin['log']}"
        )


def stop_search(
    name: options.Name,
    address: options.Address = None,
    store: options.StoreOption = None,
    db: options.DbOption = None,
    as_json: options.Json = False,
) -> None:
    """Stop a search or its ablation, so that it can be resumed."""
    from tidetune.api import jobs
    from tidetune.storage.record.repository import RecordRepository

    jobs.stop_search(RecordRepository(store, db), name, address)
    show_status(name, address, store, db, as_json)


def run_diagnostics(
    source: Annotated[
        str | None, typer.Argument(metavar="[FILE|PRESET]", help="The search to check.")
    ] = None,
    address: options.Address = None,
    data: options.Data = None,
    store: options.StoreOption = None,
    db: options.DbOption = None,
    as_json: options.Json = False,
) -> None:
    """Check the store, the database, the data and the cluster."""
    from tidetune.api import jobs, preflight
    from tidetune.api.config_loader import load_config, to_absolute_location
    from tidetune.cluster.launchers.ray_jobs import JobsApi
    from tidetune.storage.record.repository import RecordRepository

    repository, api = RecordRepository(store, db), JobsApi(address) if address else None
    config = load_config(source, repository, data=data) if source else None
    data = config.spec.data if config else data and to_absolute_location(data)
    outcomes = [
        preflight.run_check(*check)
        for check in preflight.build_checks(repository, config, data, api).items()
    ]
    if api and all(check["ok"] for check in outcomes):
        check_nodes = partial(jobs.run_cluster_checks, api, repository, config, data)
        outcomes.append(preflight.run_check("nodes", check_nodes))
    failed = [check["check"] for check in outcomes if not check["ok"]]
    if as_json:
        print_json({"ok": not failed, "checks": outcomes})
    else:
        for check in outcomes:
            print_line(
                f"{'ok    ' if check['ok'] else 'FAILED'}  {check['check']:<10}{check['message']}"
            )
    if failed:
        raise InputError(f"These checks failed: {', '.join(failed)}.")
