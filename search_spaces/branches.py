"""An entry of `space`: one distribution, or several that conditions select among."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tidetune.search_spaces.distributions import FORMS, Distribution, parse_distribution
from tidetune.search_spaces.errors import ConfigValidationError, KeyPath
from tidetune.search_spaces.expressions import Expression
from tidetune.search_spaces.hyperparameters import HyperparameterSpec
from tidetune.search_spaces.values import Value

MAX_BRANCHES = 32


class Branch(NamedTuple):
    distribution: Distribution
    condition: Expression | None = None


class Branches:
    """The first branch whose condition is satisfied applies. With none, the default does."""

    def __init__(self, items: Sequence[Branch]) -> None:
        self.items = tuple(items)
        self._conditions = [condition for _, condition in items if condition]
        self.dependencies = {name for condition in self._conditions for name in condition.names}
        self.condition = Expression.build_any(self._conditions) if items[-1].condition else None
        """When any branch applies. None means always."""

    @property
    def size(self) -> float:
        """An upper bound on the number of values."""
        return sum(distribution.size for distribution, _ in self.items)

    def find_active(self, params: Mapping[str, Value]) -> Distribution | None:
        for distribution, condition in self.items:
            if condition is None or condition.is_satisfied(params):
                return distribution
        return None

    def find_condition_on(self, name: str) -> Expression:
        return next(condition for condition in self._conditions if name in condition.names)

    def iter_exclusive(self) -> Iterator[Branch]:
        """Yield each branch with a condition that also excludes the earlier branches."""
        for index, (distribution, condition) in enumerate(self.items):
            yield Branch(
                distribution, Expression.build_first_match(condition, self._conditions[:index])
            )

    def get_boundary_values(self) -> list[Value]:
        return [
            value for branch in self.items for value in branch.distribution.get_boundary_values()
        ]

    def __contains__(self, value: Value) -> bool:
        return any(value in distribution for distribution, _ in self.items)


def parse_branches(
    entry: Any,
    spec: HyperparameterSpec,
    path: KeyPath,
    parse_condition: Callable[[object, KeyPath], Expression],
) -> Branches:
    """A list is a list of branches, and not of choices, if an item has a form and a `when`."""

    def parse_branch(item: Any, item_path: KeyPath) -> Branch:
        distribution = parse_distribution(item, spec, item_path)
        if not _has_condition(item):
            return Branch(distribution)
        return Branch(distribution, parse_condition(item["when"], (*item_path, "when")))

    if not isinstance(entry, list) or not any(
        _has_condition(item) and item.keys() & set(FORMS) for item in entry
    ):
        return Branches([parse_branch(entry, path)])
    if len(entry) > MAX_BRANCHES:
        raise ConfigValidationError(
            path, f"a hyperparameter may have {MAX_BRANCHES} branches. Merge some with `in`."
        )
    for index, item in enumerate(entry[:-1]):
        if not _has_condition(item):
            raise ConfigValidationError(
                (*path, index), "only the last branch may omit `when`. Add one, or move it last."
            )
    return Branches([parse_branch(item, (*path, index)) for index, item in enumerate(entry)])


def _has_condition(entry: Any) -> bool:
    return isinstance(entry, dict) and "when" in entry
