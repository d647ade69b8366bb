"""Makes text from a task safe to store and to print."""

import re
import traceback

from tidetune.core.errors import TaskError

_SURROGATES = re.compile("[\ud800-\udfff]")
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


def _escape_match(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def escape_surrogates(text: str) -> str:
    """Backslash-escape lone surrogates, which UTF-8 cannot encode."""
    return _SURROGATES.sub(_escape_match, text)


def escape_unprintable(text: str) -> str:
    """Backslash-escape lone surrogates, and control characters except tabs and line endings."""
    return _CONTROL_CHARACTERS.sub(_escape_match, escape_surrogates(text))


def sanitize_message(text: str, max_length: int = 2000) -> str:
    """Escape `text`, and omit its middle if it has more than `max_length` characters."""
    if len(text) > max_length:
        text = f"{text[: max_length // 2]} [...] {text[-max_length // 4 :]}"
    return escape_unprintable(text)


def get_error_text(error: BaseException) -> str:
    """Return `str(error)`, sanitized, even if `__str__` raises."""
    try:
        return sanitize_message("".join([str(error), ""]))  # `join` discards a subclass of str
    except BaseException:
        return "<exception str() failed>"


def format_trace(error: BaseException, chain: bool = True) -> str:
    try:
        lines = traceback.format_exception(error, chain=chain)
    except BaseException:  # raised by an attribute of `error`, such as `__notes__`
        lines = traceback.format_tb(error.__traceback__)
    return sanitize_message("".join(lines), max_length=50_000)


def format_error(error: BaseException) -> str:
    text = get_error_text(error)
    return text if isinstance(error, TaskError) else f"{type(error).__name__}: {text}"
