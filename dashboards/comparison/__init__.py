"""The HTML report that compares several searches."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tidetune.core.errors import InputError
from tidetune.core.rows import SearchRow
from tidetune.core.utils.atomic_write import write_file
from tidetune.core.utils.output_files import check_output_file
from tidetune.dashboards.comparison import tables
from tidetune.dashboards.report import SIGNATURE, text
from tidetune.dashboards.report.chart_data import build_curves
from tidetune.dashboards.templates import load_template
from tidetune.storage.record.overview import read_trial_overview
from tidetune.storage.record.reader import Record

MAX_SEARCH_COUNT = 20


def check_search_names(names: Sequence[str]) -> None:
    """Raise InputError unless `names` are distinct, and there are 1 to MAX_SEARCH_COUNT."""
    if not 0 < len(names) <= MAX_SEARCH_COUNT:
        raise InputError(
            f"A report covers 1 to {MAX_SEARCH_COUNT} searches, and {len(names)} were named. "
            "`tidetune list` shows the searches."
        )
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"The search {repeated[0]} is named twice. Name each search once.")


def render_comparison(records: Sequence[Record], live_version: str | None = None) -> str:
    """Return a self-contained page or, with `live_version`, one that `tidetune ui` serves."""
    # These import SciPy, which is slow to load and which the report of one search does not need.
    from tidetune.analysis.comparison import compare_searches
    from tidetune.analysis.comparison_interval import describe_test_difference

    searches = [record.get_search() for record in records]
    comparison = compare_searches(
        list(zip(searches, map(read_trial_overview, records), strict=True))
    )
    names = [search.name for search in searches]
    # A pair without a difference only repeats why the scores are not comparable.
    pairs = [
        pair
        for pair in comparison["paired"]
        if pair["difference"] is not None or comparison["comparable"]
    ]
    return load_template("comparison/page.html", **text.FILTERS).render(
        names=names,
        comparison=comparison,
        headline=_format_headline(names, comparison),
        pair_sentences=[
            describe_test_difference(pair, names[pair["first"]], names[pair["second"]])
            for pair in pairs
        ],
        winner_table=tables.tabulate_winners(searches, comparison),
        result_table=tables.tabulate_results(comparison),
        difference_table=tables.tabulate_differences(comparison),
        payload=_build_chart_data(records, searches, comparison),
        live_version=live_version,
    )


def write_comparison(
    records: Sequence[Record],
    path: Path | None = None,
    overwrite: bool = False,
    inputs: Iterable[str | Path] = (),
) -> Path:
    """Write the report to `path` (default: comparison.html). `records` are read from `inputs`."""
    path = path or Path("comparison.html")
    check_output_file(path, overwrite, SIGNATURE.match, inputs)
    return write_file(path, render_comparison(records))


def _format_headline(names: Sequence[str], comparison: dict[str, Any]) -> str:
    pairs = comparison["paired"]
    if not comparison["comparable"] and all(pair["difference"] is None for pair in pairs):
        return "The scores are not comparable"
    winners = [pair[pair["better"]] for pair in pairs if pair["better"]]
    for index, name in enumerate(names):
        if winners.count(index) == len(names) - 1:
            others = names[1 - index] if len(names) == 2 else "the other searches"
            return f"{name} beats {others} on the test split"
    if any(pair["difference"] is None for pair in pairs) and not comparison["comparable"]:
        return "Some scores are not comparable"
    return "No search is shown to be the best"


def _build_chart_data(
    records: Sequence[Record], searches: Sequence[SearchRow], comparison: dict[str, Any]
) -> dict[str, Any]:
    return {
        "searches": [
            {key: entry[key] for key in ("name", "metric", "direction", "best_so_far")}
            | {"curves": build_curves([] if row.best is None else record.get_epochs([row.best]))}
            for record, row, entry in zip(records, searches, comparison["searches"], strict=True)
        ],
        "objectives": list(dict.fromkeys(search.metric for search in searches)),
        "paired": [pair for pair in comparison["paired"] if pair["low"] is not None],
    }
