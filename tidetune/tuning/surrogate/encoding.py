"""Maps hyperparameters to Optuna parameters, to points of the unit cube, and to features."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from optuna import Trial, distributions

from tidetune.search_spaces.distributions import Choice, Distribution, Range
from tidetune.search_spaces.errors import ConfigValidationError
from tidetune.search_spaces.expressions import Expression
from tidetune.search_spaces.space import Params, SearchSpace
from tidetune.search_spaces.values import Value


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


class Dimension:
    """One branch of one hyperparameter.

    Its Optuna value is the number of a range, or the index of a choice: Optuna takes only scalar
    choices, and treats 1, 1.0 and True as one.
    """

    def __init__(
        self, key: str, name: str, distribution: Distribution, condition: Expression | None
    ) -> None:
        self.key, self.name, self.distribution, self.condition = key, name, distribution, condition
        self.category_count = 0
        """The number of choices, if they have no order."""
        self.optuna_distribution: distributions.BaseDistribution
        if isinstance(distribution, Choice):
            values: list[Any] = list(distribution.values)
            self._range = Range(0, len(values) - 1, 1)
            self.optuna_distribution = distributions.CategoricalDistribution(range(len(values)))
            if not (all(map(_is_number, values)) and sorted(values) in (values, values[::-1])):
                self.category_count = len(values)
        else:
            self._range = bounds = distribution
            numeric: Any = (
                distributions.IntDistribution
                if bounds.is_integer
                else distributions.FloatDistribution
            )
            self.optuna_distribution = numeric(bounds.low, bounds.high, bounds.log, bounds.step)
        margin = (self._range.step or 0) / 2  # so that each step has an equal share of [0, 1]
        low, high = self._range.low - margin, self._range.high + margin
        self._start, end = (math.log(low), math.log(high)) if self._range.log else (low, high)
        self._width = end - self._start

    def to_optuna(self, value: Value) -> Any:
        distribution = self.distribution
        return distribution.get_index(value) if isinstance(distribution, Choice) else value

    def from_optuna(self, number: Any) -> Value:
        if isinstance(self.distribution, Choice):
            return self.distribution.values[number]
        return self.distribution.quantize_value(number)

    def suggest_value(self, trial: Trial) -> Value:
        entry: Any = self.optuna_distribution
        if isinstance(self.distribution, Choice):
            return self.from_optuna(trial.suggest_categorical(self.key, entry.choices))
        suggest: Any = trial.suggest_int if self.distribution.is_integer else trial.suggest_float
        number = suggest(self.key, entry.low, entry.high, step=entry.step, log=entry.log)
        return self.from_optuna(number)

    def to_coordinates(self, numbers: Any) -> Any:
        return ((np.log(numbers) if self._range.log else numbers) - self._start) / self._width

    def to_numbers(self, coordinates: Any) -> Any:
        """Return the nearest Optuna values."""
        numbers, bounds = self._start + coordinates * self._width, self._range
        numbers = np.exp(numbers) if bounds.log else numbers
        if bounds.step:
            numbers = bounds.low + np.round((numbers - bounds.low) / bounds.step) * bounds.step
        return np.minimum(np.maximum(numbers, bounds.low), bounds.high)

    def to_value(self, coordinate: float) -> Value:
        return self.from_optuna(type(self._range.low)(self.to_numbers(coordinate)))

    def locate_value(self, value: Any) -> float:
        """Return the coordinate of `value`, which may be outside the distribution, or NaN."""
        if isinstance(self.distribution, Choice):
            is_known = value in self.distribution
            return self.to_coordinates(self.to_optuna(value)) if is_known else math.nan
        is_valid = _is_number(value) and (value > 0 or not self._range.log)
        return min(2, max(-1, self.to_coordinates(value))) if is_valid else math.nan


class Encoding:
    """A point has one coordinate in [0, 1] for each dimension, which is NaN where inactive."""

    def __init__(self, space: SearchSpace) -> None:
        self.space = space
        self._indexes: dict[tuple[str, Distribution], int] = {}
        self.dimensions: list[Dimension] = []
        for name, distribution, condition in space.iter_distributions():
            if (name, distribution) not in self._indexes:
                index = self._indexes[name, distribution] = len(self.dimensions)
                # An Optuna parameter has one distribution, so each branch is its own parameter.
                key = f"{name}[{index}]" if len(space.distributions[name].items) > 1 else name
                self.dimensions.append(Dimension(key, name, distribution, condition))
        widths = [max(1, dimension.category_count) for dimension in self.dimensions]
        self.groups = np.repeat(np.arange(len(widths)), widths)
        """The dimension of each feature."""

    def get_dimension(self, name: str, distribution: Distribution) -> Dimension:
        return self.dimensions[self._indexes[name, distribution]]

    def to_optuna_params(self, params: Params) -> dict[str, Any]:
        """Return the Optuna value of each active dimension. `params` must be in the space."""
        return {
            dimension.key: dimension.to_optuna(params[dimension.name])
            for dimension in self._iter_active(params)
        }

    def encode_params(self, params: Mapping[str, Value]) -> np.ndarray:
        """`params` may be from another space. What does not fit this one becomes NaN."""
        params = self.space.defaults | dict(params)
        point = np.full(len(self.dimensions), math.nan)
        for dimension in self._iter_active(params):
            index = self._indexes[dimension.name, dimension.distribution]
            point[index] = dimension.locate_value(params[dimension.name])
        return point

    def decode_point(self, point: np.ndarray) -> Params:
        """`point` needs a coordinate for each dimension that turns out to be active."""
        return self.space.build_params(
            lambda name, distribution: self.get_dimension(name, distribution).to_value(
                point[self._indexes[name, distribution]]
            )
        )

    def normalize_points(self, points: np.ndarray) -> np.ndarray:
        """Round `points` to the steps of their dimensions, and mark the inactive coordinates."""
        if any(dimension.condition for dimension in self.dimensions):
            return np.array([self.encode_params(self.decode_point(point)) for point in points])
        points = points.copy()
        for index, dimension in enumerate(self.dimensions):
            if dimension.distribution.size < math.inf:
                points[:, index] = dimension.to_coordinates(dimension.to_numbers(points[:, index]))
        return points

    def compute_features(self, points: np.ndarray) -> np.ndarray:
        """Categories are one-hot, at a distance of 1. An inactive number is at its midpoint."""
        columns = []
        for index, dimension in enumerate(self.dimensions):
            column = points[:, index, None]
            if count := dimension.category_count:
                column = (np.floor(column * count) == np.arange(count)) * 0.5**0.5
            columns.append(column)
        return np.nan_to_num(np.hstack(columns), nan=0.5, copy=False)

    def _iter_active(self, params: Params) -> Iterator[Dimension]:
        for name in self.space.distributions:
            try:
                distribution = self.space.find_active(name, params)
            except ConfigValidationError:  # a value outside the space, such as null, in a condition
                continue
            if distribution and distribution.size > 1:
                yield self.get_dimension(name, distribution)
