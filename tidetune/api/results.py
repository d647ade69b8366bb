"""Search results as built-in Python types. torch is imported only to load a model."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tidetune.api.checkpoints import download_checkpoint, require_task
from tidetune.api.records.listing import summary_to_dict, to_iso_time
from tidetune.api.records.selection import get_best_number, select_trial
from tidetune.core.errors import InputError
from tidetune.core.rows import TrialRow
from tidetune.core.utils.progress import ProgressCallback, ignore_progress
from tidetune.storage.record.annotations import update_annotations
from tidetune.storage.record.reader import Record
from tidetune.storage.record.repository import RecordRepository, get_report_key
from tidetune.storage.record.summaries import SearchSummary
from tidetune.storage.record.writer import to_json_value

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

    from tidetune.core.task_loader import Model


def results(name: str, *, store: str | Path | None = None, db: str | None = None) -> Results:
    """Open the results of the finished or running search `name`."""
    return Results(RecordRepository(store, db), name)


def _trial_to_dict(trial: TrialRow) -> dict[str, Any]:
    """Omit the large `details` and `test` fields, which `best` and the report include."""
    values = {name: value for name, value in vars(trial).items() if name not in ("details", "test")}
    return values | {name: to_iso_time(values[name]) for name in ("started_at", "finished_at")}


def summarize_search(record: Record) -> dict[str, Any]:
    return summary_to_dict(record.get_summary())


class Results:
    def __init__(self, repository: RecordRepository, name: str) -> None:
        self.records, self.name = repository, name
        self.record = repository.open(name)

    def __repr__(self) -> str:
        return f"<Results of search {self.name!r}>"

    def _repr_html_(self) -> str:
        from tidetune.api.records.notebook import render_search_html

        return render_search_html(self.record)

    @property
    def report_uri(self) -> str:
        return f"{self.records.with_search_store(self.name).store.uri}/{get_report_key(self.name)}"

    def summary(self) -> dict[str, Any]:
        return summarize_search(self.record)

    def trials(self, ranked: bool = False) -> list[dict[str, Any]]:
        """Return one row per trial, ordered by number, or best first if `ranked`."""
        return list(map(_trial_to_dict, self.record.get_trials(ranked)))

    def get_screened_candidates(self) -> list[dict[str, Any]]:
        """Return the candidates (not trials) that were screened on shared encoders, best first."""
        return self.record.get_search().screened

    def curve(self, number: int) -> list[dict[str, Any]]:
        """Return the validation metrics of trial `number` for each epoch."""
        self._get_trial(number)
        return [{"epoch": row.epoch, **row.metrics} for row in self.record.get_epochs([number])]

    def best(self) -> dict[str, Any]:
        """Return the best trial with the baseline, the confirmation verdict and provenance."""
        search, trials = self.record.get_search(), self.record.get_trials()
        best = get_best_number(search)

        def add_test_scores(trial: TrialRow) -> dict[str, Any]:
            test = trial.test or {}
            return _trial_to_dict(trial) | {
                "test": test.get("metrics", {}),
                "test_intervals": test.get("intervals", {}),
                "test_details": test.get("details", {}),
            }

        fields = (
            "metric",
            "objectives",
            "searched",
            "verdict",
            "confirmation",
            "importances",
            "effects",
        )
        provenance = ("data", "fingerprint", "versions", "spec")
        baseline = search.baseline_number
        return add_test_scores(trials[best]) | {
            "baseline": None if baseline is None else add_test_scores(trials[baseline]),
            "pareto": [_trial_to_dict(trial) for trial in trials if trial.pareto],
            "search": {"name": search.name, "state": search.state}
            | {name: getattr(search, name) for name in provenance}
            | {"code_changes": search.origin.get("code_changes", [])},
            **{name: getattr(search, name) for name in fields},
        }

    def compare(self, numbers: Sequence[int]) -> dict[str, Any]:
        """Return the params, metrics and outcomes that differ among the trials in `numbers`."""
        from tidetune.api.records.comparison import compare_selections

        return compare_selections([(self.record, number) for number in numbers])

    def report(self, out: str | Path | None = None, *, overwrite: bool = False) -> Path:
        """Write the HTML report to `out` (default: NAME.html), and return its path."""
        from tidetune.api.report import report

        db = self.records.url.render_as_string(hide_password=False) if self.records.url else None
        return report(self.name, out=out, overwrite=overwrite, store=self.records.store.uri, db=db)

    def to_dataframe(self, table: str = "trials") -> pd.DataFrame:
        """Return one row for each trial or, if `table` is "epochs", for each epoch of each."""
        from tidetune.api.records.flat_tables import build_dataframe

        return build_dataframe(self.record, table)

    def to_mlflow(
        self,
        tracking_uri: str | None = None,
        *,
        experiment: str | None = None,
        on_progress: ProgressCallback = ignore_progress,
    ) -> dict[str, Any]:
        """Log the search as an MLflow run with a child run for each trial, or update those runs.

        The defaults are $MLFLOW_TRACKING_URI, and an experiment with the search's name.
        """
        from tidetune.integrations.mlflow_runs import export_to_mlflow

        return export_to_mlflow(self.record, tracking_uri, experiment, on_progress)

    def to_tensorboard(self, log_directory: str | Path) -> dict[str, Any]:
        """Write a TensorBoard run for each trial to `log_directory`, replacing earlier ones."""
        from tidetune.integrations.tensorboard_events import export_to_tensorboard

        return export_to_tensorboard(self.record, log_directory)

    def add_tags(self, *tags: str) -> list[str]:
        """Add `tags`, also while the search runs, and return all of its tags."""
        return self._annotate(added_tags=tags).tags

    def remove_tags(self, *tags: str) -> list[str]:
        """Remove those of `tags` that the search has, and return the remaining ones."""
        return self._annotate(removed_tags=tags).tags

    def set_note(self, note: str | None) -> None:
        """Replace the search's note. None or an empty string clears it."""
        self._annotate(note=note or "")

    def load(self, number: int | None = None, model: type | None = None) -> nn.Module:
        """Load the checkpoint of trial `number` (default: the best) on the CPU, in eval mode."""
        require_task(self.record.get_search(), "load")
        from tidetune.api.replay import load_model

        return load_model(self.records, self.name, self._get_trial(number), model)

    def score(
        self, number: int | None = None, split: str = "validation", model: type | None = None
    ) -> dict[str, float]:
        """Score a checkpoint on `split`: "test", or the "validation" groups used for ranking."""
        require_task(self.record.get_search(), "score")
        from tidetune.api.replay import score_checkpoint

        return score_checkpoint(self.records, self.name, self._get_trial(number), split, model)

    def download_checkpoint(self, out: str | Path, number: int | None = None) -> Path:
        """Copy the verified files of trial `number` (default: the best) to the directory `out`,
        which must be new or empty, and return it."""
        return download_checkpoint(self.records, self.name, self._get_trial(number), out)

    def replay(
        self, number: int, *, restore: bool = False, model: Model | None = None
    ) -> dict[str, Any]:
        """Retrain trial `number` without Ray. `restore` rewrites its checkpoint."""
        search, trial = self.record.get_search(), self._get_trial(number)
        if trial.score is None:
            raise InputError(f"Trial {trial.number} is {trial.state}, and has no score to replay.")
        if "function" in search.origin:
            from tidetune.api.function_runs import replay_function as replay_trial
        else:
            from tidetune.api.replay import replay_task as replay_trial
        metrics = replay_trial(self.records, self.name, trial, restore, model)
        return {
            "number": trial.number,
            "recorded": trial.score,
            "score": metrics[search.metric],
            "same": metrics[search.metric] == trial.score,
            "metrics": to_json_value(metrics),
        }

    def export(
        self,
        out: str | Path,
        *,
        number: int | None = None,
        refit: bool = False,
        onnx: bool = False,
        overwrite: bool = False,
        model: type | None = None,
        on_progress: ProgressCallback = ignore_progress,
    ) -> dict[str, Any]:
        """Export trial `number` (default: the best) to the directory `out`, for `tidetune.load`."""
        require_task(self.record.get_search(), "export")
        from tidetune.api.export import export_trial

        return export_trial(
            self.records,
            self.name,
            self._get_trial(number),
            out,
            refit,
            onnx,
            overwrite,
            model,
            on_progress,
        )

    def _get_trial(self, number: int | None) -> TrialRow:
        return select_trial(self.record, "best" if number is None else number)

    def _annotate(self, **changes: Any) -> SearchSummary:
        update_annotations(self.records, self.name, **changes)
        self.record = self.records.open(self.name)  # a record from S3 is a snapshot
        return self.record.get_summary()
