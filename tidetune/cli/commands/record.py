"""`tidetune record`: copy a search's record to another database or tool."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from tidetune.cli.options import DbOption, Json, Name, Overwrite, StoreOption
from tidetune.cli.rendering.console import print_json, print_line

Target = Annotated[
    str,
    typer.Option("--to", metavar="URL", help="postgresql://user@host/database or sqlite:///path."),
]


def copy_record(
    name: Name,
    to: Target,
    overwrite: Overwrite = False,
    store: StoreOption = None,
    db: DbOption = None,
) -> None:
    """Copy a finished search to another database, such as the one that Grafana queries."""
    import os

    from tidetune.dashboards.urls import get_dashboard_url
    from tidetune.storage.record.repository import RecordRepository
    from tidetune.storage.record.transfer import copy_search

    target_record = copy_search(RecordRepository(store, db).open(name), to, overwrite)
    trial_count = sum(target_record.count_trials_by_state().values())
    print_line(f"Copied {name}, with {trial_count:,} trials, to {target_record.database.label}.")
    if grafana_url := os.environ.get("GRAFANA_URL"):
        print_line(f"Dashboard: {get_dashboard_url(grafana_url, name)}")


def export_to_optuna(
    name: Name, to: Target, store: StoreOption = None, db: DbOption = None
) -> None:
    """Export a search as an Optuna study, for optuna-dashboard."""
    from tidetune.integrations.optuna_study import create_study_from_record
    from tidetune.storage.record.database import redact_url
    from tidetune.storage.record.repository import RecordRepository
    from tidetune.storage.record.transfer import check_database_url

    record, url = RecordRepository(store, db).open(name), check_database_url(to)
    study = create_study_from_record(record, url.render_as_string(hide_password=False))
    print_line(f"Wrote {len(study.trials):,} trials. Open them with:")
    print_line(f"optuna-dashboard {redact_url(url)}")


def export_to_mlflow(
    name: Name,
    to: Annotated[
        str | None,
        typer.Option(
            "--to",
            metavar="URI",
            help="A tracking server or sqlite:///mlflow.db. Default: $MLFLOW_TRACKING_URI.",
        ),
    ] = None,
    experiment: Annotated[
        str | None, typer.Option("--experiment", help="Default: the search's name.")
    ] = None,
    store: StoreOption = None,
    db: DbOption = None,
    as_json: Json = False,
) -> None:
    """Export a search to MLflow, with a run for each trial. Repeat it to update them."""
    from tidetune.api.results import results
    from tidetune.cli.rendering.progress import track_stages

    with track_stages() as on_progress:
        reader = results(name, store=store, db=db)
        result = reader.to_mlflow(to, experiment=experiment, on_progress=on_progress)
    if as_json:
        print_json(result)
        return
    print_line(
        f"The experiment {result['experiment']} at {result['tracking_uri']} has all "
        f"{result['trial_count']:,} trials of {name}: "
        f"{result['written_count']:,} were new or changed."
    )


def export_to_tensorboard(
    name: Name,
    to: Annotated[
        str, typer.Option("--to", metavar="DIRECTORY", help="Runs go in DIRECTORY/NAME.")
    ],
    store: StoreOption = None,
    db: DbOption = None,
    as_json: Json = False,
) -> None:
    """Export a search's curves and hyperparameters to TensorBoard. Repeat it to update them."""
    from tidetune.api.results import results

    result = results(name, store=store, db=db).to_tensorboard(to)
    if as_json:
        print_json(result)
        return
    print_line(f"Wrote {result['trial_count']:,} trials to {result['directory']}. Open them with:")
    print_line(f"tensorboard --logdir {shlex.quote(str(Path(result['directory']).parent))}")
