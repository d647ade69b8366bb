"""Parses a search file's `space` and `constraints` into a satisfiable SearchSpace."""

import random

from tidetune.search_spaces.branches import Branches, parse_branches
from tidetune.search_spaces.document import ErrorCollector
from tidetune.search_spaces.errors import ConfigValidationError, KeyPath, format_suggestion
from tidetune.search_spaces.expressions import Expression
from tidetune.search_spaces.hyperparameters import TaskSpec
from tidetune.search_spaces.schema import SearchFile
from tidetune.search_spaces.space import MAX_DRAWS, MAX_GRID, SearchSpace
from tidetune.search_spaces.values import describe_value

_PROBE_COUNT = 200


def parse_space(spec: SearchFile, task: TaskSpec, errors: ErrorCollector) -> SearchSpace:
    distributions: dict[str, Branches] = {}
    expressions, rules = [], []

    def parse_expression(text: object, path: KeyPath) -> Expression:
        expressions.append(_parse_expression(text, task, path))
        return expressions[-1]

    for name, entry in spec.space.items():
        path = ("space", name)
        with errors.collect_error():
            hyperparameter = task.get_hyperparameter(name, path)
            distributions[name] = parse_branches(entry, hyperparameter, path, parse_expression)
    texts: list[tuple[str, KeyPath]] = [(rule, ("space",)) for rule in task.rules]
    texts += [(text, ("constraints", index)) for index, text in enumerate(spec.constraints)]
    for text, key_path in texts:
        with errors.collect_error():
            rules.append(parse_expression(text, key_path))
    for expression in expressions:
        for name in expression.get_equality_operands() & distributions.keys():
            with errors.collect_error():
                _check_distinguishable(name, distributions[name], expression)
    errors.raise_errors()
    with errors.collect_error():
        space = SearchSpace(task.defaults, distributions, rules)
        _check_satisfiable(space)
    errors.raise_errors()
    return space


def _parse_expression(text: object, task: TaskSpec, path: KeyPath) -> Expression:
    expression = Expression(text, task.hyperparameters, path)
    for name, literal in expression.get_string_comparisons():
        choices = task.hyperparameters[name].choices if name in task.hyperparameters else None
        if choices and literal not in choices:
            hint = format_suggestion(literal, map(describe_value, choices))
            raise ConfigValidationError(path, f"`{name}` is never '{literal}'. {hint}")
    return expression


def _check_distinguishable(name: str, branches: Branches, expression: Expression) -> None:
    first_by_number: dict[float, float] = {}
    for value in branches.get_boundary_values():
        if isinstance(value, int | float):
            first = first_by_number.setdefault(value, value)
            if type(first) is not type(value):
                left, right = describe_value(first), describe_value(value)
                raise ConfigValidationError(
                    expression.path,
                    f"`{expression.text}` cannot distinguish the values {left} and {right} of "
                    f"{name}. Compare with `is` or `is not`, as in `{name} is {right}`.",
                )


def _check_satisfiable(space: SearchSpace) -> None:
    rng = random.Random(0)
    probes = [space.sample_unconstrained(rng) for _ in range(_PROBE_COUNT)]
    # Evaluating every constraint on `probes` also detects type errors before any training.
    pass_counts = [sum(rule.is_satisfied(params) for params in probes) for rule in space.rules]
    if space.sample_feasible(rng) is None:
        rule = space.rules[pass_counts.index(min(pass_counts))]
        subject = (
            "no point" if space.combination_count <= MAX_GRID else f"none of {MAX_DRAWS:,} draws"
        )
        qualifier = " along with the other constraints" if min(pass_counts) else ""
        raise ConfigValidationError(
            rule.path,
            f"the space is unsatisfiable: {subject} in it satisfies `{rule.text}`{qualifier}. "
            f"Change the values of {', '.join(sorted(rule.names))}, or the constraint.",
        )
