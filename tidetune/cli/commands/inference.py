"""The `export`, `predict`, `explain` and `watch` commands."""

import json
import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from tidetune.cli import options
from tidetune.cli.commands.data.inspect import DateOrder, Timezone
from tidetune.cli.rendering.console import (
    build_table,
    console,
    format_cell,
    log_line,
    print_json,
    print_line,
    progress_console,
)
from tidetune.cli.rendering.progress import track_stages

_MAX_DISPLAYED_CLASS_COUNTS = 20


def export_trial(
    name: options.Name,
    out: Annotated[str, typer.Option("--out", metavar="DIR", help="A new or empty directory.")],
    trial: Annotated[
        int | None, typer.Option("--trial", help="A trial with a checkpoint. Default: the best.")
    ] = None,
    refit: Annotated[
        bool, typer.Option("--refit", help="First retrain on training plus validation data.")
    ] = False,
    onnx: Annotated[bool, typer.Option("--onnx", help="Add the model as ONNX.")] = False,
    overwrite: options.Overwrite = False,
    store: options.StoreOption = None,
    db: options.DbOption = None,
    as_json: options.Json = False,
) -> None:
    """Export the best trial to a self-contained directory."""
    from tidetune.api.results import results

    with track_stages() as on_progress:
        result = results(name, store=store, db=db).export(
            out, number=trial, refit=refit, onnx=onnx, overwrite=overwrite, on_progress=on_progress
        )
    (print_json if as_json else _show_export)(result)


def _show_export(result: Mapping[str, Any]) -> None:
    from tidetune.core.registry import BUILTIN_TASKS

    origin, scores = result["origin"], result["scores"]
    refit_text = ", refitted on training plus validation data," if origin["refit"] else ""
    print_line(
        f"Exported trial {origin['trial']} of {origin['search']}{refit_text} to {result['folder']}"
    )
    print_line(f"Files: {', '.join(result['files'])}\n")
    metric = scores["metric"] if scores["metric"] in scores["test"] else "loss"
    search_score = scores["search_test"].get(metric)
    suffix = "" if search_score is None else f" (in the search, {format_cell(search_score)})"
    print_line(f"Test {metric}: {format_cell(scores['test'][metric])}{suffix}")
    if scores["calibration"]:
        print_line(f"Temperature: {format_cell(result['temperature'])}")
    if result["thresholds"]:
        alarms = (
            f"{name} {format_cell(threshold)}" for name, threshold in result["thresholds"].items()
        )
        print_line(f"Alarm thresholds: {', '.join(alarms)}")
    for message in result["remarks"]:
        print_line(message)
    task = "" if result["model"] in BUILTIN_TASKS else f" --task {result['model']}"
    print_line(
        f"\nNext: tidetune predict {shlex.quote(result['folder'])} DATASET --out output.csv{task}"
    )


