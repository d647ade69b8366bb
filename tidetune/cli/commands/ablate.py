"""`tidetune ablate`: the papers' ablation studies, applied to a search's best trial."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from tidetune.cli import options
from tidetune.cli.rendering.console import build_table, console, print_json, print_line

_MAX_DISPLAYED_CLASSES = 8


def ablate_search(
    name: options.Name,
    seeds: Annotated[
        int, typer.Option("--seeds", help="Total runs per variant. Finished runs are reused.")
    ] = 3,
    only: Annotated[
        list[str] | None,
        typer.Option(
            "--only",
            metavar="GROUP|VARIANT",
            help="Run only these. MAFT's groups: fusion, sensors, switched-off. MF-GCN's: "
            "baselines, branches, interval, graphs, pooling, similarity.",
        ),
    ] = None,
    epochs: Annotated[
        int | None, typer.Option("--epochs", help="Epochs per run. Default: the search's.")
    ] = None,
    data: options.RelocatedData = None,
    store: options.StoreOption = None,
    db: options.DbOption = None,
    as_json: options.Json = False,
) -> None:
    """Run the papers' ablation studies on a search's best trial."""
    from tidetune.api import ablation
    from tidetune.api.results import results
    from tidetune.cli.rendering.progress import show_live_progress

    with show_live_progress() as observer:
        study = ablation.ablate(
            name,
            seeds=seeds,
            only=only or (),
            epochs=epochs,
            data=data,
            store=store,
            db=db,
            observer=observer,
        )
    if as_json:
        print_json(study)
        return
    show_ablation(study)
    print_line(f"\nReport, with the charts: {results(name, store=store, db=db).report_uri}")


def show_ablation(study: Mapping[str, Any]) -> None:
    from tidetune.analysis.ablation_results import format_table_cells

    print_line(
        f"Search {study['search']}: ablations of trial {study['trial']}, {study['epochs']} epochs."
    )
    console.print(" ".join(study["notes"]))
    for section in study["tables"]:
        console.print(f"\n{section['title']}", style="bold")
        if section["note"]:
            console.print(section["note"])
        console.print(build_table(*format_table_cells(section)))
    for matrix in study["confusions"]:
        classes = matrix["classes"]
        if len(classes) <= _MAX_DISPLAYED_CLASSES:
            console.print("\nConfusion matrix of the best trial, summed over seeds", style="bold")
            rows = ([name, *row] for name, row in zip(classes, matrix["counts"], strict=True))
            console.print(build_table(["true \\ predicted", *classes], rows))
    for variant, error in study["failures"].items():
        print_line(f"\n{variant} failed: {error}")
