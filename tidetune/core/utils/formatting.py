"""Number formatting shared by the CLI, the model card and the report."""

import json
from typing import Any


def format_value(value: Any) -> str:
    """Format a float to four significant digits, an int with thousands separators, None as "-"."""
    if value is None:
        return "-"
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, float):
        return f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)


def format_param(value: Any) -> str:
    """Format a hyperparameter's value so that 1, 1.0, true and null are distinct."""
    if isinstance(value, float):
        return repr(value) if value.is_integer() else format_value(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
