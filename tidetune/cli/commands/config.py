"""The `init`, `check` and `schema` commands."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from tidetune.cli import options
from tidetune.cli.rendering.console import (
    build_table,
    console,
    format_bytes,
    format_duration,
    print_json,
    print_line,
)
from tidetune.core.utils.formatting import format_param
from tidetune.search_spaces.values import is_same_value

_DRY_RUN_MESSAGES = {
    (False, True): "One training step and one scoring succeeded.",
    (False, False): "The dataset is not generated yet, so scoring it was not checked.",
    (True, True): "The function's first epoch succeeded.",
    (True, False): "The function raised no error, but was stopped before its first epoch ended.",
}
"""By whether the model is a training function, and whether the dry run finished."""


def init_search_file(
    model: Annotated[str, typer.Argument(metavar="maft|mfgcn", help="The model, or a preset.")],
    out: Annotated[
        Path | None, typer.Option("--out", help="The file to write. Default: MODEL.yaml.")
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write a commented search file template."""
    from tidetune.api.templates import write_search_template

    path = write_search_template(model, out, overwrite)
    if as_json:
        print_json({"file": str(path)})
    else:
        print_line(
            f"Wrote {path}. Edit it, and then:\n  tidetune check {path}\n  tidetune search {path}"
        )


def print_schema() -> None:
    """Print the search file's JSON Schema, for editors."""
    from tidetune.api.templates import build_search_file_schema

    print(json.dumps(build_search_file_schema(), indent=1))


def check_search_file(
    source: options.Source,
    samples: Annotated[
        int, typer.Option("--samples", min=0, max=100_000, help="Configurations to preview.")
    ] = 5,
    estimate: Annotated[
        bool | None,
        typer.Option(
            "--estimate/--no-estimate",
            help="Time a few training steps to estimate the cost. Default: unless --json.",
            show_default=False,
        ),
    ] = None,
    data: options.Data = None,
    trials: options.Trials = None,
    overrides: options.Overrides = None,
    store: options.StoreOption = None,
    db: options.DbOption = None,
    as_json: options.Json = False,
) -> None:
    """Check a search file with one training step and one scoring, and estimate its cost."""
    from tidetune.api.check import check_search, preview_search
    from tidetune.api.config_loader import load_config
    from tidetune.cli.rendering.progress import show_live_progress
    from tidetune.storage.record.repository import RecordRepository

    repository = RecordRepository(store, db)
    config = load_config(source, repository, data=data, trials=trials, overrides=overrides or ())
    summary = preview_search(config, samples)
    estimate = not as_json if estimate is None else estimate
    with show_live_progress() as observer:
        summary |= check_search(config, repository.store, observer, estimate)
    if as_json:
        print_json(summary)
        return
    _show_preview(source, summary)
    print_line(f"\n{_DRY_RUN_MESSAGES['function' in summary, summary['dry_run']]}")
    if "estimate" in summary:
        _show_estimate(summary["estimate"])


def _show_preview(source: str, summary: dict[str, Any]) -> None:
    objectives = ", ".join(
        f"{direction} {metric}" for metric, direction in summary["objective"].items()
    )
    print_line(
        f"{source} is valid: {summary['trials']} trials of {summary['epochs']} epochs, "
        f"to {objectives}."
    )
    if summary["screened"]:
        print_line(f"{summary['screened']} candidates are also screened on shared encoders.")
    if summary["points"] is not None:
        print_line(f"The space has {summary['points']:,} configurations that satisfy its rules.")
    baseline = summary["baseline"]
    names = [
        name
        for name, value in (baseline or dict.fromkeys(summary["searched"])).items()
        if name in summary["searched"]
        or any(not is_same_value(sample[name], value) for sample in summary["samples"])
    ]
    rows = [["baseline", *(format_param(baseline[name]) for name in names)]] if baseline else []
    rows += [
        ["sample", *(format_param(sample[name]) for name in names)] for sample in summary["samples"]
    ]
    print_line()
    console.print(build_table(["", *names], rows))


def _show_estimate(estimate: dict[str, Any]) -> None:
    print_line(f"\nEstimates for this machine ({estimate['hardware']}), from a few timed steps:")
    print_line(f"  time    about {format_duration(estimate['seconds'])}, once the data is ready")
    if estimate["memory_bytes"] is None:
        return
    print_line(f"  memory  about {format_bytes(estimate['memory_bytes'])}")
    print_line(
        f"  stored  about {format_bytes(estimate['stored_bytes'])} "
        "of checkpoints and generated data"
    )
