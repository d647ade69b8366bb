"""Progress callbacks for a search."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tidetune.core.rows import TrialRow
    from tidetune.search_spaces.config import SearchConfig


class Observer:
    """No-op base class. The CLI's subclass renders the live table."""

    def say(self, text: str) -> None:
        """Log the one-line message `text`."""

    def step(self, text: str) -> None:
        """Log a completed step of the current stage. Live displays show the count instead."""

    def stage(self, text: str, progress: Callable[[], tuple[int, int]] | None = None) -> None:
        """Start the stage `text`. `progress` returns the completed and total counts."""

    def searching(self, search: SearchConfig, trials: Mapping[int, TrialRow]) -> None:
        """Called before the first trial starts. The driver continues to mutate `trials`."""

    def trial_ended(self, row: TrialRow) -> None:
        pass
