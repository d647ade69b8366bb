"""Prints hyperparameter importances and marginal effects."""

from collections.abc import Mapping
from typing import Any

from tidetune.cli.rendering.console import build_table, console, format_cell, print_line
from tidetune.core.utils.formatting import format_param


def show_effects(best: Mapping[str, Any]) -> None:
    if not (effects := best["effects"]):
        if best["importances"]:  # recorded by a release without intervals
            shares = (f"{name} {share:.0%}" for name, share in best["importances"].items())
            print_line(f"\nImportance of each hyperparameter: {', '.join(shares)}")
        return
    if effects["reason"]:
        print_line(f"\nNo importances. {effects['reason']}")
        return
    print_line(f"\nImportance of each hyperparameter, and mean {best['metric']} by its value:")
    is_maximized = best["objectives"][best["metric"]] == "max"
    rows = []
    for effect in effects["hyperparameters"]:
        marginal, condition = effect["marginal"], effect["condition"]
        points = zip(marginal["score"], marginal["value"], strict=True)
        ranked = sorted(points, key=lambda point: point[0], reverse=is_maximized)
        # Where the interval reaches zero, the order of the values is noise.
        extremes = (ranked[0], ranked[-1]) if effect["low"] >= 0.005 else ()
        rows.append(
            [
                f"{effect['name']}, if {condition}" if condition else effect["name"],
                f"{effect['importance']:.0%}",
                f"{effect['low']:.0%} to {effect['high']:.0%}",
                *(f"{format_cell(score)} at {format_param(value)}" for score, value in extremes),
            ]
        )
    console.print(build_table(["", "importance", "90% interval", "best", "worst"], rows))
    for effect in effects["hyperparameters"]:
        if edge := effect["edge"]:
            low, high = map(format_param, edge["suggested"])
            print_line(
                f"{effect['name']} is best at the {edge['side']} edge of its range. "
                f"Widen it to [{low}, {high}] and resume."
            )
