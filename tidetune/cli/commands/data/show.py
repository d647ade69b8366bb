"""`tidetune data show`, and the dataset summary that the other data commands print."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tidetune.cli import options
from tidetune.cli.rendering.console import (
    build_table,
    console,
    format_bytes,
    log_line,
    print_json,
    print_line,
)
from tidetune.cli.rendering.progress import track_stages
from tidetune.core.errors import InputError

if TYPE_CHECKING:
    from tidetune.maritime.data_check import DataCheck
    from tidetune.storage.datasets.reader import Dataset


def describe_dataset(
    location: Annotated[str, typer.Argument(metavar="DATASET", help="A directory or s3:// URI.")],
    sheet: Annotated[
        Path | None, typer.Option("--sheet", help="Draw a contact sheet to this PNG file.")
    ] = None,
    overwrite: options.Overwrite = False,
    check: Annotated[
        bool, typer.Option(help="Scan every row for data leakage and missing sensors.")
    ] = True,
    as_json: options.Json = False,
) -> None:
    """Show a dataset's splits and class counts, and check it for data leakage."""
    from tidetune.core.registry import BUILTIN_TASKS, import_builtin_module
    from tidetune.storage.datasets.reader import open_dataset

    dataset = open_dataset(location)
    if sheet:
        if dataset.model not in BUILTIN_TASKS:
            raise InputError(
                f"Only datasets for {' and '.join(BUILTIN_TASKS)} have a contact sheet."
            )
        contact_sheet = import_builtin_module(dataset.model, "contact_sheet")
        contact_sheet.save_contact_sheet(dataset, sheet, overwrite)
        log_line(f"Wrote {sheet}")
    (check_and_show_dataset if check else show_dataset)(dataset, as_json)


def check_and_show_dataset(dataset: Dataset, as_json: bool) -> None:
    from tidetune.maritime.data_check import check_dataset

    with track_stages() as on_progress:
        # An inference-only dataset has no train split, so leakage does not apply.
        check = check_dataset(dataset, on_progress) if dataset.count_rows("train") else None
    show_dataset(dataset, as_json, check)


def show_dataset(dataset: Dataset, as_json: bool, check: DataCheck | None = None) -> None:
    from tidetune.core.splits import SPLIT_PARTS

    rows = {split: dataset.count_rows(split) for split in SPLIT_PARTS}
    classes = {split: dataset.count_classes(split) for split in SPLIT_PARTS}
    groups = {
        split: sum(dataset.groups.get(part, 0) for part in parts)
        for split, parts in SPLIT_PARTS.items()
    }
    notes = dataset.info.get("notes", [])
    if as_json:
        print_json(
            {
                "uri": dataset.uri,
                "model": dataset.model,
                "rows": sum(rows.values()),
                "splits": rows,
                "groups": groups,
                "classes": classes,
                "fingerprint": dataset.fingerprint,
                "notes": notes,
                "check": check.to_dict() if check else None,
                "info": dataset.info,
            }
        )
        return
    stored_size = format_bytes(sum(shard.size for shard in dataset.shards))
    print_line(f"{dataset.uri}: {sum(rows.values()):,} rows for {dataset.model}, {stored_size}")
    print_line(f"Fingerprint {dataset.fingerprint}\n")
    names = sorted({name for counts in classes.values() for name in counts})
    table_rows = [["rows", *rows.values()], ["groups", *groups.values()]]
    table_rows += [
        [f"  {name}", *(counts.get(name, 0) for counts in classes.values())] for name in names
    ]
    console.print(build_table(["", *SPLIT_PARTS], table_rows))
    for paragraph in (notes, check.format_lines() if check else []):
        if paragraph:
            print_line("\n" + "\n".join(paragraph))
