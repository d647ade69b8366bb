"""`tidetune data inspect`: summarize a sensor file and the records that parsing drops."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from tidetune.cli.options import Json
from tidetune.cli.rendering.console import build_table, console, print_json, print_line
from tidetune.cli.rendering.progress import track_stages

Timezone = Annotated[
    str | None,
    typer.Option(
        "--timezone", metavar="TZ", help="The zone of naive timestamps, such as Europe/Paris."
    ),
]
ColumnMappings = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="OURS=THEIRS", help="Map an unrecognized column: lat=Breite."),
]
DateOrder = Annotated[
    str | None,
    typer.Option("--date-order", metavar="dmy|mdy", help="How to parse dates such as 01/06/2018."),
]
Unit = Annotated[
    str | None,
    typer.Option(
        "--unit", metavar="m|cm|mm|ft", help="The water-level unit, if the file has none."
    ),
]


def parse_column_mappings(mappings: list[str] | None) -> dict[str, str]:
    return {name: alias for name, _, alias in (pair.partition("=") for pair in mappings or [])}


def inspect_ais(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="CSV, Parquet or NMEA; plain, gzipped or zipped."),
    ],
    timezone: Timezone = None,
    column: ColumnMappings = None,
    date_order: DateOrder = None,
    as_json: Json = False,
) -> None:
    """Summarize an AIS log, with the count of dropped records by reason."""
    from tidetune.maritime.ais import read_ais

    with track_stages() as on_progress:
        log = read_ais(
            files,
            timezone=timezone,
            columns=parse_column_mappings(column),
            date_order=date_order,
            on_progress=partial(on_progress, "Reading"),
        )
    headline = "{positions:,} positions of {vessels:,} vessels, from {start} to {end}"
    _show_summary(log.summarize(), headline, as_json)


def inspect_gauge(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="USGS RDB, NOAA CO-OPS or other CSV, of one gauge."),
    ],
    unit: Unit = None,
    timezone: Timezone = None,
    column: ColumnMappings = None,
    date_order: DateOrder = None,
    as_json: Json = False,
) -> None:
    """Summarize a water-level record, in meters and UTC."""
    from tidetune.maritime.sensors.gauge import read_gauge

    log = read_gauge(
        files,
        unit=unit,
        timezone=timezone,
        columns=parse_column_mappings(column),
        date_order=date_order,
    )
    headline = "{readings:,} readings of {min_m:.3f} to {max_m:.3f} m, from {start} to {end}"
    _show_summary(log.summarize(), headline, as_json)


def inspect_lidar(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="One scan: LAS, LAZ or PCD.")],
    height: Annotated[
        float | None,
        typer.Option(
            metavar="M", help="Scanner height above water. Default: above the lowest points."
        ),
    ] = None,
    timezone: Timezone = None,
    as_json: Json = False,
) -> None:
    """Summarize a scan: its points, those that each filter drops, and the ships detected."""
    from tidetune.maritime.sensors.scan_summary import summarize_scan

    summary = summarize_scan(file, height, timezone)
    _show_summary(summary, f"{{points:,}} points and {len(summary['ships'])} ships", as_json)
    if summary["ships"] and not as_json:
        print_line()
        console.print(
            build_table(summary["ships"][0], (ship.values() for ship in summary["ships"]))
        )


def _show_summary(summary: dict[str, Any], headline: str, as_json: bool) -> None:
    if as_json:
        print_json(summary)
        return
    print_line(headline.format(**summary))
    if summary["dropped"]:
        print_line()
        console.print(build_table(["Dropped", "Count"], summary["dropped"].items()))
    for note in summary["notes"]:
        print_line(note)
