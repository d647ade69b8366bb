"""Resolves a search file's `model`, and reads the task's hyperparameters and metrics."""

import inspect
from collections.abc import Sequence

from tidetune.core.errors import InputError
from tidetune.core.registry import BUILTIN_TASKS
from tidetune.core.task_loader import TaskSource, get_metric_directions, get_param_specs
from tidetune.search_spaces.errors import ConfigValidationError, format_suggestion
from tidetune.search_spaces.hyperparameters import HyperparameterSpec, TaskSpec
from tidetune.search_spaces.schema import SearchFile


def get_task_source(model: str, directories: Sequence[str] = ()) -> TaskSource:
    if model in BUILTIN_TASKS:
        return TaskSource(f"tidetune.maritime.{model}.task:{BUILTIN_TASKS[model].class_name}")
    if ":" not in model:
        hint = format_suggestion(model, BUILTIN_TASKS)
        raise ConfigValidationError(
            ("model",), f"unknown model. {hint} Your own is module:function or module:Class."
        )
    if model.startswith("__main__:"):  # a worker has another `__main__`, so send the object
        return TaskSource(TaskSource(model).load_model())
    return TaskSource(model, tuple(directories))


def _build_function_spec(spec: SearchFile) -> TaskSpec:
    """A function declares nothing: `space` names its hyperparameters, `objective` its metrics."""
    if not spec.objective:
        raise ConfigValidationError(
            ("objective",),
            "a training function needs one. Name a metric that it reports, as in {loss: min}.",
        )
    hyperparameters = dict.fromkeys(spec.space, HyperparameterSpec(None, shared=True))
    return TaskSpec(hyperparameters, (), dict(spec.objective), epochs=1, is_function=True)


def load_task_spec(source: TaskSource, search_file: SearchFile | None = None) -> TaskSpec:
    """A training function needs `search_file`."""
    if search_file and source.is_function:
        source.load_function()
        return _build_function_spec(search_file)
    task = source.load_class()
    directions = get_metric_directions(task)
    try:
        specs = {name: HyperparameterSpec(**entry) for name, entry in get_param_specs(task).items()}
        for name, spec in specs.items():
            for value in (spec.default, *(spec.choices or ())):
                spec.validate_value(value, (name,))
    except (TypeError, AttributeError, ConfigValidationError) as error:
        keys = ", ".join(inspect.signature(HyperparameterSpec).parameters)
        raise InputError(
            f"{task.__name__}.settings is invalid: {error} "
            f"Each hyperparameter is a default value, or a mapping with some of: {keys}. "
            'A default that is a mapping is written {"default": {...}}.'
        ) from error
    if not task.metrics or not set(directions.values()) <= {"max", "min"}:
        raise InputError(f'{task.__name__}.metrics must map each metric to "max" or "min".')
    for name, spec in specs.items():
        if spec.affects is not None and not (
            isinstance(spec.affects, list | tuple)
            and spec.affects
            and all(metric in list(directions) for metric in spec.affects)
        ):
            raise InputError(
                f"{task.__name__}.settings is invalid: `affects` of {name} is {spec.affects!r}. "
                f"Give a list of one or more of: {', '.join(directions)}."
            )
    screening = task.head_settings, task.screen_when
    return TaskSpec(specs, task.rules, directions, task.epochs, *screening)
