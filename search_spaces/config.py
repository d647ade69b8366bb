"""The search configuration: a search file validated against its task, with defaults applied."""

import random
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from pydantic import ValidationError

from tidetune.core.objectives import Objectives
from tidetune.core.rows import BASELINE_TRIAL, SearchRow
from tidetune.core.splits import SPLIT_PARTS
from tidetune.core.task_loader import TaskSource
from tidetune.search_spaces.distributions import Distribution, Range
from tidetune.search_spaces.document import Document, ErrorCollector
from tidetune.search_spaces.errors import ConfigValidationError, KeyPath, format_suggestion
from tidetune.search_spaces.expressions import Expression
from tidetune.search_spaces.hyperparameters import HyperparameterSpec, TaskSpec
from tidetune.search_spaces.schema import (
    SECTIONS,
    Resources,
    Screen,
    SearchFile,
    convert_validation_error,
)
from tidetune.search_spaces.space import MAX_GRID, Params, SearchSpace, get_params_key
from tidetune.search_spaces.space_parser import parse_space
from tidetune.search_spaces.values import Value, copy_value, is_same_value

DEFAULT_TRIALS = 32
_PROBE_COUNT = 200


@dataclass(frozen=True)
class SearchConfig:
    spec: SearchFile
    """Resolving this again gives the same configuration, so the record stores it."""
    name: str
    trials: int
    epochs: int
    space: SearchSpace
    baseline: Params | None
    """None if a training function has none. Trial 0 is then sampled like any other."""
    initial_params: list[Params]
    task: TaskSource
    origin: dict[str, Any]
    """Where the spec came from, as in `SearchRow.origin`."""
    hyperparameters: Mapping[str, HyperparameterSpec]

    @property
    def objectives(self) -> Objectives:
        return Objectives(self.spec.objective)

    @property
    def is_function(self) -> bool:
        return "function" in self.origin

    @property
    def scores_held_out_groups(self) -> bool:
        return not self.is_function or self.origin["function"]["has_evaluator"]

    @property
    def baseline_number(self) -> int | None:
        return None if self.baseline is None else BASELINE_TRIAL

    @property
    def rank_parts(self) -> tuple[str, ...]:
        """The dataset parts that rank trials: all of validation, unless half confirms them."""
        is_halved = self.spec.confirm and self.scores_held_out_groups
        return ("rank",) if is_halved else SPLIT_PARTS["validation"]

    @property
    def searched_names(self) -> list[str]:
        """The hyperparameters that can differ between trials, in file order."""
        distributions, conditions = self.space.distributions, self.space.conditions
        return [
            name for name in self.spec.space if distributions[name].size > 1 or name in conditions
        ]

    def get_baseline(self) -> Params:
        """Return the baseline of a task, which always has one."""
        assert self.baseline is not None
        return self.baseline

    def get_trial_epochs(self, number: int) -> int:
        """Return the length of trial `number`'s schedule: less than `epochs` if some were added."""
        extensions = self.origin.get("epoch_extensions", ())
        return next(
            (entry["epochs"] for entry in extensions if number in entry["trials"]), self.epochs
        )

    def is_prunable(self, number: int) -> bool:
        """The baseline, and a trial that repeats a top one with added epochs, always finish."""
        extensions = self.origin.get("epoch_extensions", ())
        repeats = (repeat["trial"] for entry in extensions for repeat in entry["repeats"])
        return number != self.baseline_number and number not in repeats

    def to_row(self, store: str) -> SearchRow:
        metric = self.objectives.primary
        return SearchRow(
            name=self.name,
            model=self.spec.model,
            spec=self.spec.model_dump(mode="json"),
            origin=self.origin,
            store=store,
            metric=metric,
            direction=self.spec.objective[metric],
            objectives=dict(self.spec.objective),
            searched=self.searched_names,
            budget=self.trials,
        )

    def get_resume_columns(self) -> dict[str, Any]:
        """Return the columns to update on resume. The verdict is reset, to be recomputed."""
        reset_columns = {"verdict": "unconfirmed", "confirmation": None}
        spec = self.spec.model_dump(mode="json")
        columns = {"spec": spec, "origin": self.origin, "searched": self.searched_names}
        return columns | {"budget": self.trials, **reset_columns}


def parse_spec(document: Document) -> SearchFile:
    """Validate `document` against the task-independent schema."""
    for key, section in SECTIONS.items():
        document.normalize_keys((key,), section.model_fields)
    try:
        return SearchFile.model_validate(document.content)
    except ValidationError as error:
        raise document.build_error(convert_validation_error(error)) from None


