"""Exports a recorded search as an Optuna study, for `optuna-dashboard`."""

from datetime import datetime

import optuna
from optuna.trial import TrialState

from tidetune.analysis.optuna_params import OPTUNA_STATES, convert_params
from tidetune.core.errors import InputError
from tidetune.storage.record.reader import Record
from tidetune.tuning.sampler import to_optuna_directions


def create_study_from_record(record: Record, storage_url: str | None = None) -> optuna.Study:
    """Trial numbers are preserved. States other than completed and pruned map to FAIL."""
    search, trials = record.get_search(), record.get_trials()
    try:
        study = optuna.create_study(
            storage=storage_url,
            study_name=search.name,
            directions=to_optuna_directions(search.objectives),
        )
    except optuna.exceptions.DuplicatedStudyError:
        raise InputError(f"That storage already has a study named {search.name}.") from None
    study.set_metric_names(list(search.objectives))
    curves: dict[int, dict[int, float]] = {}
    for epoch in record.get_epochs() if len(search.objectives) == 1 else ():
        curves.setdefault(epoch.trial, {})[epoch.epoch] = epoch.score
    space, trial_params = convert_params(search, trials)
    for row, params in zip(trials, trial_params, strict=True):
        has_score = row.state in OPTUNA_STATES
        trial = optuna.trial.create_trial(
            state=OPTUNA_STATES.get(row.state, TrialState.FAIL),
            values=[row.metrics[name] for name in search.objectives] if has_score else None,
            params=params,
            distributions=space,
            intermediate_values=curves.get(row.number),
            user_attrs={"state": row.state, "checkpoint": row.checkpoint, "error": row.error},
        )
        trial.datetime_start = datetime.fromtimestamp(row.started_at)
        trial.datetime_complete = datetime.fromtimestamp(row.finished_at or row.started_at)
        study.add_trial(trial)
    return study
