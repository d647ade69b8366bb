"""Finds the trial that a number, "best" or "baseline" names."""

import re

from tidetune.core.errors import InputError, SearchFailedError
from tidetune.core.rows import SearchRow, TrialRow
from tidetune.storage.record.reader import Record


def get_best_number(search: SearchRow) -> int:
    if search.best is None:
        reason = search.error or f"It is {search.state}."
        raise SearchFailedError(f"The search {search.name} has no completed trial. {reason}")
    return search.best


def select_trial(record: Record, selector: int | str) -> TrialRow:
    name, number = record.name, None
    if selector == "best":
        number = get_best_number(record.get_search())
    elif selector == "baseline":
        number = record.get_search().baseline_number
    elif re.fullmatch(r"-?[0-9]{1,100}", str(selector)):
        number = int(selector)
    else:
        raise InputError(
            f"Cannot read the trial {selector!r:.60}. "
            f"Write {name}:3, {name}:best or {name}:baseline."
        )
    if number is None:
        raise InputError(f"The search {name} has no baseline.")
    if (trial := record.get_trial(number)) is None:
        raise InputError(
            f"The search {name} has no trial {number}. `tidetune trials {name}` lists them."
        )
    return trial
