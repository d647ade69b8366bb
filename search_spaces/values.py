"""Hyperparameter values: JSON data, compared by type as well as by value."""

import copy
import json
import re
from collections.abc import Hashable, Iterator, Mapping
from itertools import islice
from typing import Any

from tidetune.search_spaces.errors import ConfigValidationError, KeyPath

type Value = bool | int | float | str | list[Value] | dict[str, Value] | None

MAX_VALUE_DEPTH = 4
MAX_VALUE_ITEMS = 256
MAX_MAGNITUDE = 2**53
"""PostgreSQL's JSONB returns a larger float as an integer."""

_UNSTORABLE_CHARACTERS = re.compile("[\0\ud800-\udfff]")


def get_value_key(value: Any) -> Hashable:
    """Return a key that distinguishes 1, 1.0 and true, and ignores the order of mapping keys."""
    if isinstance(value, list | tuple):
        return "list", tuple(map(get_value_key, value))
    if isinstance(value, dict):
        return "dict", frozenset((key, get_value_key(item)) for key, item in value.items())
    return "float" if isinstance(value, float) else type(value).__name__, value


def is_same_value(left: Any, right: Any) -> bool:
    return get_value_key(left) == get_value_key(right)


def copy_value(value: Value) -> Value:
    return copy.deepcopy(value) if isinstance(value, list | dict) else value


def describe_value(value: Any) -> str:
    """Return text unquoted, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, default=repr)


def iter_nested_values(value: Any) -> Iterator[Any]:
    """Yield `value` and every list, mapping and scalar in it, breadth first."""
    queue = [value]
    for item in queue:
        yield item
        if isinstance(item, Mapping):
            queue += item.values()
        elif isinstance(item, list | tuple):
            queue += item


def to_storable_value(value: Any, path: KeyPath) -> Value:
    """Return a copy of `value` with tuples as lists. Raise if the record would alter it."""
    if any(True for _ in islice(iter_nested_values(value), MAX_VALUE_ITEMS + 1, None)):
        raise ConfigValidationError(
            path,
            f"a value may hold at most {MAX_VALUE_ITEMS} items. Give it a name, and look the name "
            "up in the model.",
        )
    return _convert_value(value, path, 0)


def _convert_value(value: Any, path: KeyPath, depth: int) -> Value:
    if isinstance(value, list | tuple | Mapping) and depth == MAX_VALUE_DEPTH:
        raise ConfigValidationError(
            path, f"a value may nest at most {MAX_VALUE_DEPTH} levels deep. Flatten it."
        )
    if isinstance(value, list | tuple):
        return [_convert_value(item, (*path, index), depth + 1) for index, item in enumerate(value)]
    if isinstance(value, Mapping):
        for key in value:
            if type(key) is not str or _UNSTORABLE_CHARACTERS.search(key):
                raise ConfigValidationError(path, f"the key {key!r:.60} is invalid. Use text.")
        return {key: _convert_value(item, (*path, key), depth + 1) for key, item in value.items()}
    if type(value) is str and _UNSTORABLE_CHARACTERS.search(value):
        raise ConfigValidationError(path, "text cannot hold a NUL or a lone surrogate. Remove it.")
    if type(value) in (int, float) and not abs(value) < MAX_MAGNITUDE:
        raise ConfigValidationError(
            path, f"cannot take {value!r:.60}. Give a number whose magnitude is below 2**53."
        )
    if value is not None and type(value) not in (bool, int, float, str):
        raise ConfigValidationError(
            path,
            f"{value!r:.80} cannot be recorded. Give a number, text, true, false, null, or a list "
            "or mapping of those. For an object, give a name and look it up in the model.",
        )
    return value
