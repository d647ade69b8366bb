"""Commits workers' uploads and retains the best checkpoints, with I/O off the scheduling thread."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tidetune.core.messages import Upload
from tidetune.core.rows import ChildRow, TrialRow
from tidetune.core.utils.background_queue import BackgroundQueue, call_in_order
from tidetune.search_spaces.schema import SearchFile
from tidetune.storage.checkpoints import CheckpointStore
from tidetune.storage.record.group_commit import GroupCommitter
from tidetune.storage.record.writer import RecordWriter
from tidetune.tuning.leaderboard import Leaderboard

_POLL_INTERVAL_SECONDS = 0.5
_UPLOAD_TIMEOUT_SECONDS = 3600
"""After this, an upload's worker is presumed lost. A later arrival is deleted on close."""


@dataclass(eq=False)
class _PendingState:
    upload: Upload
    is_obsolete: bool = False
    """Whether the trial has finished or committed a later state, so that this one is deleted."""
    created_at: float = field(default_factory=time.monotonic)


class CheckpointManager:
    """Runs trials' record writes and checkpoint commits in order, on one background thread.

    A trial is recorded as completed only after its weights are stored, and weights are deleted only
    after the record stops listing them. After a driver crash, every listed checkpoint is therefore
    complete, and the best completed trials have one.
    """

    def __init__(
        self,
        spec: SearchFile,
        record: RecordWriter,
        checkpoints: CheckpointStore,
        recorded: Iterable[TrialRow],
    ) -> None:
        self._record, self._checkpoints = record, checkpoints
        self.leaderboard = Leaderboard(spec)
        self._stored: dict[int, TrialRow] = {}
        for row in recorded:
            self.leaderboard.add_trial(row)
            # A trial from before epochs were added has no merit, and its checkpoint is permanent.
            is_evictable = row.merit is not None or row.number == self.leaderboard.baseline_number
            if row.checkpoint and is_evictable:
                self._stored[row.number] = row
        self.retention_threshold = self.leaderboard.get_retention_threshold()
        self._pending_states: list[_PendingState] = []  # only the background thread changes it
        self._next_poll_at = 0.0
        self._unwritten_rows: deque[ChildRow] = deque()
        self._committer = GroupCommitter(record.publish)
        self._operations = BackgroundQueue[Callable[[], object]]("checkpoints", call_in_order)

    @property
    def error(self) -> Exception | None:
        return self._operations.error or self._committer.error

    @property
    def is_busy(self) -> bool:
        return self._operations.is_busy or self._committer.is_busy

    def write_rows(self, *rows: ChildRow) -> None:
        """Record copies of `rows` in the background, so that no worker waits for a disk sync."""
        self._unwritten_rows.extend([replace(row) for row in rows])
        self._operations.put(self._flush_rows)

    def complete_trial(
        self, row: TrialRow, upload: Upload | None, metadata: Mapping[str, Any]
    ) -> None:
        def commit_checkpoint() -> None:
            dominated = self.leaderboard.add_trial(row)
            # The baseline is evaluated on the test split regardless of its rank.
            retained = self.leaderboard.get_retained_trials()
            if self.leaderboard.baseline_number is not None:
                retained.add(self.leaderboard.baseline_number)
            if upload and row.number in retained:  # a training function need not save any
                self._record.write()  # raises if another driver has taken over
                row.checkpoint = self._checkpoints.commit_checkpoint(upload, metadata)
                self._stored[row.number] = row
            elif upload:
                self._checkpoints.delete_upload(upload)
            best = self.leaderboard.best_trial
            if evicted := self._unlist_checkpoints(retained, row, *dominated, best=best):
                self._committer.request_commit(lambda: self._delete_checkpoints(evicted))
            self.retention_threshold = self.leaderboard.get_retention_threshold()

        self._operations.put(commit_checkpoint)

    def commit_trial(self, number: int, has_state: bool, on_durable: Callable[[], None]) -> None:
        """Make the finished trial `number` durable, call `on_durable` and delete its state."""

        def finish_commit() -> None:
            on_durable()
            if has_state:
                self._checkpoints.delete_state(number)

        def request_commit() -> None:
            self._mark_obsolete(self._pending_states, number)
            self._committer.request_commit(finish_commit)

        self._operations.put(request_commit)

    def retain_checkpoints(self, numbers: set[int], *rows: TrialRow, **columns: Any) -> None:
        """Write `rows` and `columns`, and delete checkpoints of trials not in `numbers`."""
        if evicted := self._unlist_checkpoints(numbers, *rows, **columns):
            self._record.publish()
            self._delete_checkpoints(evicted)

    def add_state(self, upload: Upload, is_obsolete: bool = False) -> None:
        """Commit the resume state in `upload` once it arrives, or delete it if `is_obsolete`."""
        pending = _PendingState(upload, is_obsolete)
        self._operations.put(lambda: self._pending_states.append(pending))

    def poll_states(self) -> None:
        """Call this periodically. A worker cannot report an upload's end during an epoch."""
        if self._pending_states and time.monotonic() >= self._next_poll_at:
            self._next_poll_at = math.inf  # until this poll has run
            self._operations.put(self._commit_states)

    def wait_until_idle(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self.is_busy and time.monotonic() < deadline:
            time.sleep(0.005)

    def close(self, timeout: float) -> None:
        """Commit the states that have arrived, and delete all other uploads."""
        self._operations.put(self._commit_states)
        self._operations.put(self._checkpoints.delete_session_uploads)
        self.wait_until_idle(timeout)
        self._operations.close()
        self._committer.close()

    def _flush_rows(self) -> None:
        if rows := [self._unwritten_rows.popleft() for _ in range(len(self._unwritten_rows))]:
            self._record.write(*rows)

    def _commit_states(self) -> None:
        """Visit the newest first, so that each trial commits only its latest state."""
        for index, state in reversed(list(enumerate(self._pending_states))):
            if not self._checkpoints.is_state_uploaded(state.upload):
                if time.monotonic() < state.created_at + _UPLOAD_TIMEOUT_SECONDS:
                    continue
            elif state.is_obsolete:
                self._checkpoints.delete_upload(state.upload)
            else:
                self._record.write()  # raises if another driver has taken over
                self._checkpoints.commit_state(state.upload)
                self._mark_obsolete(self._pending_states[:index], state.upload.trial)
            del self._pending_states[index]
        self._next_poll_at = time.monotonic() + _POLL_INTERVAL_SECONDS

    @staticmethod
    def _mark_obsolete(states: Iterable[_PendingState], number: int) -> None:
        for state in states:
            state.is_obsolete |= state.upload.trial == number

    def _unlist_checkpoints(self, retained: set[int], *rows: TrialRow, **columns: Any) -> list[int]:
        evicted = [self._stored.pop(number) for number in self._stored.keys() - retained]
        for row in evicted:
            row.checkpoint = None
        self._record.write(*{row.number: row for row in (*rows, *evicted)}.values(), **columns)
        return [row.number for row in evicted]

    def _delete_checkpoints(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._checkpoints.delete(number)
