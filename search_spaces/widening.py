"""Decides whether an edited `space` only widens the recorded one, so that its trials stay valid."""

from collections.abc import Iterator, Sequence

from tidetune.search_spaces.branches import Branch
from tidetune.search_spaces.distributions import Choice, Distribution
from tidetune.search_spaces.space import Params, SearchSpace


def find_narrowed_names(
    old: SearchSpace, new: SearchSpace, recorded: Sequence[Params]
) -> list[str]:
    """Return the hyperparameters for which `new` drops a value or changes a condition of `old`."""
    names = dict.fromkeys([*old.distributions, *new.distributions])
    points = [params for params in recorded if old.get_sampled_params(params) is not None]
    return [
        name
        for name in names
        if not all(_compare_branches(old, new, name))
        # An added branch applies where the default did, which recorded trials may have used.
        or any(params[name] not in _get_domain(new, name, params) for params in points)
    ]


def _compare_branches(old: SearchSpace, new: SearchSpace, name: str) -> Iterator[bool]:
    """Yield whether each branch of `old` has a superset in `new`, under the same condition."""
    by_condition = {
        _get_text(branch): branch.distribution for branch in reversed(_get_branches(new, name))
    }
    if name not in old.distributions and name in new.conditions:
        by_condition[None] = Choice((new.defaults[name],))
    for branch in _get_branches(old, name):
        superset = by_condition.get(_get_text(branch))
        yield superset is not None and branch.distribution.is_subset_of(superset)


def _get_branches(space: SearchSpace, name: str) -> Sequence[Branch]:
    if name in space.distributions:
        return space.distributions[name].items
    return [Branch(Choice((space.defaults[name],)))]


def _get_text(branch: Branch) -> str | None:
    return branch.condition.text if branch.condition else None


def _get_domain(space: SearchSpace, name: str, params: Params) -> Distribution:
    return space.find_active(name, params) or Choice((space.defaults[name],))