def predict_dataset(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The export directory.")],
    dataset: Annotated[
        str, typer.Argument(metavar="DATASET", help="A dataset or plain Parquet, local or S3.")
    ],
    out: Annotated[str, typer.Option("--out", metavar="FILE", help="A .csv or .parquet file.")],
    split: Annotated[
        str | None, typer.Option("--split", help="train, validation or test. Default: every row.")
    ] = None,
    task: Annotated[
        str | None,
        typer.Option("--task", metavar="MODULE:CLASS", help="The custom task class to import."),
    ] = None,
    device: Annotated[str, typer.Option("--device", help="cpu or cuda.")] = "cpu",
    force: Annotated[
        bool, typer.Option("--force", help="Accept data preprocessed unlike the training data.")
    ] = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write an exported model's predictions for a dataset."""
    from tidetune.inference.model import load
    from tidetune.inference.prediction_writer import write_predictions

    loaded_model = load(model, task=task, device=device)
    with track_stages() as progress:
        result = write_predictions(
            loaded_model,
            dataset,
            out,
            split=split,
            force=force,
            overwrite=overwrite,
            on_progress=progress,
        )
    if result["unanswered"]:
        log_line(
            f"{result['unanswered']:,} rows have no prediction. Check their inputs for null or NaN."
        )
    if result["unchecked"] and not force:
        log_line("Plain Parquet has no preprocessing metadata. The training data's was assumed.")
    if as_json:
        print_json(result)
        return
    print_line(f"Wrote {result['rows']:,} rows to {result['file']}")
    if counts := list(result["predictions"].items())[:_MAX_DISPLAYED_CLASS_COUNTS]:
        console.print(build_table(["prediction", "rows"], counts))


def explain_sample(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The export directory.")],
    dataset: Annotated[
        str, typer.Argument(metavar="DATASET", help="A dataset or plain Parquet, local or S3.")
    ],
    split: Annotated[
        str | None, typer.Option("--split", help="train, validation or test. Default: test.")
    ] = None,
    row: Annotated[
        int | None, typer.Option("--row", help="The zero-based row index, as in `predict`.")
    ] = None,
    group: Annotated[
        str | None, typer.Option("--group", help="The first row of this group, in any split.")
    ] = None,
    vessel: Annotated[
        str | None,
        typer.Option("--vessel", help="MF-GCN: this ship's first segment, in any split."),
    ] = None,
    label: Annotated[
        str | None, typer.Option("--label", help="The first row with this label.")
    ] = None,
    without: Annotated[
        list[str] | None,
        typer.Option("--without", metavar="SENSOR", help="Mask a sensor. May be repeated."),
    ] = None,
    out: Annotated[
        str, typer.Option("--out", metavar="FILE", help="The output HTML file.")
    ] = "explanation.html",
    force: Annotated[
        bool, typer.Option("--force", help="Accept data preprocessed unlike the training data.")
    ] = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Explain an exported model's prediction for one sample, and each sensor's contribution.

    The default sample is the first test row, or for MF-GCN the first abnormal one.
    """
    from tidetune.api import explain

    selection = explain.RowFilter(split, row, group, vessel, label)
    result = explain.explain_prediction(
        model, dataset, out, selection, without=without or (), force=force, overwrite=overwrite
    )
    if as_json:
        print_json(result)
        return
    from tidetune.dashboards.explanation import text

    print_line(", ".join(text.format_metadata(result)))
    print_line(" ".join([f"{text.format_headline(result)}.", *text.build_remarks(result)]) + "\n")
    console.print(
        build_table(
            *{"maft": _tabulate_sensors, "mfgcn": _tabulate_warnings}[result["model"]](result)
        )
    )
    print_line(f"\nWrote {result['file']}")


def _tabulate_sensors(result: Mapping[str, Any]) -> tuple[list[str], list[list[Any]]]:
    from tidetune.dashboards.explanation.text import format_percent, format_prediction

    attention = {
        name: format_percent(share) for name, share in (result["importance"] or {}).items()
    }
    predictions = [
        {n: format_prediction(output) for n, output in result[key].items()}
        for key in ("without", "alone")
    ]
    return ["sensor", "state", "attention", "prediction if masked", "prediction if alone"], [
        [name, state, *(column.get(name) for column in (attention, *predictions))]
        for name, state in result["sensors"].items()
    ]


def _tabulate_warnings(result: Mapping[str, Any]) -> tuple[list[str], list[list[Any]]]:
    from tidetune.dashboards.explanation.text import format_intervals, format_percent

    return ["warning", "peak", "threshold", "alarm", "warning due"], [
        [
            task,
            format_percent(max(warning["probabilities"])),
            format_percent(warning["threshold"]),
            format_intervals(warning["alarms"]),
            format_intervals(warning["abnormal"]),
        ]
        for task, warning in result["warnings"].items()
    ]


def watch_stream(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="An MF-GCN model that `export` wrote.")
    ],
    source: Annotated[
        str, typer.Argument(metavar="FILE|-", help="NMEA, plain or gzipped. - is standard input.")
    ],
    everything: Annotated[
        bool, typer.Option("--all", help="Print every probability, not only the warnings.")
    ] = False,
    timezone: Timezone = None,
    date_order: DateOrder = None,
    wait: Annotated[
        float, typer.Option(metavar="SECONDS", help="Maximum delay of out-of-order reports.")
    ] = 2.0,
) -> None:
    """Read a live or recorded AIS stream, and print warnings as JSON lines in real time."""
    import torch

    from tidetune.maritime.mfgcn import streaming

    # The graphs are too small to parallelize: extra threads would only busy-wait.
    torch.set_num_threads(1)
    stream = streaming.watch(
        model, source, everything=everything, timezone=timezone, date_order=date_order, wait=wait
    )
    printed_count = 0
    try:
        for lines in stream.iter_batches():
            sys.stdout.writelines(f"{json.dumps(line)}\n" for line in lines)
            sys.stdout.flush()
            for text in stream.notes[printed_count:]:
                log_line(text)
            printed_count = len(stream.notes)
    except BrokenPipeError:
        # The consumer (such as `head`) closed the pipe. Redirect so the flush at exit succeeds.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return
    except KeyboardInterrupt:
        _show_stream_summary(stream.summary())
        raise
    _show_stream_summary(stream.summary())


def _show_stream_summary(summary: dict[str, Any]) -> None:
    log_line(
        "{warnings:,} warnings in {scored:,} graphs, from {positions:,} positions".format(**summary)
    )
    if summary["late"]:
        log_line(f"{summary['late']:,} reports arrived after their time step. Increase --wait.")
    if summary["dropped"]:
        log_line("")
        progress_console.print(build_table(["Dropped", "Count"], summary["dropped"].items()))
