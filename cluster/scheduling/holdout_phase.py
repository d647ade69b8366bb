"""Scores the winner and the baseline on the test split."""

from collections.abc import Iterable

from tidetune.cluster.scheduling.controller import QueuedPhase
from tidetune.core import messages
from tidetune.core.errors import SearchFailedError
from tidetune.core.rows import TrialRow


class HoldoutPhase(QueuedPhase):
    """Evaluates the checkpointed trials in `rows` that have no test metrics yet."""

    def __init__(self, rows: Iterable[TrialRow]) -> None:
        self._rows = {row.number: row for row in rows if row.checkpoint and row.test is None}
        super().__init__([messages.HoldoutSpec(tuple(self._rows))] if self._rows else [])

    def on_result(self, run: messages.RunSpec, result: messages.Result) -> bool:
        if isinstance(result, messages.Failure):
            raise SearchFailedError(f"The test split could not be scored. {result.message}")
        assert isinstance(result, messages.HoldoutResult)
        for number, scores in result.by_trial.items():
            self._rows[number].test = scores
        return False