def resolve_config(
    document: Document,
    task: TaskSpec,
    source: TaskSource,
    origin: dict[str, Any],
    get_best_params: Callable[[str], Params] | None = None,
) -> SearchConfig:
    """`get_best_params` returns an earlier search's best params, or raises LookupError."""
    document.normalize_keys(("objective",), task.metrics)
    for key in ("space", "baseline"):
        document.normalize_keys((key,), task.hyperparameters)
    spec = parse_spec(document)
    errors = ErrorCollector(document)
    if spec.name in spec.warm_start:
        with errors.collect_error():
            raise ConfigValidationError(("warm_start",), f"{spec.name} is this search. Remove it.")
    for metric in spec.objective:
        with errors.collect_error():
            if metric not in task.metrics:
                hint = format_suggestion(metric, task.metrics)
                raise ConfigValidationError(("objective", metric), f"unknown metric. {hint}")
    space = parse_space(spec, task, errors)
    initial_params = []
    for index, entry in enumerate(spec.start_from):
        with errors.collect_error():
            initial_params.append(
                _parse_initial_params(entry, ("start_from", index), space, task, get_best_params)
            )
    with errors.collect_error():
        _check_resources(spec.resources, task)
    with errors.collect_error():
        parse_baseline = _parse_function_baseline if task.is_function else _parse_baseline
        baseline = parse_baseline(spec, space, task)
        trials = _count_trials(spec, space, baseline)
        spec.screen = _resolve_screening(spec, space, task, baseline, trials)
    errors.raise_errors()

    stem = (
        document.path.stem
        if document.path
        else spec.model.rpartition(":")[2].rpartition("<locals>.")[2]
    )
    spec.name = spec.name or re.sub(r"[^A-Za-z0-9._-]+", "-", stem).strip("._-")[:64] or "search"
    epochs = spec.budget.epochs or task.epochs
    spec.budget = spec.budget.model_copy(update={"trials": trials, "epochs": epochs})
    spec.objective = spec.objective or dict([next(iter(task.metrics.items()))])  # type: ignore[list-item]
    spec.start_from = list(initial_params)
    spec.baseline = None if baseline is None else spec.baseline
    if spec.screen:
        spec.screen.epochs = spec.screen.epochs or epochs
    if spec.sampler == "grid" and "stopping" not in spec.model_fields_set:
        spec.stopping = None  # do not prune: a grid's result table needs every cell
    return SearchConfig(
        spec,
        spec.name,
        trials,
        epochs,
        space,
        baseline,
        initial_params,
        source,
        origin,
        task.hyperparameters,
    )


def _validate_params(requested: Mapping[str, Any], task: TaskSpec, path: KeyPath) -> Params:
    return {
        name: task.get_hyperparameter(name, (*path, name)).validate_value(value, (*path, name))
        for name, value in requested.items()
    }


def _check_resources(resources: Resources, task: TaskSpec) -> None:
    gpus, processes = resources.gpus or 0, resources.processes
    key, problem = "gpus", None
    if not task.is_function and max(gpus, processes) > 1:
        key = "processes" if processes > 1 else key
        problem = "a task trains in one process, on at most 1 GPU. Use a training function."
    elif gpus > 1 and gpus % 1:
        problem = "give a fraction of one GPU, or an integer."
    elif processes > 1 and gpus not in (0, processes):
        problem = f"each process needs a GPU of its own. Give {processes}, or 0 for CPUs."
    if problem:
        raise ConfigValidationError(("resources", key), problem)


def _parse_function_baseline(spec: SearchFile, space: SearchSpace, task: TaskSpec) -> Params | None:
    if not spec.baseline:
        return None
    baseline = task.defaults | _validate_params(spec.baseline, task, ("baseline",))
    for name in space.distributions:
        distribution = space.find_active(name, baseline)
        if name in spec.baseline:
            baseline[name] = _cast_to_range(baseline[name], distribution)
        elif distribution and distribution.size == 1:
            baseline[name] = copy_value(distribution.get_boundary_values()[0])
        elif distribution:
            raise ConfigValidationError(
                ("baseline",), f"a function has no defaults. Add {name}, or remove `baseline`."
            )
    return baseline


def _parse_baseline(spec: SearchFile, space: SearchSpace, task: TaskSpec) -> Params:
    baseline = task.defaults
    for name, distribution in space.distributions.items():
        if (
            task.hyperparameters[name].shared
            and distribution.size == 1
            and name not in space.conditions
        ):
            baseline[name] = copy_value(distribution.get_boundary_values()[0])
    baseline |= _validate_params(spec.baseline or {}, task, ("baseline",))
    for rule in space.rules[: len(task.rules)]:
        if not rule.is_satisfied(baseline):
            raise ConfigValidationError(
                ("baseline",), f"the baseline violates the model's rule `{rule.text}`. Change it."
            )
    for name in space.distributions:
        # An `int` range of a float hyperparameter yields 5, which must not repeat a baseline 5.0.
        if task.hyperparameters[name].type_name == "float":
            baseline[name] = _cast_to_range(baseline[name], space.find_active(name, baseline))
    return baseline


