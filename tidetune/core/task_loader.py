"""Imports a task class or a training function, and applies a task's optional members."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tidetune.core.errors import InputError
from tidetune.core.task import LOOP_METRICS, LOOP_SETTINGS, Task, TaskDefaults
from tidetune.core.utils.tracebacks import format_user_error, strip_traceback

_REQUIRED = ("settings", "metrics", "decode", "build", "loss", "score")


class TaskWithDefaults(TaskDefaults, Task):
    """The type of a task that has every optional member."""


Model = type | Callable[..., Any]
"""A task class or a training function."""


@dataclass(frozen=True)
class TaskSource:
    """A model, or `module:name` and the directories to import it from. Sent to workers."""

    reference: str | Model
    directories: tuple[str, ...] = ()

    @property
    def is_function(self) -> bool:
        model = self.load_model()
        return callable(model) and not isinstance(model, type)

    def load_model(self) -> Model:
        if not isinstance(self.reference, str):
            return self.reference
        sys.path.extend(directory for directory in self.directories if directory not in sys.path)
        module, _, name = self.reference.partition(":")
        if "<" in name:
            raise InputError(
                f"Cannot load {self.reference}, which is not defined at a module's top level. "
                "Call this from Python, and pass it as `model=`."
            )
        try:
            return getattr(importlib.import_module(module), name)
        except Exception as error:
            summary = strip_traceback(format_user_error(error))
            raise InputError(
                f"Cannot load {self.reference}: {summary}. The module must be installed, beside "
                "the search file, or in the current directory."
            ) from error

    def load_class(self) -> type[TaskWithDefaults]:
        return apply_task_defaults(self.load_model())

    def load_function(self) -> Callable[..., Any]:
        function = self.load_model()
        try:
            inspect.signature(function, follow_wrapped=False).bind("params", "trial")
        except TypeError, ValueError:
            raise InputError(
                f"{get_model_name(function)} must take two arguments: (params, trial)."
            ) from None
        return function

    def load_evaluator(self) -> Callable[..., Any] | None:
        """Return the function that `tidetune.add_evaluator` attached."""
        model = self.load_model()
        return getattr(model, "tidetune_evaluator", None) or getattr(
            _unwrap_partial(model), "tidetune_evaluator", None
        )


def _unwrap_partial(model: Model) -> Model:
    return model.func if isinstance(model, functools.partial) else model


def get_model_name(model: Model) -> str:
    """Return `module:qualname`, with a suffix if importing that name gives something else."""
    named = _unwrap_partial(model)
    named = named if hasattr(named, "__qualname__") else type(named)
    name = f"{named.__module__}:{named.__qualname__}"
    exported = getattr(sys.modules.get(named.__module__), named.__qualname__, None)
    is_exported = isinstance(model, type) or model is exported or "<" in name
    return name if is_exported else f"{name}.<object>"


@functools.cache
def apply_task_defaults(task: Any) -> type[TaskWithDefaults]:
    missing = [member for member in _REQUIRED if not hasattr(task, member)]
    if missing or not isinstance(task, type):
        raise InputError(
            f"{getattr(task, '__name__', task)} is not a task class: it needs "
            f"{', '.join(missing or _REQUIRED)}. See docs/tutorial/custom-task.md."
        )
    return task if issubclass(task, TaskDefaults) else type(task.__name__, (task, TaskDefaults), {})


def get_param_specs(task: type[TaskWithDefaults]) -> dict[str, dict[str, Any]]:
    """Return the task's hyperparameters, then `LOOP_SETTINGS`, each as a specification dict."""
    specs = {
        name: {
            **LOOP_SETTINGS.get(name, {}),
            **(entry if isinstance(entry, Mapping) else {"default": entry}),
        }
        for name, entry in task.settings.items()
    }
    return specs | {name: dict(entry) for name, entry in LOOP_SETTINGS.items() if name not in specs}


def get_default_params(task: type[TaskWithDefaults]) -> dict[str, Any]:
    return {name: entry.get("default") for name, entry in get_param_specs(task).items()}


def get_metric_directions(task: type[TaskWithDefaults]) -> dict[str, str]:
    return {**task.metrics, **LOOP_METRICS}
