"""The HTML report of one search."""

import re
from collections.abc import Iterable
from pathlib import Path

from tidetune.analysis.ablation_results import aggregate_ablations, format_table_cells
from tidetune.core.utils.atomic_write import write_file
from tidetune.core.utils.output_files import check_output_file
from tidetune.dashboards.report import text
from tidetune.dashboards.report.chart_data import build_chart_data, read_history
from tidetune.dashboards.report.summary import build_summary
from tidetune.dashboards.templates import load_template
from tidetune.storage.record.reader import Record
from tidetune.storage.record.views import get_search_key

SIGNATURE = re.compile(
    r"(?s)<!doctype html>.{,1000}?<title>(?![^<]*, row \d+ ·)[^<]* · tidetune</title>".encode()
)
"""Matches the start of a report, of one search or of several."""


def render_report(record: Record, live_version: str | None = None) -> str:
    """Return a self-contained page or, with `live_version`, one that `tidetune ui` serves."""
    search = record.get_search()
    history = read_history(record, search, is_live=live_version is not None)
    ablations = aggregate_ablations(record, search.best)
    summary = build_summary(search, history.trials)
    return load_template("report/page.html", **text.FILTERS).render(
        search=search,
        metadata=text.format_metadata(search, history.trials, record.get_confirmations()),
        summary=summary,
        payload=build_chart_data(search, history, ablations),
        screened=text.format_screening_table(search),
        ablations=ablations,
        format_table=format_table_cells,
        live_version=live_version,
    )


def write_report(
    record: Record,
    path: Path | None = None,
    overwrite: bool = False,
    inputs: Iterable[str | Path] = (),
) -> Path:
    """Write the report to `path`, which defaults to <search key>.html in the working directory.

    `inputs` are the locations that `record` is read from.
    """
    path = path or Path(f"{get_search_key(record.name)}.html")
    check_output_file(path, overwrite, SIGNATURE.match, inputs)
    return write_file(path, render_report(record))
