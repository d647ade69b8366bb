"""The `trials`, `best`, `download` and `replay` commands."""

import csv
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from tidetune.cli import options
from tidetune.cli.rendering.console import build_table, console, print_json, print_line
from tidetune.cli.rendering.tables import show_best_summary, show_screened_candidates
from tidetune.core.utils.formatting import format_param
from tidetune.core.utils.tracebacks import TracebackFilter, strip_traceback

if TYPE_CHECKING:
    from tidetune.storage.record.reader import Record

# Rich renders about one row per millisecond. --csv and --json have no row limit.
_MAX_TABLE_ROWS = 200


def list_trials(
    name: options.Name,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV for a spreadsheet.")] = False,
    screened: Annotated[
        bool, typer.Option("--screened", help="List the screened candidates instead.")
    ] = False,
    store: options.StoreOption = None,
    db: options.DbOption = None,
    as_json: options.Json = False,
) -> None:
    """List a search's trials."""
    from tidetune.api.results import results

    reader = results(name, store=store, db=db)
    if screened:
        print_json(reader.get_screened_candidates()) if as_json else show_screened_candidates(
            reader.record.get_search()
        )
        return
    if as_json:
        print_json(reader.trials())
        return
    if as_csv:
        _print_csv(reader.record)
        return
    _show_leaderboard(reader.record)


def _show_leaderboard(record: Record) -> None:
    from tidetune.analysis.trial_text import describe_pruning, get_roles

    search, ranked = record.get_search(), record.get_trials(ranked=True)
    shown = ranked[:_MAX_TABLE_ROWS]
    rows = (
        [
            str(trial.number),
            trial.state,
            trial.epochs,
            *map(trial.metrics.get, search.objectives),
            *(format_param(trial.params.get(param)) for param in search.searched),
            " ".join([*get_roles(search, trial), *(["checkpoint"] if trial.checkpoint else [])]),
        ]
        for trial in shown
    )
    headers = ["trial", "state", "epochs", *search.objectives, *search.searched, ""]
    console.print(build_table(headers, rows))
    if len(ranked) > len(shown):
        print_line(f"... and {len(ranked) - len(shown):,} more. --csv and --json list every trial.")
    tracebacks = TracebackFilter()
    for trial in shown:
        if trial.error:
            print_line(f"Trial {trial.number} {trial.state}: {strip_traceback(trial.error)}")
            if trace := tracebacks.select_new(trial.error):
                print_line(trace)
        elif trial.pruning:
            reason = f"{search.metric} {describe_pruning(trial.pruning)}"
            print_line(f"Trial {trial.number} {trial.state}: {reason}.")


def _print_csv(record: Record) -> None:
    from tidetune.analysis.trial_text import to_scalar
    from tidetune.api.records.flat_tables import build_trial_columns
    from tidetune.storage.table_writer import escape_formula

    columns, writer = build_trial_columns(record), csv.writer(sys.stdout)
    for row in (columns, *zip(*columns.values(), strict=True)):
        writer.writerow(escape_formula(to_scalar(value)) for value in row)


def show_best_trial(
    name: options.Name,
    store: options.StoreOption = None,
    db: options.DbOption = None,
    as_json: options.Json = False,
) -> None:
    """Show the best trial and the baseline."""
    from tidetune.api.results import results

    (print_json if as_json else show_best_summary)(results(name, store=store, db=db).best())


def download_checkpoint(
    name: options.Name,
    number: Annotated[
        int | None, typer.Argument(metavar="[TRIAL]", help="The trial's number. Default: the best.")
    ] = None,
    out: Annotated[
        str | None,
        typer.Option("--out", help="A new or empty directory. Default: NAME-checkpoint."),
    ] = None,
    store: options.StoreOption = None,
    db: options.DbOption = None,
    as_json: options.Json = False,
) -> None:
    """Copy a trial's checkpoint to a directory, and verify its files."""
    from tidetune.api.results import results
    from tidetune.storage.checkpoint_files import list_files

    reader = results(name, store=store, db=db)
    directory = reader.download_checkpoint(out or f"{name}-checkpoint", number)
    names = list_files(directory)
    if as_json:
        print_json({"directory": str(directory), "files": names})
    else:
        print_line(f"Wrote {len(names)} file(s) to {directory}.")


def replay_trial(
    name: options.Name,
    number: Annotated[int, typer.Argument(metavar="TRIAL", help="The trial's number.")],
    restore: Annotated[
        bool, typer.Option("--restore", help="Rewrite its checkpoint, to replace a corrupt one.")
    ] = False,
    store: options.StoreOption = None,
    db: options.DbOption = None,
    as_json: options.Json = False,
) -> None:
    """Retrain one trial without Ray, and compare its score with the recorded score."""
    from tidetune.api.results import results
    from tidetune.cli.rendering.progress import show_live_progress

    with show_live_progress() as observer:
        observer.stage(f"Replaying trial {number}")
        result = results(name, store=store, db=db).replay(number, restore=restore)
    if as_json:
        print_json(result)
        return
    print_line(f"Recorded {result['recorded']}, replayed {result['score']}.")
    print_line(
        "Identical."
        if result["same"]
        else "They differ: rounding depends on the CPU or GPU, and a function's own random "
        "generators must use `trial.seed`."
    )
