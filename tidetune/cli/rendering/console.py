"""Console output: results go to standard output, progress to standard error."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from tidetune.core.utils.formatting import format_value
from tidetune.core.utils.text import escape_unprintable

# With markup=False, brackets in user-supplied names and errors are printed literally.
console = Console(markup=False, emoji=False, highlight=False)
progress_console = Console(markup=False, emoji=False, highlight=False, stderr=True)
for _console in (console, progress_console):
    if not _console.is_terminal:
        _console.width = 200  # a pipe has no width, so avoid wrapping at Rich's default


def _escape_text(text: str) -> str:
    return (
        escape_unprintable(text)
        .encode(console.encoding, "backslashreplace")
        .decode(console.encoding)
    )


def print_line(text: str = "") -> None:
    """Print `text` without wrapping, so that the paths and commands in it can be copied."""
    console.print(_escape_text(text), soft_wrap=True)


def log_line(text: str) -> None:
    with suppress(OSError):  # after SIGHUP, the terminal is closed
        progress_console.print(_escape_text(text), soft_wrap=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, default=lambda timestamp: timestamp.isoformat(), allow_nan=False))


def format_cell(value: Any) -> str:
    is_large = isinstance(value, float) and abs(value) >= 1000
    return f"{value:,.0f}" if is_large else _escape_text(format_value(value))


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def format_bytes(byte_count: float) -> str:
    from rich.filesize import decimal

    return decimal(round(byte_count))


def build_table(headers: Iterable[str], rows: Iterable[Iterable[Any]]) -> Table:
    rich_table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for header in headers:
        rich_table.add_column(_escape_text(header), overflow="fold")
    for row in rows:
        rich_table.add_row(*map(format_cell, row))
    return rich_table