def _cast_to_range(value: Any, distribution: Distribution | None) -> Value:
    if isinstance(distribution, Range) and value in distribution:
        return type(distribution.low)(value)
    return value


def _parse_initial_params(
    entry: Any,
    path: KeyPath,
    space: SearchSpace,
    task: TaskSpec,
    get_best_params: Callable[[str], Params] | None,
) -> Params:
    if isinstance(entry, dict):
        requested = _validate_params(entry, task, path)
    elif isinstance(entry, str) and get_best_params:
        try:
            best = get_best_params(entry)
        except LookupError as error:
            raise ConfigValidationError(path, str(error)) from None
        searched = [
            name for name, distribution in space.distributions.items() if distribution.size > 1
        ]
        requested = {name: best[name] for name in searched if name in best}
    else:
        raise ConfigValidationError(
            path, "give hyperparameters, as in {layers: 2}, or a search name."
        )

    rng = random.Random(0)
    out_of_range: list[str] = []

    def select_value(name: str, distribution: Distribution) -> Value:
        value = requested.get(name, space.defaults[name])
        if value in distribution and (name in requested or attempt == 0):
            return _cast_to_range(value, distribution)
        if name in requested:
            out_of_range.append(name)
        return distribution.sample_value(rng)

    for attempt in range(_PROBE_COUNT):  # noqa: B007
        out_of_range.clear()
        params = space.build_params(select_value)
        out_of_range += [
            name
            for name, value in (requested if isinstance(entry, dict) else {}).items()
            if not is_same_value(
                params[name], _cast_to_range(value, space.find_active(name, params))
            )
        ]
        violated = space.find_violated_rule(params)
        if not out_of_range and not violated:
            return params
    if out_of_range:
        problem = f"{out_of_range[0]} = {requested[out_of_range[0]]!r} is outside the space"
        raise ConfigValidationError(
            (*path, out_of_range[0]), f"{problem}. Change it, or widen the space."
        )
    raise ConfigValidationError(
        path, f"these values violate `{violated and violated.text}`. Change them."
    )


def _resolve_screening(
    spec: SearchFile, space: SearchSpace, task: TaskSpec, baseline: Params | None, trials: int
) -> Screen | None:
    blocker = _get_screening_blocker(spec, space, task)
    if "screen" not in spec.model_fields_set:
        # A cohort costs as much as one or two trials, which a short search does not recover.
        # Pruning rejects a poor candidate more cheaply than a cohort does.
        if spec.stopping:
            return None
        is_worthwhile = Expression(task.screen_when, task.hyperparameters, ("model",)).is_satisfied(
            baseline or {}
        )
        return Screen() if is_worthwhile and trials >= Screen().candidates and not blocker else None
    if spec.screen and blocker:
        raise ConfigValidationError(("screen",), f"{blocker}. Write `screen: false`.")
    return spec.screen


def _get_screening_blocker(spec: SearchFile, space: SearchSpace, task: TaskSpec) -> str | None:
    searched_names = [
        name for name, distribution in space.distributions.items() if distribution.size > 1
    ]
    if not task.head_settings:
        return "this model has no encoders that candidates could share"
    if not set(searched_names) & set(task.head_settings):
        return f"a cohort's members differ in {', '.join(task.head_settings)}; none is searched"
    if spec.sampler == "grid":
        return "a grid trains every point, so there is nothing to nominate"
    if spec.objective and spec.objective.keys() <= {"parameters", "latency_ms"}:
        return "screening ranks by a trained metric, and the objective has none"
    return None


def _count_trials(spec: SearchFile, space: SearchSpace, baseline: Params | None) -> int:
    if spec.sampler != "grid":
        return spec.budget.trials or DEFAULT_TRIALS
    for name, distribution in space.distributions.items():
        if distribution.size == float("inf"):
            raise ConfigValidationError(
                ("space", name), "a grid needs a list of values, or a `step`."
            )
    if space.combination_count > MAX_GRID:
        raise ConfigValidationError(
            ("sampler",), f"a grid may have {MAX_GRID:,} points. Use fewer values, or `random`."
        )
    points = chain(space.iter_grid(), [] if baseline is None else [baseline])
    return spec.budget.trials or len(set(map(get_params_key, points)))
