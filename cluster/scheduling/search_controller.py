"""The phases of a search, from screening to test evaluation. Independent of Ray."""

import math
import time
from collections.abc import Iterator

from tidetune.analysis.importance import analyze_effects
from tidetune.cluster.scheduling.checkpoint_manager import CheckpointManager
from tidetune.cluster.scheduling.confirmation_phase import Confirmation
from tidetune.cluster.scheduling.controller import Controller, Phase
from tidetune.cluster.scheduling.holdout_phase import HoldoutPhase
from tidetune.cluster.scheduling.screening_phase import ScreeningPhase
from tidetune.cluster.scheduling.trial_phase import TrialPhase
from tidetune.core.errors import SearchFailedError
from tidetune.core.observer import Observer
from tidetune.core.rows import BASELINE_TRIAL
from tidetune.storage.record.writer import RecordWriter
from tidetune.training.run_context import RunContext

_CLOSE_TIMEOUT_SECONDS = 10


class SearchController(Controller):
    def __init__(self, context: RunContext, record: RecordWriter, observer: Observer) -> None:
        config = context.config
        self._config, self._context, self._record = config, context, record
        self.trials = {row.number: row for row in record.get_trials()}
        for row in self.trials.values():
            row.params = config.space.restore_params(row.params)
            row.state = row.state if row.is_finished else "interrupted"
        record.write(*(row for row in self.trials.values() if not row.is_finished))
        self._delete_orphans()
        self._manager = CheckpointManager(
            config.spec, record, context.checkpoints, self.trials.values()
        )
        super().__init__(self._iter_phases(observer), observer)

    @property
    def _has_pending_writes(self) -> bool:
        return self._manager.is_busy

    def raise_if_failed(self) -> None:
        if self._manager.error:
            raise self._manager.error

    def report_durable_results(self) -> None:
        self._manager.poll_states()
        super().report_durable_results()

    def close(self) -> None:
        """Wait up to `_CLOSE_TIMEOUT_SECONDS` for commits. A trial that times out is resumable."""
        self._manager.close(_CLOSE_TIMEOUT_SECONDS)

    def _iter_phases(self, observer: Observer) -> Iterator[Phase]:
        config, leaderboard = self._config, self._manager.leaderboard
        deadline = time.time() + (config.spec.budget.time or math.inf)
        trials = TrialPhase(
            config, self._record, self._manager, self.trials, observer.trial_ended, deadline
        )
        observer.searching(config, self.trials)
        yield (
            ScreeningPhase(config, self._record, trials, observer) if config.spec.screen else trials
        )
        if trials.exhausted:
            observer.say(f"The space is exhausted after {len(self.trials)} trials.")
        elif trials.is_past_deadline:
            observer.say(f"`budget.time` expired. `tidetune resume {config.name}` continues.")
        if leaderboard.best_trial is None:
            raise SearchFailedError(self._format_no_winner_error())
        baseline = None if config.baseline is None else self.trials[BASELINE_TRIAL]
        group_count = self._context.confirm_group_count
        confirmation = Confirmation(config, self._record, leaderboard, baseline, group_count)
        outcome = {
            "best": leaderboard.best_trial,
            **(yield from confirmation.iter_phases(observer)),
        }
        test_rows = [self.trials[outcome["best"]], *filter(None, [baseline])]
        if config.scores_held_out_groups:
            subjects = "the winner and the baseline" if baseline else "the winner"
            observer.stage(f"Scoring {subjects} on the test split")
            yield HoldoutPhase(test_rows)
        leaderboard.incumbents = [test_rows[0]]
        # An extended search may still confirm the baseline as the winner.
        retained = leaderboard.get_retained_trials() | (
            {BASELINE_TRIAL} if baseline and config.spec.confirm else set()
        )
        outcome |= analyze_effects(
            config, list(self.trials.values()), self._record.get_epochs(epoch_numbers=[1])
        )
        self._manager.retain_checkpoints(retained, *test_rows, **outcome)
        self._delete_orphans()

    def _format_no_winner_error(self) -> str:
        first = next((row for row in self.trials.values() if row.error), None)
        if first:
            return f"No trial succeeded. The first error, in trial {first.number}: {first.error}"
        if not any(row.is_finished for row in self.trials.values()):
            return (
                f"No trial finished in time. Continue with `tidetune resume {self._config.name}`."
            )
        return (
            "No trial that satisfies the constraints completed. "
            f"Add some with `tidetune resume {self._config.name} --trials N`."
        )

    def _delete_orphans(self) -> None:
        self._context.checkpoints.delete_orphans(
            retained=[row.number for row in self.trials.values() if row.checkpoint],
            unfinished=[row.number for row in self.trials.values() if not row.is_finished],
        )
