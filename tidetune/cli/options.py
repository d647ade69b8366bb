"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
ForModel = Annotated[
    Path | None,
    typer.Option(
        "--for",
        metavar="MODEL",
        help="Preprocess new data like this export's training data, for `predict`.",
    ),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace existing output.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The search's name.")]
Source = Annotated[
    str,
    typer.Argument(
        metavar="FILE|PRESET",
        help="A search file, or one of maft, maft-quick, mfgcn and mfgcn-quick.",
    ),
]
StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store",
        help="A directory or s3://bucket/prefix. Default: $TIDETUNE_STORE, or ./tidetune-runs.",
    ),
]
DbOption = Annotated[
    str | None,
    typer.Option("--db", help="A database URL. Default: $TIDETUNE_DB, or SQLite in the store."),
]
NewName = Annotated[str | None, typer.Option("--name", help="A name for the search.")]
Data = Annotated[str | None, typer.Option("--data", help="The dataset directory or s3:// URI.")]
RelocatedData = Annotated[
    str | None, typer.Option("--data", help="The new location of the same dataset.")
]
Trials = Annotated[int | None, typer.Option("--trials", help="The total number of trials.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY.PATH=VALUE", help="Override one key of the search file."),
]
Wait = Annotated[
    bool, typer.Option("--wait", help="Follow the log, and return the search's exit code.")
]
Address = Annotated[
    str | None, typer.Option("--address", help="A Ray cluster's Jobs API, as http://HOST:8265.")
]
