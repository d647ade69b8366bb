"""Commands that write or serve the HTML reports."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from tidetune.cli import options
from tidetune.cli.options import DbOption, StoreOption
from tidetune.cli.rendering.console import log_line, print_line


def generate_report(
    names: Annotated[
        list[str], typer.Argument(metavar="NAME...", help="One search, or several to compare.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", metavar="FILE", help="Default: NAME.html, or comparison.html for several."
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    store: StoreOption = None,
    db: DbOption = None,
) -> None:
    """Write one HTML file that opens offline: a search's results, or several compared."""
    from tidetune.api.report import report

    print_line(str(report(*names, out=out, overwrite=overwrite, store=store, db=db)))


def serve_ui(
    port: Annotated[
        int, typer.Option("--port", min=0, max=65535, help="The port. 0 chooses a free one.")
    ] = 8433,
    store: StoreOption = None,
    db: DbOption = None,
) -> None:
    """Serve live, read-only reports of all searches on 127.0.0.1, until Ctrl-C."""
    from tidetune.dashboards.ui.cached_repository import CachedRepository
    from tidetune.dashboards.ui.server import UiServer

    repository = CachedRepository(store, db)
    # This fills the cache, and fails here instead of in the browser if the store is unreachable.
    repository.list_summaries(on_error=lambda name, error: log_line(f"Skipping {name}: {error}"))
    with suppress(KeyboardInterrupt), UiServer(repository, port) as server:
        location = repository.redacted_url or repository.store.uri
        log_line(f"Serving the searches in {location}. Press Ctrl-C to stop.")
        print_line(server.url)
        server.serve_forever()
