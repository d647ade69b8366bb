"""A search's trials and epochs as flat tables, for CSV and pandas."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tidetune.core.errors import InputError
from tidetune.core.utils.optional_imports import import_optional
from tidetune.storage.record.reader import Record

if TYPE_CHECKING:
    import pandas as pd

_TRIAL_FIELDS = ("number", "state", "score", "best_epoch", "epochs", "seconds", "seed", "pareto")
_EPOCH_FIELDS = ("trial", "epoch", "score", "seconds", "wait_seconds", "samples_per_second")

Columns = dict[str, list[Any]]


def build_trial_columns(record: Record) -> Columns:
    trials = record.get_trials()
    rows = list(map(vars, trials))
    return (
        _select_fields(rows, _TRIAL_FIELDS)
        | _expand_mappings("params", [trial.params for trial in trials])
        | _expand_mappings("metrics", [trial.metrics for trial in trials])
        | _select_fields(rows, ("checkpoint", "error"))
        | _expand_mappings("test", [(trial.test or {}).get("metrics") for trial in trials])
        | _expand_mappings("pruning", [trial.pruning for trial in trials])
    )


def build_dataframe(record: Record, table: str) -> pd.DataFrame:
    pandas = import_optional("pandas", "pandas", "`to_dataframe`")
    if table == "trials":
        columns = build_trial_columns(record)
    elif table == "epochs":
        epochs = record.get_epochs()
        columns = _select_fields(list(map(vars, epochs)), _EPOCH_FIELDS)
        columns |= _expand_mappings("metrics", [epoch.metrics for epoch in epochs])
    else:
        raise InputError(f'There is no table {table!r}. Use "trials" or "epochs".')
    return pandas.DataFrame(
        {name: pandas.Series(values, dtype=_get_dtype(values)) for name, values in columns.items()}
    )


def _get_dtype(values: Sequence[Any]) -> str | None:
    """pandas would convert integers with a missing value to floats."""
    types = set(map(type, values))
    return "Int64" if types == {int, type(None)} else None


def _select_fields(rows: Sequence[Mapping[str, Any]], names: Sequence[str]) -> Columns:
    return {name: [row[name] for row in rows] for name in names}


def _expand_mappings(prefix: str, mappings: Sequence[Mapping[str, Any] | None]) -> Columns:
    names = dict.fromkeys(name for mapping in mappings for name in mapping or ())
    return {f"{prefix}.{name}": [(row or {}).get(name) for row in mappings] for name in names}
