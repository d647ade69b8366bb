"""Diagnostics collected while reading input files."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Diagnostics:
    """Counts of dropped records by reason, and notes on the reader's assumptions."""

    dropped: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def count_dropped(self, reason: str, count: int | np.integer) -> None:
        if count:
            self.dropped[reason] += int(count)

    def add_note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def format_dropped(self) -> str:
        return "; ".join(f"{count:,} {reason}" for reason, count in self.dropped.most_common())
