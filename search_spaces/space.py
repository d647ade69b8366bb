"""The search space: distributions, their conditions, and constraints on sampled params."""

import graphlib
import math
import random
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence

from tidetune.search_spaces.branches import Branches
from tidetune.search_spaces.distributions import Distribution
from tidetune.search_spaces.errors import ConfigValidationError
from tidetune.search_spaces.expressions import Expression
from tidetune.search_spaces.values import Value, copy_value, get_value_key

Params = dict[str, Value]
"""A value for every hyperparameter of the task, including those that are not searched."""

MAX_GRID = 100_000
MAX_DRAWS = 20_000


def get_params_key(params: Mapping[str, Value]) -> frozenset[tuple[str, Hashable]]:
    return frozenset((name, get_value_key(value)) for name, value in params.items())


def _copy_params(params: Params) -> Params:
    return {name: copy_value(value) for name, value in params.items()}


class _OutsideSpaceError(Exception):
    pass


class SearchSpace:
    def __init__(
        self,
        defaults: Mapping[str, Value],
        distributions: Mapping[str, Branches],
        rules: Sequence[Expression],
    ) -> None:
        self.defaults, self.rules = dict(defaults), rules
        self.conditions = {
            name: branches.condition
            for name, branches in distributions.items()
            if branches.condition
        }
        """When each conditional hyperparameter is active."""
        # Sort, so that sampling does not depend on key order in the file or in stored JSON.
        dependencies = {
            name: sorted(distributions[name].dependencies & distributions.keys())
            for name in sorted(distributions)
        }
        try:
            order = list(graphlib.TopologicalSorter(dependencies).static_order())
        except graphlib.CycleError as error:
            cycle = error.args[1]
            raise ConfigValidationError(
                distributions[cycle[0]].find_condition_on(cycle[-2]).path,
                f"the conditions are circular ({' -> '.join(cycle)}). Remove one of them.",
            ) from None
        self.distributions = {name: distributions[name] for name in order}

    @property
    def combination_count(self) -> float:
        """An upper bound on the number of points."""
        return math.prod(float(distribution.size) for distribution in self.distributions.values())

    def iter_distributions(self) -> Iterator[tuple[str, Distribution, Expression | None]]:
        """Yield what `build_params` can pass to `select_value`, in order, with when it does."""
        for name, branches in self.distributions.items():
            for distribution, condition in branches.iter_exclusive():
                if distribution.size > 1:
                    yield name, distribution, condition

    def build_params(self, select_value: Callable[[str, Distribution], Value]) -> Params:
        """Build params by calling `select_value`. Inactive hyperparameters keep their defaults."""
        params = dict(self.defaults)
        for name, branches in self.distributions.items():
            if distribution := branches.find_active(params):
                params[name] = (
                    distribution.get_boundary_values()[0]
                    if distribution.size == 1
                    else select_value(name, distribution)
                )
        return _copy_params(params)

    def find_active(self, name: str, params: Params) -> Distribution | None:
        """Return the distribution of `name` given `params`, or None if it keeps its default."""
        return self.distributions[name].find_active(params) if name in self.distributions else None

    def restore_params(self, recorded: Mapping[str, Value]) -> Params:
        """Backfill newer defaults, and restore the declared key order, which JSONB discards."""
        params = self.defaults | dict(recorded)
        for name, value in params.items():
            if isinstance(value, list | dict):
                branches = self.distributions.get(name)
                declared = [
                    *(branches.get_boundary_values() if branches else ()),
                    self.defaults.get(name),
                ]
                key = get_value_key(value)
                params[name] = next(
                    (item for item in declared if get_value_key(item) == key), value
                )
        return _copy_params(params)

    def find_violated_rule(self, params: Params) -> Expression | None:
        return next((rule for rule in self.rules if not rule.is_satisfied(params)), None)

    def get_sampled_params(self, params: Params) -> Params | None:
        """Return the sampled subset of `params`, or None if `params` is outside this space."""
        sampled: Params = {}

        def select_value(name: str, distribution: Distribution) -> Value:
            if params[name] not in distribution:
                raise _OutsideSpaceError
            return sampled.setdefault(name, params[name])

        try:
            rebuilt = self.build_params(select_value)
        except _OutsideSpaceError:
            return None
        return sampled if get_params_key(rebuilt) == get_params_key(params) else None

    def sample_unconstrained(self, rng: random.Random) -> Params:
        """Return random params, which may violate a constraint."""
        return self.build_params(lambda _, distribution: distribution.sample_value(rng))

    def sample_feasible(self, rng: random.Random, seen: Container[frozenset] = ()) -> Params | None:
        """Return random feasible params that are not in `seen`, or None if none are found."""
        enumerable = self.combination_count <= MAX_GRID
        for _ in range(200 if enumerable else MAX_DRAWS):
            params = self.sample_unconstrained(rng)
            if get_params_key(params) not in seen and not self.find_violated_rule(params):
                return params
        remaining = (
            [params for params in self.iter_grid() if get_params_key(params) not in seen]
            if enumerable
            else []
        )
        return rng.choice(remaining) if remaining else None

    def iter_grid(self) -> Iterator[Params]:
        """Yield each feasible point of a finite space exactly once."""
        return self._enumerate_params(dict(self.defaults), list(self.distributions))

    def get_boundary_values(self) -> dict[str, list[Value]]:
        """Return each hyperparameter's boundary values: all choices, or the bounds of a range."""
        values = {name: [default] for name, default in self.defaults.items()}
        for name, distribution in self.distributions.items():
            values[name] = distribution.get_boundary_values() + (
                values[name] if name in self.conditions else []
            )
        return values

    def _enumerate_params(self, params: Params, unset_names: list[str]) -> Iterator[Params]:
        if not unset_names:
            if not self.find_violated_rule(params):
                yield _copy_params(params)
            return
        name, *rest = unset_names
        distribution = self.distributions[name].find_active(params)
        for value in distribution.iter_grid() if distribution else [params[name]]:
            yield from self._enumerate_params(params | {name: value}, rest)
