"""Compares a search file with its record, and applies or rejects each edit."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from tidetune.core.errors import InputError
from tidetune.core.rows import SearchRow, TrialRow
from tidetune.search_spaces.schema import SearchFile
from tidetune.search_spaces.values import is_same_value

_INCOMPARABLE_KEYS = ("model", "constraints", "objective", "baseline", "generate", "seed")
_SEEDS_IN_0_2_0 = 5


def flatten_keys(content: dict[str, Any]) -> dict[str, Any]:
    """Return each value by `key` or `section.key`. An enabled section itself maps to True."""
    values: dict[str, Any] = {}
    for key, value in content.items():
        if isinstance(value, dict):
            values |= {key: True} | {f"{key}.{name}": item for name, item in value.items()}
        else:
            values[key] = value
    return values


def get_written_values(spec: SearchFile, default_epochs: int) -> dict[str, Any]:
    """Return the flattened values of the unresolved `spec`, with defaults applied."""
    content = spec.model_dump(mode="json")
    content["budget"]["epochs"] = spec.budget.epochs or default_epochs
    if spec.sampler == "grid" and "stopping" not in spec.model_fields_set:
        content["stopping"] = None
    if "screen" not in spec.model_fields_set:
        content["screen"] = "automatic"
    return flatten_keys(content)


def infer_written_values(
    row: SearchRow, spec: SearchFile, current: dict[str, Any], log: Callable[[str], None]
) -> dict[str, Any]:
    """Infer the original values of the file `spec` for a 0.2.0 record, which stored only five."""
    written = {key: value for key, value in row.origin["written"].items() if value is not None}
    recorded = SearchFile.model_validate(row.spec | {"objective": {}} | written)
    if recorded.screen and spec.screen and not spec.screen.epochs:
        recorded.screen.epochs = None
    values = get_written_values(recorded, current["budget.epochs"])
    # The record cannot distinguish an edit of these keys from a command-line option.
    for key, option in (("budget.trials", "--trials"), ("data", "--data")):
        if current[key] not in (None, values[key]):
            log(
                f"{key} is {current[key]} in {row.origin['file']} and {values[key]} in the record, "
                f"which takes precedence. Pass {option} to change it."
            )
    unknown_keys = ["name", "budget.trials", "data"]
    if "screen" not in spec.model_fields_set:
        unknown_keys += [key for key in values if key.startswith("screen")]
    is_default = spec.confirm and "seeds" not in spec.confirm.model_fields_set
    if is_default and values.get("confirm.seeds") == _SEEDS_IN_0_2_0:
        unknown_keys.append("confirm.seeds")
    if len(spec.start_from) == len(recorded.start_from) and all(
        not isinstance(entry, dict) or entry.items() <= params.items()
        for entry, params in zip(spec.start_from, recorded.start_from, strict=True)
    ):
        unknown_keys.append("start_from")
    known_values = {key: value for key, value in values.items() if key not in unknown_keys}
    return known_values | {key: current[key] for key in unknown_keys if key in current}


def find_edits(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Return the new value of each flattened key that differs."""
    return {
        key: new.get(key)
        for key in old | new
        if old.get(key, ...) != new.get(key, ...)
        or (key.startswith(("space.", "baseline.")) and not is_same_value(old[key], new[key]))
    }


def check_edits(
    row: SearchRow,
    edits: dict[str, Any],
    trials: Sequence[TrialRow],
    has_confirmations: bool,
    narrowed_names: Collection[str],
) -> None:
    """Raise InputError if any of `edits` cannot be applied to the recorded search."""
    keys_by_cause: dict[str, list[str]] = {}
    if narrowed_names:
        rule = "a range or a list of choices can only be widened, under the same conditions"
        keys_by_cause[rule] = [f"space.{name}" for name in narrowed_names]
    for key, value in edits.items():
        if cause := _get_rejection_cause(row, key, value, trials, has_confirmations):
            keys_by_cause.setdefault(cause, []).append(key)
    if keys_by_cause:
        problems = " ".join(
            f"{', '.join(keys)} in {row.origin['file']} is not what was recorded, and {cause}."
            for cause, keys in keys_by_cause.items()
        )
        raise InputError(
            f"The search file of {row.name} has changed: {problems} Start a new search "
            f"(`start_from: {row.name}` begins at this one's best), or pass --as-recorded to "
            "ignore the file."
        )


def _get_rejection_cause(
    row: SearchRow, key: str, value: Any, trials: Sequence[TrialRow], has_confirmations: bool
) -> str | None:
    section = key.partition(".")[0]
    changes_data = key == "data" and not (
        value and (row.spec["data"] or "function" not in row.origin)
    )
    if key == "budget.epochs" and value < row.spec["budget"]["epochs"]:
        return "epochs can only be added"
    if section in _INCOMPARABLE_KEYS or key == "resources.processes" or changes_data:
        return "new trials would not be comparable with the recorded ones"
    if key == "name":
        return "a search cannot be renamed"
    if section in ("start_from", "screen"):
        return "it selects only the first trials of a search"
    if key == "sampler" and "grid" in (value, row.spec["sampler"]):
        return "a grid cannot be combined with sampled trials"
    if key in ("resources.cpus", "resources.gpus") and "latency_ms" in row.objectives:
        return "latency_ms would be measured on different resources"
    if key == "confirm":
        return "enabling or disabling confirmation changes which validation groups rank trials"
    if section == "confirm" and has_confirmations:
        return "a second verdict on the same groups would raise the false positive rate"
    if key == "confirm.finalists" and row.spec["confirm"] and value:
        has_evicted = any(trial.state == "completed" and not trial.checkpoint for trial in trials)
        if has_evicted and value > row.spec["confirm"]["finalists"]:
            return "the checkpoints of the additional finalists may have been deleted"
    return None
