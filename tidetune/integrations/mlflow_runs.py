"""Exports a recorded search as an MLflow run, with a child run for each trial."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy.exc import SQLAlchemyError

from tidetune.core.errors import InputError, StorageError
from tidetune.core.utils.optional_imports import import_optional
from tidetune.core.utils.progress import ProgressCallback
from tidetune.core.utils.text import sanitize_message
from tidetune.integrations.tracked_runs import TrackedRun, build_tracked_runs, to_markdown_literal
from tidetune.storage.record.database import parse_url
from tidetune.storage.record.reader import Record
from tidetune.storage.record.transfer import check_database_url
from tidetune.storage.stores import LocalStore, check_writable

_ENVIRONMENT_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # With MLflow's 7 retries, a wrong address fails only after 4 minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
}
_STATUS_BY_STATE = {
    **dict.fromkeys(("completed", "succeeded"), "FINISHED"),
    **dict.fromkeys(("diverged", "failed"), "FAILED"),
    **dict.fromkeys(("pruned", "stopped", "interrupted"), "KILLED"),
}
_SEARCH_ID_TAG, _TRIAL_TAG, _DIGEST_TAG = "tidetune.search_id", "tidetune.trial", "tidetune.digest"
_DESCRIPTION_TAG = "mlflow.note.content"
_MAX_KEY_LENGTH, _MAX_VALUE_LENGTH = 200, 5000
_PASSWORD = re.compile(r"(?<=://)([^/:@\s]*):\S*@|(?<=password=)[^&\s]*")


def export_to_mlflow(
    record: Record, tracking_uri: str | None, experiment: str | None, on_progress: ProgressCallback
) -> dict[str, Any]:
    """Create the search's runs in `experiment`, and replace those that have changed since."""
    tracking_uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI", "")
    if not re.match(r"\w[\w+.-]*://|databricks$", tracking_uri):
        raise InputError(
            "Give MLflow's tracking URI, such as http://127.0.0.1:5000 or sqlite:///mlflow.db, "
            "with --to or in MLFLOW_TRACKING_URI."
        )
    search, runs = build_tracked_runs(record)
    # A deleted search's name can be reused, and a copied record is the same search.
    search_id = _compute_digest([search.name, search.created_at])
    experiment, written_count = experiment or search.name, 0
    with _open_client(tracking_uri) as client:
        exporter = _RunExporter(client, experiment, search.name, search_id)
        parent_id, _ = exporter.sync_run(runs[0], parent_id=None)
        for index, run in enumerate(runs[1:], start=1):
            written_count += exporter.sync_run(run, parent_id)[1]
            on_progress("Exporting trials to MLflow", index, len(runs) - 1)
    return {
        "tracking_uri": _redact_passwords(tracking_uri),
        "experiment": experiment,
        "experiment_id": exporter.experiment_id,
        "run_id": parent_id,
        "trial_count": len(runs) - 1,
        "written_count": written_count,
    }


@contextmanager
def _open_client(tracking_uri: str) -> Iterator[Any]:
    """MLflow reads its options from the environment, on import and for each request."""
    added = {name: value for name, value in _ENVIRONMENT_DEFAULTS.items() if name not in os.environ}
    os.environ.update(added)
    try:
        mlflow = import_optional("mlflow", "mlflow", "Exporting to MLflow")
        if tracking_uri.startswith(("sqlite:", "postgresql:")):
            _check_database(tracking_uri)
        try:
            yield mlflow.MlflowClient(tracking_uri)
        except (mlflow.MlflowException, SQLAlchemyError, ImportError, OSError) as error:
            is_refusal = isinstance(error, ImportError) or (
                isinstance(error, mlflow.MlflowException) and error.get_http_status_code() < 500
            )
            message = f"Cannot export to MLflow at {tracking_uri}: {error}"
            raise (InputError if is_refusal else StorageError)(
                sanitize_message(_redact_passwords(message), max_length=800)
            ) from None
    finally:
        for name in added:
            del os.environ[name]


def _check_database(url: str) -> None:
    """MLflow would retry a database that it cannot open for 100 s."""
    if (parsed := parse_url(url)).drivername == "sqlite":
        path = Path(str(parsed.database))
        if path.is_dir():
            raise InputError(f"{path} is a directory. Name MLflow's database file.")
        check_writable(LocalStore(path.parent))
    else:
        check_database_url(url)


