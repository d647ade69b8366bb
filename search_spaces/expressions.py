"""Conditions and constraints: expressions over hyperparameters, evaluated without `eval`."""

import ast
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from simpleeval import DEFAULT_OPERATORS, EvalWithCompoundTypes

from tidetune.search_spaces.errors import ConfigValidationError, KeyPath, format_suggestion
from tidetune.search_spaces.values import is_same_value

MAX_LENGTH = 300
_CONSTANTS = {"true": True, "false": False, "null": None}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "min": min,
    "max": max,
    "len": len,
    "sum": sum,
}
_ALLOWED_NODES = (
    *(ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call),
    *(ast.Name, ast.Constant, ast.List, ast.Tuple, ast.Dict, ast.Subscript, ast.Load),
    *(ast.And, ast.Or, ast.Not, ast.USub, ast.UAdd),
    *(ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod),
    *(ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.In, ast.NotIn),
    *(ast.Is, ast.IsNot),
)


def _restrict_to_numbers(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Restrict `function` to numbers: `*` and `%` on strings or lists can exhaust memory."""

    def apply_operator(left: Any, right: Any) -> Any:
        if not (isinstance(left, int | float) and isinstance(right, int | float)):
            raise TypeError("arithmetic needs numbers")
        return function(left, right)

    return apply_operator


_OPERATORS = DEFAULT_OPERATORS | {
    ast.Mult: _restrict_to_numbers(operator.mul),
    ast.Mod: _restrict_to_numbers(operator.mod),
    ast.Is: is_same_value,
    ast.IsNot: lambda left, right: not is_same_value(left, right),
}


class Expression:
    def __init__(
        self, text: object, param_names: Collection[str], path: KeyPath, limit_length: bool = True
    ) -> None:
        self.text, self.path = str(text), path
        example = 'Write a comparison, such as "layers > 2" or "width % heads == 0".'
        if limit_length and len(self.text) > MAX_LENGTH:
            raise ConfigValidationError(
                path, f"an expression may have {MAX_LENGTH} characters. Split it."
            )
        try:
            self._tree = ast.parse(self.text.strip(), mode="eval").body
        except SyntaxError, ValueError, RecursionError, MemoryError:
            raise ConfigValidationError(path, f"cannot parse `{self.text}`. {example}") from None
        nodes = list(ast.walk(self._tree))
        callees = [node.func for node in nodes if isinstance(node, ast.Call)]
        if not all(isinstance(node, _ALLOWED_NODES) for node in nodes) or not all(
            getattr(function, "id", None) in _FUNCTIONS for function in callees
        ):
            raise ConfigValidationError(
                path,
                f"`{self.text}` may use only hyperparameters, numbers, quoted strings, lists, "
                "mappings, indexes, + - * / // %, comparisons, in, is, and, or, not, abs, min, "
                "max, len and sum.",
            )
        names = {node.id for node in nodes if isinstance(node, ast.Name) and node not in callees}
        self.names = names - _CONSTANTS.keys()
        for name in sorted(self.names - set(param_names)):
            hint = f"{format_suggestion(name, param_names)} Text needs quotes, as in '{name}'."
            raise ConfigValidationError(path, f"`{name}` is not a hyperparameter. {hint}")
        self._evaluator = EvalWithCompoundTypes(_OPERATORS, dict(_FUNCTIONS))

    def __reduce__(self) -> tuple[type, tuple]:
        return Expression, (self.text, self.names, self.path, False)  # the evaluator holds closures

    @staticmethod
    def build_first_match(
        own: Expression | None, earlier: Sequence[Expression]
    ) -> Expression | None:
        """Return the condition that `own` is satisfied and none of `earlier` is."""
        if not earlier:
            return own
        # `own` is evaluated last, so that it may assume that the earlier ones are false.
        nodes: list[ast.expr] = [ast.UnaryOp(ast.Not(), part._tree) for part in earlier]
        nodes += [own._tree] if own else []
        return Expression._join_nodes(ast.And(), nodes, [*earlier, own] if own else earlier)

    @staticmethod
    def build_any(parts: Sequence[Expression]) -> Expression:
        if len(parts) == 1:
            return parts[0]
        return Expression._join_nodes(ast.Or(), [part._tree for part in parts], parts)

    @staticmethod
    def _join_nodes(
        operation: ast.boolop, nodes: list[ast.expr], parts: Sequence[Expression]
    ) -> Expression:
        text = ast.unparse(ast.BoolOp(operation, nodes) if len(nodes) > 1 else nodes[0])
        names = {name for part in parts for name in part.names}
        return Expression(text, names, parts[-1].path, limit_length=False)

    def get_equality_operands(self) -> set[str]:
        """Return the hyperparameters that ==, != or in compares, none of which considers type."""
        operators = ast.Eq | ast.NotEq | ast.In | ast.NotIn
        return {
            operand.id
            for node in ast.walk(self._tree)
            if isinstance(node, ast.Compare) and any(isinstance(op, operators) for op in node.ops)
            for operand in (node.left, *node.comparators)
            if isinstance(operand, ast.Name)
        }

    def get_string_comparisons(self) -> list[tuple[str, str]]:
        """Return the (hyperparameter, string literal) pairs that are compared, to detect typos."""
        pairs = []
        for comparison in ast.walk(self._tree):
            if isinstance(comparison, ast.Compare) and isinstance(comparison.left, ast.Name):
                operands = (
                    item
                    for node in comparison.comparators
                    for item in getattr(node, "elts", [node])
                )
                constants = (node for node in operands if isinstance(node, ast.Constant))
                texts = [node.value for node in constants if isinstance(node.value, str)]
                pairs += [(comparison.left.id, text) for text in texts]
        return pairs

    def is_satisfied(self, values: Mapping[str, Any]) -> bool:
        self._evaluator.names = {**_CONSTANTS, **values}
        try:
            result = self._evaluator.eval(self.text, self._tree)
        except ArithmeticError, LookupError:
            return False  # division by zero, or an index that this list or mapping lacks
        except (TypeError, ValueError) as error:
            null_names = sorted(name for name in self.names if values.get(name) is None)
            hint = f" Test `{null_names[0]} is null` first." if null_names else ""
            raise ConfigValidationError(
                self.path, f"`{self.text}` mixes values of different types ({error}).{hint}"
            ) from None
        if not isinstance(result, bool):
            raise ConfigValidationError(
                self.path, f"`{self.text}` gives {result!r}, not true or false. Add a comparison."
            )
        return result
