"""Progress callback for long-running imports."""

from collections.abc import Callable

ProgressCallback = Callable[[str, int, int], None]
"""Called with the stage name, the completed count and the total count."""


def ignore_progress(stage: str, completed: int, total: int) -> None:
    pass
