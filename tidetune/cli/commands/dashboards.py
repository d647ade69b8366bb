"""`tidetune dashboards`: install the dashboards in Grafana."""

from pathlib import Path
from typing import Annotated

import typer

from tidetune.cli.options import DbOption, Overwrite
from tidetune.cli.rendering.console import log_line, print_line


def deploy_dashboards(
    url: Annotated[
        str, typer.Option("--url", metavar="URL", envvar="GRAFANA_URL", help="Grafana's address.")
    ],
    db: DbOption = None,
    db_address: Annotated[
        str | None,
        typer.Option(
            "--db-address",
            metavar="HOST:PORT",
            help="The database's address as seen from Grafana, if it differs from --db.",
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Also replace what was edited in Grafana.")
    ] = False,
) -> None:
    """Create or update the Grafana folder, data source and dashboards, using GRAFANA_TOKEN.

    Keeps what was edited in Grafana. Sets up a read-only role as `tidetune dashboards reader` does.
    """
    from tidetune.dashboards.grafana.push import push_dashboards

    urls = push_dashboards(url, db, db_address, warn=log_line, overwrite=overwrite)
    for title, dashboard_url in urls.items():
        print_line(f"{title}: {dashboard_url}")


def export_provisioning(
    output_directory: Annotated[Path, typer.Argument(metavar="DIR", help="The output directory.")],
    mounted_at: Annotated[
        str, typer.Option("--mounted-at", metavar="PATH", help="The path of DIR in Grafana.")
    ] = "/etc/grafana/provisioning",
    overwrite: Overwrite = False,
) -> None:
    """Write the dashboards and the data source as Grafana provisioning files."""
    from tidetune.dashboards.grafana.provisioning import ENVIRONMENT_VARIABLES, export_dashboards

    for path in export_dashboards(output_directory, mounted_at, overwrite):
        print_line(str(path))
    log_line(f"Grafana reads {', '.join(ENVIRONMENT_VARIABLES)} from its environment.")


def configure_reader(db: DbOption = None) -> None:
    """Set up Grafana's database role, with the password in TIDETUNE_READER_PASSWORD.

    The role is granted only the reporting views. No other role's privileges change. A warning lists
    any privilege that it inherits from PUBLIC.
    """
    from tidetune.dashboards.grafana.datasource import set_up_reader

    print_line(f"The role {set_up_reader(db, warn=log_line)} can read the reporting views.")
