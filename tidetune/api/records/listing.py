"""List searches, with filters."""

import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tidetune.core.errors import InputError
from tidetune.storage.record.annotations import normalize_tag
from tidetune.storage.record.repository import DELETING_STATE, RecordRepository
from tidetune.storage.record.summaries import SearchSummary

_STATES = ("pending", "running", "succeeded", "failed", "stopped", "interrupted", DELETING_STATE)
_LEASE_FIELDS = ("driver", "heartbeat_at", "ablating")


def list_searches(
    *,
    tags: str | Sequence[str] = (),
    states: str | Sequence[str] = (),
    model: str | None = None,
    name: str | None = None,
    newer_than: str | timedelta | None = None,
    older_than: str | timedelta | None = None,
    store: str | Path | None = None,
    db: str | None = None,
    on_error: Callable[[str, Exception], None] | None = None,
) -> list[dict[str, Any]]:
    """Return the summary of each search that passes every filter, oldest first.

    A search must have all of `tags`, and one of `states`. `model` and `name` match a substring or,
    with wildcards, the whole text, ignoring case. Ages, such as "7d", count from the start.
    `on_error` receives the name and error of an unreadable record. By default, the error is raised.
    """
    required_tags = set(map(normalize_tag, [tags] if isinstance(tags, str) else tags))
    states = [state.lower() for state in ([states] if isinstance(states, str) else states)]
    for state in states:
        if state not in _STATES:
            raise InputError(f"There is no state {state!r}. Use one of {', '.join(_STATES)}.")
    max_age = float("inf") if newer_than is None else _parse_age(newer_than)
    min_age = float("-inf") if older_than is None else _parse_age(older_than)

    def passes_filters(search: SearchSummary) -> bool:
        return (
            required_tags.issubset(search.tags)
            and (not states or search.state in states)
            and _matches_pattern(search.model, model)
            and _matches_pattern(search.name, name)
            and min_age <= time.time() - search.created_at <= max_age
        )

    summaries = RecordRepository(store, db).list_summaries(on_error)
    return list(map(summary_to_dict, filter(passes_filters, summaries)))


def summary_to_dict(summary: SearchSummary) -> dict[str, Any]:
    values = {name: value for name, value in vars(summary).items() if name not in _LEASE_FIELDS}
    return values | {name: to_iso_time(values[name]) for name in ("created_at", "finished_at")}


def to_iso_time(seconds: float | None) -> str | None:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds") if seconds else None


def _matches_pattern(text: str, pattern: str | None) -> bool:
    text, pattern = text.lower(), (pattern or "").lower()
    return pattern in text or fnmatchcase(text, pattern)


def _parse_age(age: str | timedelta) -> float:
    if isinstance(age, timedelta):
        return age.total_seconds()
    from pydantic import TypeAdapter, ValidationError  # slow to import

    from tidetune.search_spaces.schema import Seconds

    try:
        return TypeAdapter(Seconds).validate_python(age)
    except ValidationError:
        raise InputError(f"Cannot read the age {age!r}. Write it as 30m, 12h or 7d.") from None
