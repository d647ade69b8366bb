"""Deferred imports of optional dependencies."""

import importlib
from typing import Any

from tidetune.core.errors import InputError


def import_optional(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or raise `InputError` with the command that installs `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {error.name or module}, which is not installed. "
            f'In tidetune\'s checkout, run: pip install ".[{extra}]"'
        ) from error
