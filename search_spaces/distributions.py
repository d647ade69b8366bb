"""Distributions: the values that one hyperparameter can take in a search."""

import math
import random
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

from tidetune.search_spaces.errors import ConfigValidationError, KeyPath, format_suggestion
from tidetune.search_spaces.hyperparameters import HyperparameterSpec
from tidetune.search_spaces.schema import coerce_number
from tidetune.search_spaces.values import Value, get_value_key

FORMS = ("int", "float", "log", "choice", "value")
_MAX_LOG_STEPS = 1000


@dataclass(frozen=True)
class Choice:
    """A categorical distribution. A constant has one element in `values`."""

    values: tuple[Value, ...] = field(compare=False)
    prior: int | None = None
    """The index of the best guess."""
    _keys: tuple[Hashable, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_keys", tuple(map(get_value_key, self.values)))

    def get_index(self, value: Value) -> int:
        """Return the index of `value`, which must match in type too. Raise ValueError if absent."""
        return self._keys.index(get_value_key(value))

    def is_subset_of(self, other: Distribution) -> bool:
        return all(value in other for value in self.values)

    @property
    def size(self) -> float:
        return len(self.values)

    def iter_grid(self) -> Iterable[Value]:
        return self.values

    def get_boundary_values(self) -> list[Value]:
        return list(self.values)

    def sample_value(self, rng: random.Random) -> Value:
        return rng.choice(self.values)

    def __contains__(self, value: Value) -> bool:
        return get_value_key(value) in self._keys


@dataclass(frozen=True)
class Range:
    """A numeric distribution. `low` and `high` are inclusive, and `high` is aligned to `step`."""

    low: float
    high: float
    step: float | None
    log: bool = False
    prior: float | None = None
    """The best guess."""

    @property
    def is_integer(self) -> bool:
        return isinstance(self.low, int)

    @property
    def size(self) -> float:
        return round((self.high - self.low) / self.step) + 1 if self.step else math.inf

    def iter_grid(self) -> Iterable[Value]:
        return map(self._get_step_value, range(int(self.size)))

    def get_boundary_values(self) -> list[Value]:
        return [self.low, self.high]

    def sample_value(self, rng: random.Random) -> Value:
        if self.log:
            margin = (
                0.5 if self.is_integer else 0
            )  # so that the bounds get a whole rounding interval
            low, high = math.log(self.low - margin), math.log(self.high + margin)
            return self.quantize_value(math.exp(rng.uniform(low, high)))
        if self.step:
            return self._get_step_value(rng.randrange(int(self.size)))
        return self.quantize_value(rng.uniform(self.low, self.high))

    def quantize_value(self, value: float) -> float:
        value = min(self.high, max(self.low, value))
        return self._get_step_value(round((value - self.low) / self.step)) if self.step else value

    def is_subset_of(self, other: Distribution) -> bool:
        if isinstance(other, Choice):
            return self.size <= other.size and all(value in other for value in self.iter_grid())
        is_aligned = not other.step or bool(self.step and self._get_step_value(1) in other)
        has_bounds = self.low in other and self.high in other
        return is_aligned and has_bounds and self.is_integer == other.is_integer

    def __contains__(self, value: Any) -> bool:
        return (
            type(value) is not bool
            and isinstance(value, int | float)
            and self.quantize_value(value) == value
        )

    def _get_step_value(self, steps: int) -> float:
        # Decimal arithmetic avoids rounding error: 3 * 0.1 is exactly 0.3.
        return type(self.low)(Decimal(str(self.low)) + steps * Decimal(str(self.step)))


Distribution = Choice | Range


def parse_distribution(entry: Any, spec: HyperparameterSpec, path: KeyPath) -> Distribution:
    """Parse one `entry` of `space`. The caller parses its `when` condition."""
    if isinstance(entry, list):
        return _parse_choice(entry, spec, path)
    if not isinstance(entry, dict):
        return Choice((spec.validate_value(entry, path),))
    valid_keys = (*FORMS, "step", "when", "prior")
    for key in entry:
        if key not in valid_keys:
            hint = format_suggestion(key, valid_keys)
            if spec.type_name == "dict" or not spec.is_typed:
                hint += " A mapping as a value is written {value: {...}}."
            raise ConfigValidationError((*path, key), f"unknown key. {hint}")
    distribution = _parse_form(entry, spec, path)
    if "prior" not in entry:
        return distribution
    return _apply_prior(distribution, entry["prior"], spec, (*path, "prior"))


def _apply_prior(
    distribution: Distribution, prior: Any, spec: HyperparameterSpec, path: KeyPath
) -> Distribution:
    if isinstance(distribution, Choice):
        value = spec.validate_value(prior, path)
        if type(value) is int and value not in distribution:
            value = float(value)
        if value not in distribution:
            raise ConfigValidationError(path, f"{prior!r:.60} is not among the values. Give one.")
        return replace(distribution, prior=distribution.get_index(value))
    prior, low, high = coerce_number(prior), distribution.low, distribution.high
    if not (_is_number(prior) and low <= prior <= high):
        raise ConfigValidationError(
            path, f"{prior!r:.60} is outside the range. Give a number from {low} to {high}."
        )
    return replace(distribution, prior=type(low)(distribution.quantize_value(prior)))


def _parse_form(entry: dict[str, Any], spec: HyperparameterSpec, path: KeyPath) -> Distribution:
    has_log_flag = isinstance(entry.get("log"), bool) and bool(entry.keys() & {"int", "float"})
    forms = [form for form in FORMS if form in entry and not (form == "log" and has_log_flag)]
    if len(forms) != 1:
        raise ConfigValidationError(
            path, f"give exactly one of {', '.join(FORMS)}, as in {{int: [1, 8]}}."
        )
    form, argument = forms[0], entry[forms[0]]
    if form in ("int", "float", "log"):
        bounds = list(map(coerce_number, argument)) if isinstance(argument, list) else argument
        is_log = form == "log" or entry.get("log", False)
        return _parse_range(form, bounds, coerce_number(entry.get("step")), is_log, spec, path)
    if "step" in entry:
        raise ConfigValidationError((*path, "step"), "only a range has a step. Remove it.")
    return _parse_choice(argument if form == "choice" else [argument], spec, (*path, form))


def _parse_choice(values: Any, spec: HyperparameterSpec, path: KeyPath) -> Choice:
    if not isinstance(values, list) or not values:
        raise ConfigValidationError(path, "list at least one value, as in [2, 4].")
    validated = [spec.validate_value(value, (*path, index)) for index, value in enumerate(values)]
    if len(set(map(get_value_key, validated))) < len(validated):
        raise ConfigValidationError(path, "a value is listed twice. List each once.")
    return Choice(tuple(validated))


def _parse_range(
    form: str, bounds: Any, step: Any, is_log: bool, spec: HyperparameterSpec, path: KeyPath
) -> Distribution:
    form_path = (*path, form)
    if spec.choices or spec.type_name in ("str", "bool", "list", "dict"):
        raise ConfigValidationError(
            form_path, f"a range is invalid for {spec.describe_domain()}. List values."
        )
    if not (isinstance(bounds, list) and len(bounds) == 2 and all(map(_is_number, bounds))):
        raise ConfigValidationError(form_path, f"a range is two numbers, as in {{{form}: [1, 8]}}.")
    if bounds[0] > bounds[1]:
        raise ConfigValidationError(
            form_path, f"the range is reversed. Write [{bounds[1]}, {bounds[0]}]."
        )
    if is_log and bounds[0] <= 0:
        raise ConfigValidationError(
            form_path, "a log range cannot include zero. Start above 0, or use `float`."
        )
    if form == "float" and spec.type_name == "int":
        raise ConfigValidationError(form_path, "this hyperparameter is an integer. Use `int`.")
    for bound in bounds:
        spec.validate_value(bound, form_path)
    if step is not None and not (_is_number(step) and step > (1 if is_log else 0)):
        requirement = "a factor above 1, such as 2 or 10" if is_log else "a number above 0"
        raise ConfigValidationError((*path, "step"), f"the step must be {requirement}.")
    is_integer = form == "int" or spec.type_name == "int"
    if is_log and step:
        return _build_log_grid(bounds, step, is_integer, spec, (*path, "step"))
    if is_integer and any(number % 1 for number in (*bounds, step or 1)):
        raise ConfigValidationError(
            form_path, "the bounds and step of an integer range must be integers."
        )
    low, high = map(int if is_integer else float, bounds)
    step = int(step or 1) if is_integer else step
    if step:
        start, stride = Decimal(str(low)), Decimal(str(step))
        high = type(low)(start + int((Decimal(str(high)) - start) / stride) * stride)
    if low == high:
        return Choice((spec.validate_value(low, form_path),))
    return Range(low, high, step, is_log)


def _build_log_grid(
    bounds: list[float], factor: float, is_integer: bool, spec: HyperparameterSpec, path: KeyPath
) -> Choice:
    steps = math.floor((math.log(bounds[1]) - math.log(bounds[0])) / math.log(factor) + 1e-9)
    if steps > _MAX_LOG_STEPS:
        raise ConfigValidationError(
            path, f"this makes over {_MAX_LOG_STEPS} values. Remove `step`."
        )
    low, ratio = Decimal(str(bounds[0])), Decimal(str(factor))
    values = (min(bounds[1], float(low * ratio**power)) for power in range(steps + 1))
    numbers = dict.fromkeys(map(round if is_integer else float, values))
    return Choice(tuple(spec.validate_value(number, path) for number in numbers))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < math.inf
