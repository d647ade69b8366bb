"""Represents recorded trials as Optuna parameters and distributions."""

import json
from collections.abc import Sequence
from typing import Any

from optuna import distributions
from optuna.trial import TrialState

from tidetune.core.rows import SearchRow, TrialRow
from tidetune.search_spaces.values import get_value_key

OPTUNA_STATES = {"completed": TrialState.COMPLETE, "pruned": TrialState.PRUNED}


def convert_params(
    search: SearchRow, trials: Sequence[TrialRow]
) -> tuple[dict[str, distributions.BaseDistribution], list[dict[str, Any]]]:
    """Return distributions inferred from `trials`, and the parameters of each trial.

    Optuna takes only scalars, and treats 1, 1.0 and True as one value. A hyperparameter that has
    lists, mappings or such equal values is therefore represented as JSON text.
    """
    space: dict[str, distributions.BaseDistribution] = {}
    params: list[dict[str, Any]] = [{} for _ in trials]
    for name in search.searched if trials else ():
        column = [row.params[name] for row in trials]
        has_collection = any(isinstance(value, list | dict) for value in column)
        if has_collection or len(set(column)) < len(set(map(get_value_key, column))):
            column = [json.dumps(value, sort_keys=True) for value in column]
        space[name] = _infer_distribution(list(dict.fromkeys(column)), search.spec["space"][name])
        for trial_params, value in zip(params, column, strict=True):
            trial_params[name] = value
    return space, params


def _infer_distribution(values: list[Any], entry: Any) -> distributions.BaseDistribution:
    """`values` may be outside `entry`, the hyperparameter's entry of `space`."""
    types = set(map(type, values))
    if not types <= {int, float}:
        return distributions.CategoricalDistribution(values)
    branches = entry if isinstance(entry, list) else [entry]
    log = min(values) > 0 and any(isinstance(item, dict) and item.get("log") for item in branches)
    numeric = distributions.IntDistribution if types == {int} else distributions.FloatDistribution
    return numeric(min(values), max(values), log=log)
