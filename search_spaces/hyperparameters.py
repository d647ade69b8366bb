"""A task's specification: its hyperparameters and their bounds, constraints and metrics."""

import math
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tidetune.search_spaces.errors import ConfigValidationError, KeyPath, format_suggestion
from tidetune.search_spaces.schema import coerce_number
from tidetune.search_spaces.values import (
    MAX_MAGNITUDE,
    Value,
    describe_value,
    is_same_value,
    iter_nested_values,
    to_storable_value,
)

_TYPE_DESCRIPTIONS = {
    "bool": "true or false",
    "int": "an integer",
    "float": "a number",
    "str": "text",
    "list": "a list",
    "dict": "a mapping",
}
_LIMITS = {
    "min": (operator.ge, "at least"),
    "max": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}


@dataclass(frozen=True)
class HyperparameterSpec:
    default: Value
    """Without a `type`, a default of None accepts any value."""
    type: str | None = None
    choices: Sequence[Value] | None = None
    min: float | None = None
    max: float | None = None
    above: float | None = None
    below: float | None = None
    shared: bool = False
    help: str = ""
    affects: Sequence[str] | None = None
    """The only metrics that depend on this hyperparameter. None means any metric."""
    nullable: bool = False
    """Whether null is valid although it is not the default."""

    @property
    def type_name(self) -> str:
        name = self.type or type(self.default).__name__
        return "list" if name == "tuple" else name

    @property
    def is_typed(self) -> bool:
        return self.type_name in _TYPE_DESCRIPTIONS

    @property
    def accepts_null(self) -> bool:
        return self.nullable or self.default is None

    def describe_domain(self) -> str:
        if self.choices:
            return f"one of {', '.join(map(describe_value, self.choices))}"
        limits = [
            f"{phrase} {getattr(self, name)}"
            for name, (_, phrase) in _LIMITS.items()
            if getattr(self, name) is not None
        ]
        return ", ".join([_TYPE_DESCRIPTIONS.get(self.type_name, "a plain value"), *limits])

    def validate_value(self, value: Any, path: KeyPath) -> Value:
        """Return `value` converted to this hyperparameter's type. Raise if it is invalid."""
        if value is None and self.accepts_null:
            return None
        converted = self._convert_number(value)
        if self.choices:
            # An exact match comes first, because 1, 1.0 and true can all be choices.
            matches = [choice for choice in self.choices if is_same_value(choice, value)] or [
                choice for choice in self.choices if _is_equivalent(choice, converted)
            ]
            if matches:
                return to_storable_value(matches[0], path)
        elif not self.is_typed or self._has_type(converted):
            converted = to_storable_value(converted, path)
            if self._is_within_bounds(converted):
                return converted
        hint = f"Give {self.describe_domain()}."
        if self.choices and isinstance(value, str):
            hint = format_suggestion(value, map(describe_value, self.choices))
        elif self.type_name == "list" and not self._has_type(value) and path[0] == "space":
            hint = "Give lists as choices, as in [[64], [128, 64]], or one as {value: [128, 64]}."
        raise ConfigValidationError(path, f"the model cannot take {converted!r:.60}. {hint}")

    def _convert_number(self, value: Any) -> Any:
        if self.type_name not in ("int", "float"):
            return value
        value = coerce_number(value)
        if type(value) not in (int, float) or not abs(value) < MAX_MAGNITUDE:
            return value
        return (
            int(value) if self.type_name == "int" and value == math.floor(value) else float(value)
        )

    def _has_type(self, value: Any) -> bool:
        return ("list" if isinstance(value, tuple) else type(value).__name__) == self.type_name

    def _is_within_bounds(self, value: Value) -> bool:
        """The bounds of a list or a mapping apply to each number in it."""
        return all(
            getattr(self, name) is None or compare(number, getattr(self, name))
            for number in iter_nested_values(value)
            if isinstance(number, int | float)
            for name, (compare, _) in _LIMITS.items()
        )


def _is_equivalent(choice: Any, value: Any) -> bool:
    """Return whether `value` is `choice` in another letter case or numeric type."""
    return value == choice or str(value).lower() == str(choice).lower()


@dataclass(frozen=True)
class TaskSpec:
    hyperparameters: Mapping[str, HyperparameterSpec]
    rules: Sequence[str]
    metrics: Mapping[str, str]
    epochs: int
    head_settings: Sequence[str] = ()
    screen_when: str = "false"
    is_function: bool = False

    @property
    def defaults(self) -> dict[str, Value]:
        return {
            name: to_storable_value(spec.default, (name,))
            for name, spec in self.hyperparameters.items()
        }

    def find_ineffective_hyperparameters(
        self, searched: Collection[str], objectives: Collection[str]
    ) -> list[ConfigValidationError]:
        """Return an error for each of `searched` that can affect none of `objectives`."""
        return [
            ConfigValidationError(
                ("space", name),
                f"{name} cannot affect the objective {', '.join(objectives)}, so the search would "
                "export an arbitrary value. Remove it from `space`, give it one value, or add an "
                f"objective that it affects: {', '.join(affects)}.",
            )
            for name in searched
            if (affects := self.hyperparameters[name].affects)
            and set(affects).isdisjoint(objectives)
        ]

    def get_hyperparameter(self, name: str, path: KeyPath) -> HyperparameterSpec:
        if name not in self.hyperparameters:
            raise ConfigValidationError(
                path,
                f"{'`space`' if self.is_function else 'the model'} has no such hyperparameter. "
                f"{format_suggestion(name, self.hyperparameters)}",
            )
        return self.hyperparameters[name]
