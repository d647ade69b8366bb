"""The `tidetune` entry point: maps command names to functions and installs error handling."""

from collections.abc import Callable, Mapping
from typing import Any

import typer

from tidetune.cli.commands import (
    ablate,
    compare,
    config,
    dashboards,
    inference,
    jobs,
    record,
    report,
    results,
    search,
    searches,
)
from tidetune.cli.commands.data import inspect, maft, mfgcn, show
from tidetune.cli.errors import handle_cli_errors


def _build_group(summary: str, commands: Mapping[str, Callable[..., Any]]) -> typer.Typer:
    group = typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name, command in commands.items():
        if isinstance(command, typer.Typer):
            group.add_typer(command, name=name)
        else:
            group.command(name)(handle_cli_errors()(command))
    return group


_DATA_COMMANDS: dict[str, Callable[..., Any]] = {
    "generate": _build_group(
        "Generate a dataset.",
        {
            "maft": maft.generate_maft,
            "mfgcn": mfgcn.generate_mfgcn,
            "sensors": mfgcn.generate_sensors,
        },
    ),
    "import": _build_group(
        "Convert your own files into a dataset.",
        {"maft": maft.import_manifest, "mfgcn": mfgcn.import_logs},
    ),
    "inspect": _build_group(
        "Summarize the contents of a sensor file.",
        {
            "ais": inspect.inspect_ais,
            "gauge": inspect.inspect_gauge,
            "lidar": inspect.inspect_lidar,
        },
    ),
    "show": show.describe_dataset,
}

app = _build_group(
    "Hyperparameter search that tests its best trial against the baseline.",
    {
        "init": config.init_search_file,
        "check": config.check_search_file,
        "schema": config.print_schema,
        "search": search.start_search,
        "resume": search.resume_search,
        "list": searches.list_searches,
        "tag": searches.tag_search,
        "note": searches.annotate_search,
        "delete": searches.delete_searches,
        "trials": results.list_trials,
        "best": results.show_best_trial,
        "compare": compare.compare_trials,
        "download": results.download_checkpoint,
        "replay": results.replay_trial,
        "report": report.generate_report,
        "ui": report.serve_ui,
        "ablate": ablate.ablate_search,
        "export": inference.export_trial,
        "predict": inference.predict_dataset,
        "explain": inference.explain_sample,
        "watch": inference.watch_stream,
        "submit": jobs.submit_search,
        "status": jobs.show_status,
        "logs": jobs.show_logs,
        "stop": jobs.stop_search,
        "doctor": jobs.run_diagnostics,
        "dashboards": _build_group(
            "Set up the Grafana dashboards.",
            {
                "push": dashboards.deploy_dashboards,
                "export": dashboards.export_provisioning,
                "reader": dashboards.configure_reader,
            },
        ),
        "record": _build_group(
            "Copy a search's record to a database, Optuna, MLflow or TensorBoard.",
            {
                "copy": record.copy_record,
                "optuna": record.export_to_optuna,
                "mlflow": record.export_to_mlflow,
                "tensorboard": record.export_to_tensorboard,
            },
        ),
        "data": _build_group("Generate, import and inspect datasets.", _DATA_COMMANDS),
    },
)


def main() -> None:
    app(prog_name="tidetune")