class _RunExporter:
    def __init__(self, client: Any, experiment: str, search_name: str, search_id: str) -> None:
        self._client, self._search_name, self._search_id = client, search_name, search_id
        existing = client.get_experiment_by_name(experiment)
        if existing and existing.lifecycle_stage == "deleted":
            raise InputError(
                f"The MLflow experiment {experiment} is deleted. Restore it, or choose another "
                "with --experiment."
            )
        self.experiment_id = (
            existing.experiment_id if existing else client.create_experiment(experiment)
        )
        self._stored_runs = {run.data.tags.get(_TRIAL_TAG): run for run in self._iter_stored_runs()}

    def sync_run(self, run: TrackedRun, parent_id: str | None) -> tuple[str, bool]:
        """Return the ID of the MLflow run that matches `run`, and whether it had to be written."""
        from mlflow.entities import RunTag

        tags = self._build_tags(run, parent_id)
        digest = _compute_digest([run.state, run.finished_at, run.params, run.points])
        stored = self._stored_runs.get(tags.get(_TRIAL_TAG))
        if stored and stored.data.tags.get(_DIGEST_TAG) == digest:
            changes = [RunTag(*item) for item in _diff_tags(stored.data.tags, tags).items()]
            if changes:
                self._client.log_batch(stored.info.run_id, tags=changes, synchronous=True)
            return stored.info.run_id, False
        if stored:  # MLflow can neither change a param nor remove a metric
            self._client.delete_run(stored.info.run_id)
        run_id = self._create_run(run, {key: value for key, value in tags.items() if value})
        # Written last, so that the next export replaces a run that an interruption left incomplete.
        self._client.set_tag(run_id, _DIGEST_TAG, digest, synchronous=True)
        return run_id, True

    def _create_run(self, run: TrackedRun, tags: dict[str, str]) -> str:
        from mlflow.entities import Metric, Param

        name = self._search_name + ("" if run.trial is None else f":{run.trial}")
        start_time = _to_milliseconds(run.started_at)
        run_id = self._client.create_run(self.experiment_id, start_time, tags, name).info.run_id
        metrics = [
            Metric(_to_key(key), value, _to_milliseconds(timestamp), step)
            for step, timestamp, values in run.points
            for key, value in values.items()
        ]
        params = [Param(_to_key(key), _to_text(value)) for key, value in run.params.items()]
        self._client.log_batch(run_id, metrics, params, synchronous=True)
        if status := _STATUS_BY_STATE.get(run.state):
            end_time = _to_milliseconds(run.finished_at or run.started_at)
            self._client.set_terminated(run_id, status, end_time)
        return run_id

    def _build_tags(self, run: TrackedRun, parent_id: str | None) -> dict[str, str]:
        tags = {f"tidetune.{name}": text for name, text in run.properties.items()}
        tags |= {_SEARCH_ID_TAG: self._search_id, "tidetune.search": self._search_name}
        if parent_id:
            tags |= {_TRIAL_TAG: str(run.trial), "mlflow.parentRunId": parent_id}
        else:
            tags[_DESCRIPTION_TAG] = to_markdown_literal(run.properties["note"])
        return {key: text[:_MAX_VALUE_LENGTH] for key, text in tags.items()}

    def _iter_stored_runs(self) -> Iterator[Any]:
        condition, token = f"tags.`{_SEARCH_ID_TAG}` = '{self._search_id}'", None
        while True:
            page = self._client.search_runs([self.experiment_id], condition, page_token=token)
            yield from page
            if not (token := page.token):
                return


def _diff_tags(stored_tags: dict[str, str], tags: dict[str, str]) -> dict[str, str]:
    changes = {key: value for key, value in tags.items() if stored_tags.get(key, "") != value}
    if "tidetune.note" not in changes:  # keep a description that was edited in MLflow
        changes.pop(_DESCRIPTION_TAG, None)
    return changes


def _to_key(name: str) -> str:
    """Replace what MLflow forbids in a key. A digest keeps different names distinct."""
    parts = (re.sub(r"[^\w.\- ]|^\.|^$", "_", part) for part in name.split("/"))
    key = "/".join(parts)[:_MAX_KEY_LENGTH]
    return key if key == name else f"{key}-{_compute_digest(name)[:6]}"


def _to_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text[:_MAX_VALUE_LENGTH]


def _to_milliseconds(seconds: float) -> int:
    return round(1000 * seconds)


def _compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _redact_passwords(text: str) -> str:
    return _PASSWORD.sub(lambda match: "***" if match[1] is None else f"{match[1]}:***@", text)
