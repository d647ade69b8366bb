"""The `search` and `resume` commands."""

import atexit
import gc
from typing import TYPE_CHECKING, Annotated

import typer

from tidetune.cli import options
from tidetune.cli.commands.jobs import show_submission
from tidetune.cli.rendering.console import print_json, print_line
from tidetune.cli.rendering.tables import format_location_options, show_best_summary

if TYPE_CHECKING:
    from tidetune.api.results import Results


_GC_THRESHOLD = 100_000


def _reduce_garbage_collection() -> None:
    """Scanning imported modules costs about a second at start-up, and again at exit."""
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)


def start_search(
    source: options.Source,
    name: options.NewName = None,
    data: options.Data = None,
    trials: options.Trials = None,
    overrides: options.Overrides = None,
    store: options.StoreOption = None,
    db: options.DbOption = None,
    as_json: options.Json = False,
) -> None:
    """Run a search on this machine."""
    from tidetune.cluster.runtime.session import open_fork_server

    _reduce_garbage_collection()
    with open_fork_server():  # the workers' imports run in parallel with the following ones
        from tidetune.api import search
        from tidetune.cli.rendering.progress import show_live_progress

        with show_live_progress() as observer:
            results = search.search(
                source,
                name=name,
                data=data,
                trials=trials,
                overrides=overrides or (),
                store=store,
                db=db,
                observer=observer,
            )
    show_final_results(results, as_json)


def resume_search(
    name: options.Name,
    trials: options.Trials = None,
    data: options.RelocatedData = None,
    as_recorded: Annotated[
        bool, typer.Option("--as-recorded", help="Ignore later edits to the search file.")
    ] = False,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Rerun failed trials and confirmation runs.")
    ] = False,
    accept_code_change: Annotated[
        bool,
        typer.Option(
            "--accept-code-change",
            help="Record that edits to the task's code affect no existing score, and continue.",
        ),
    ] = False,
    address: options.Address = None,
    wait: options.Wait = False,
    store: options.StoreOption = None,
    db: options.DbOption = None,
    as_json: options.Json = False,
) -> None:
    """Resume a search, or extend it with --trials."""
    _reduce_garbage_collection()
    from tidetune.api import search
    from tidetune.cli.rendering.progress import show_live_progress

    if address:
        from tidetune.api.jobs import resubmit_search
        from tidetune.storage.record.repository import RecordRepository

        repository = RecordRepository(store, db).with_search_store(name)
        with show_live_progress() as observer:
            plan = search.prepare_resume(
                repository,
                name,
                trials,
                data,
                None,
                as_recorded,
                observer,
                retry_failed,
                accept_code_change,
            )
            results = resubmit_search(plan, address, repository, observer)
        show_submission(results, wait, as_json)
        return
    with show_live_progress() as observer:
        results = search.resume(
            name,
            trials=trials,
            data=data,
            as_recorded=as_recorded,
            retry_failed=retry_failed,
            accept_code_change=accept_code_change,
            store=store,
            db=db,
            observer=observer,
        )
    show_final_results(results, as_json)


def show_final_results(results: Results, as_json: bool) -> None:
    best, name = results.best(), results.name
    if as_json:
        print_json(best)
        return
    print_line()
    show_best_summary(best)
    print_line(f"Report:  {results.report_uri}")
    print_line(f"Ray log: {results.record.get_search().origin.get('log')}")
    location, budget = format_location_options(results.records), results.summary()["budget"]
    print_line(f"\nNext:\n  tidetune trials {name}{location}")
    if best["checkpoint"] and "function" in results.record.get_search().origin:
        print_line(f"  tidetune download {name}{location}")
    if best["baseline"] and best["number"]:
        print_line(f"  tidetune compare {name} {best['number']} 0{location}")
    has_failed_runs = any(run.score is None for run in results.record.get_confirmations())
    if has_failed_runs or "failed" in results.record.count_trials_by_state():
        print_line(f"  tidetune resume {name} --retry-failed{location}")
    print_line(f"  tidetune resume {name} --trials {2 * budget}{location}")
