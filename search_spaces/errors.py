"""Validation errors in a search file."""

import difflib
from collections.abc import Iterable

KeyPath = tuple[str | int, ...]


class ConfigValidationError(Exception):
    """A cause and its fix at key `path`. `Document.build_error` adds the file and line."""

    def __init__(self, path: KeyPath, message: str) -> None:
        super().__init__(message)
        self.path = path


class SearchFileError(Exception):
    """All validation errors, formatted one per line."""


def format_suggestion(value: object, candidates: Iterable[str]) -> str:
    candidates = list(candidates)
    matches = difflib.get_close_matches(str(value).strip().lower(), candidates, n=1)
    return f"Did you mean `{matches[0]}`?" if matches else f"Use one of: {', '.join(candidates)}."
