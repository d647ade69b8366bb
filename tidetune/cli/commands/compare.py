"""The `compare` command."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import typer

from tidetune.cli import options
from tidetune.cli.rendering.console import (
    build_table,
    console,
    format_cell,
    format_duration,
    print_json,
    print_line,
)
from tidetune.core.errors import InputError
from tidetune.core.utils.formatting import format_param

_CURVE_ROW_COUNT = 5


def compare_trials(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME[:TRIAL]",
            help="TRIAL is a number, baseline, or best (the default). "
            "`NAME 0 3` is short for `NAME:0 NAME:3`.",
        ),
    ],
    store: options.StoreOption = None,
    db: options.DbOption = None,
    as_json: options.Json = False,
) -> None:
    """Show the differences between trials, of one search or of several."""
    from tidetune.api.records import comparison

    first, *others = arguments
    if not others:
        name = first.partition(":")[0]
        raise InputError(
            f"Give at least two trials, as in `tidetune compare {name} OTHER` for two winners or "
            f"`tidetune compare {name}:best {name}:baseline`."
        )
    if ":" not in first and all(re.fullmatch(r"-?\d+", argument) for argument in others):
        arguments = [f"{first}:{number}" for number in others]
    result = comparison.compare_trials(*arguments, store=store, db=db)
    print_json(result) if as_json else _show_comparison(result)


def _show_comparison(result: Mapping[str, Any]) -> None:
    from tidetune.analysis.comparison_interval import describe_test_difference

    is_one_search = result["best_so_far"] is None
    labels = [
        f"trial {number}" if is_one_search else f"{name}:{number}"
        for name, number in zip(result["searches"], result["trials"], strict=True)
    ]
    if not result["comparable"]:
        print_line(" ".join(["The scores are not comparable.", *result["reasons"]]) + "\n")
    table = build_table(["", *labels], [])
    for title, rows in _iter_sections(result):
        if rows:
            table.add_row(title, style="bold")
            for name, values in rows.items():
                table.add_row(*map(format_cell, [f"  {name}", *values]))
    console.print(table)
    # Only winners and baselines are tested, so a missing difference is rarely worth a line.
    is_expected = result["comparable"] and all(result["winners"])
    pairs = [pair for pair in result["paired"] if is_expected or pair["difference"] is not None]
    if pairs:
        print_line()
    for pair in pairs:
        print_line(describe_test_difference(pair, labels[pair["first"]], labels[pair["second"]]))
    if any(pair["low"] is not None for pair in pairs):
        print_line("Intervals cover the sampling of test groups, and not of training seeds.")


def _iter_sections(result: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Sequence[Any]]]]:
    from tidetune.analysis.trial_text import describe_pruning

    outcome: dict[str, list[Any]] = {
        "score": [
            f"{metric} {format_cell(score)}"
            for metric, score in zip(result["score_metrics"], result["scores"], strict=True)
        ]
    }
    if any(result["winners"]):
        outcome["winner's verdict"] = [
            verdict if is_winner else None
            for verdict, is_winner in zip(result["verdicts"], result["winners"], strict=True)
        ]
    outcome |= result["outcome"]
    if "pruning" in outcome:
        outcome["pruning"] = list(map(describe_pruning, outcome["pruning"]))
    yield "Outcome", outcome
    yield (
        "Hyperparameters",
        {name: [*map(format_param, row)] for name, row in result["params"].items()},
    )
    yield "Validation", result["metrics"]
    yield "Test", result["test"]
    yield "Score by epoch", _sample_curves(result["curves"])
    yield "Search's best score after", _sample_best_so_far(result["best_so_far"] or [])
    for section, rows in result["differences"].items():
        yield section.capitalize(), rows


def _spread_limits(maximum: float) -> set[int]:
    """Return evenly spaced positive integers up to `maximum`, rounded up."""
    indices = range(1, _CURVE_ROW_COUNT + 1)
    return {math.ceil(math.ceil(maximum) * index / _CURVE_ROW_COUNT) for index in indices} - {0}


def _sample_curves(curves: Sequence[Mapping[str, Any]]) -> dict[str, list[float | None]]:
    scores = [dict(zip(curve["epoch"], curve["score"], strict=True)) for curve in curves]
    last_epochs = {max(curve) for curve in scores if curve}
    epochs = _spread_limits(max(last_epochs, default=0)) | last_epochs
    return {str(epoch): [curve.get(epoch) for curve in scores] for epoch in sorted(epochs)}


def _sample_best_so_far(histories: Sequence[Mapping[str, Any]]) -> dict[str, list[float | None]]:
    """A cell is empty before its search's first completed trial, and keeps its last score after."""
    rows = {}
    for unit in ("epochs", "seconds"):
        total = max((history[unit][-1] for history in histories if history[unit]), default=0)
        for limit in sorted(_spread_limits(total)):
            label = f"{limit:,} epochs" if unit == "epochs" else format_duration(limit)
            rows[label] = [
                [None, *history["score"]][bisect_right(history[unit], limit)]
                for history in histories
            ]
    return rows
