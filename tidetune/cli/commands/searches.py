"""The `list`, `tag`, `note` and `delete` commands."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import typer

from tidetune.cli import options
from tidetune.cli.rendering.console import (
    build_table,
    console,
    format_bytes,
    format_cell,
    log_line,
    print_json,
    print_line,
)
from tidetune.core.errors import InputError

_NOTE_PREVIEW_LENGTH = 40


def list_searches(
    tags: Annotated[
        list[str] | None,
        typer.Option("--tag", metavar="TAG", help="Only with this tag. Repeat to require several."),
    ] = None,
    states: Annotated[
        list[str] | None,
        typer.Option(
            "--state", metavar="STATE", help="Only in this state. Repeat to allow several."
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", help="Part of the model's name, or a wildcard pattern.")
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", help="Part of the name, or a pattern such as 'maft-*'.")
    ] = None,
    newer_than: Annotated[
        str | None, typer.Option("--newer-than", metavar="AGE", help="Started within, such as 7d.")
    ] = None,
    older_than: Annotated[
        str | None,
        typer.Option("--older-than", metavar="AGE", help="Started longer ago than this."),
    ] = None,
    store: options.StoreOption = None,
    db: options.DbOption = None,
    as_json: options.Json = False,
) -> None:
    """List the searches, oldest first."""
    from tidetune.api.records import listing
    from tidetune.storage.record.repository import RecordRepository

    summaries = listing.list_searches(
        tags=tags or (),
        states=states or (),
        model=model,
        name=name,
        newer_than=newer_than,
        older_than=older_than,
        store=store,
        db=db,
        on_error=lambda search, error: log_line(f"Skipped {search}: {error}"),
    )
    if as_json:
        print_json(summaries)
    elif summaries:
        _show_summaries(summaries)
    elif any((tags, states, model, name, newer_than, older_than)):
        print_line("No search matches those filters.")
    else:
        repository = RecordRepository(store, db)
        location = repository.redacted_url or repository.store.uri
        print_line(f"There are no searches in {location}. Try `tidetune search maft-quick`.")


def _show_summaries(summaries: Sequence[Mapping[str, Any]]) -> None:
    rows = [
        {key: search[key] for key in ("name", "model", "state")}
        | {
            "trials": f"{sum(search['trials'].values())}/{search['budget']}",
            "best": f"{search['metric']} {format_cell(search['score'])}",
            "verdict": search["verdict"],
            "started (UTC)": search["created_at"][:16].replace("T", " "),
            "tags": ", ".join(search["tags"]),
            "note": _shorten_note(search["note"] or ""),
        }
        for search in summaries
    ]
    headers = [header for header in rows[0] if any(row[header] for row in rows)]
    console.print(build_table(headers, ([row[header] for header in headers] for row in rows)))


def _shorten_note(note: str) -> str:
    line = " ".join(note.split())
    return line if len(line) <= _NOTE_PREVIEW_LENGTH else f"{line[: _NOTE_PREVIEW_LENGTH - 3]}..."


def tag_search(
    name: options.Name,
    tags: Annotated[
        list[str] | None, typer.Argument(metavar="TAG", help="With none, show the tags.")
    ] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the tags instead.")] = False,
    store: options.StoreOption = None,
    db: options.DbOption = None,
    as_json: options.Json = False,
) -> None:
    """Add, remove or show the tags of a search, running or not."""
    from tidetune.api.results import results

    if remove and not tags:
        raise InputError(f"Give the tags to remove, as in `tidetune tag {name} old --remove`.")
    reader = results(name, store=store, db=db)
    if tags:
        (reader.remove_tags if remove else reader.add_tags)(*tags)
    current_tags = reader.summary()["tags"]
    if as_json:
        print_json({"name": name, "tags": current_tags})
    else:
        print_line(f"Tags of {name}: {', '.join(current_tags)}" if current_tags else "No tags.")


def annotate_search(
    name: options.Name,
    text: Annotated[
        str | None,
        typer.Argument(metavar="TEXT", help='The new note, or "" to clear it. Omit to show it.'),
    ] = None,
    store: options.StoreOption = None,
    db: options.DbOption = None,
    as_json: options.Json = False,
) -> None:
    """Set or show the note of a search, running or not."""
    from tidetune.api.results import results

    reader = results(name, store=store, db=db)
    if text is not None:
        reader.set_note(text)
    note = reader.summary()["note"]
    print_json({"name": name, "note": note}) if as_json else print_line(note or "No note.")


def delete_searches(
    names: Annotated[list[str], typer.Argument(metavar="NAME", help="The searches' names.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be deleted, and change nothing.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
    keep_data: Annotated[
        bool,
        typer.Option("--keep-data", help="Keep generated data that no other search uses."),
    ] = False,
    store: options.StoreOption = None,
    db: options.DbOption = None,
    as_json: options.Json = False,
) -> None:
    """Delete searches that have ended, with their checkpoints. Your own data is never deleted."""
    from tidetune.api.records import deletion

    if not yes and not dry_run:
        plans = deletion.delete_searches(
            *names, dry_run=True, keep_data=keep_data, store=store, db=db
        )
        _show_deletions(plans, log_line)
        _confirm_deletion()
        # A dataset that was shown as kept stays, even if its other user has gone meanwhile.
        keep_data = not any(plan["dataset"] for plan in plans)
    try:
        plans = deletion.delete_searches(
            *names, dry_run=dry_run, keep_data=keep_data, store=store, db=db
        )
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("Delete any search that `tidetune list` shows as deleting again.")
        raise
    print_json(plans) if as_json else _show_deletions(plans, print_line)


def _confirm_deletion() -> None:
    print("This cannot be undone. Delete? [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        log_line("")
        raise InputError("Nothing was deleted, because standard input is closed. Pass --yes.")
    if answer.strip().lower() not in ("y", "yes"):
        log_line("Nothing was deleted.")
        raise typer.Exit(1)


def _show_deletions(plans: Sequence[Mapping[str, Any]], write_line: Callable[[str], None]) -> None:
    for plan in plans:
        delete, keep = ("Deleted", "Kept") if plan["deleted"] else ("Would delete", "Would keep")
        write_line(
            f"{delete} {plan['name']}: the record of {plan['trial_count']:,} trial(s), and "
            f"{plan['file_count']:,} file(s) ({format_bytes(plan['bytes'])}) in {plan['store']}."
        )
        if dataset := plan["dataset"]:
            write_line(
                f"{delete} {dataset['uri']} ({format_bytes(dataset['bytes'])}): "
                "no other search uses it."
            )
        for location, reason in plan["kept"].items():
            write_line(f"{keep} {location}: {reason}.")
