"""The trial interface, which the built-in loop and training functions both implement."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from tidetune.core import messages

TrainingSpec = messages.TrialSpec | messages.ConfirmationSpec


class DivergedError(Exception):
    pass


class DeviceError(Exception):
    """A GPU was assigned, but PyTorch cannot compute on it."""


@dataclass(frozen=True)
class TrainingResult:
    """The best epoch of a finished run."""

    epoch: int
    metrics: dict[str, float]
    files: Iterable[tuple[str, bytes]] | None
    """The checkpoint, read lazily and before `Training.close`. None if none was saved."""
    fitted: dict[str, Any] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)


class Training(Protocol):
    """One run with one set of hyperparameters and one seed, advanced an epoch at a time."""

    @property
    def is_finished(self) -> bool: ...

    def run_epoch(self) -> messages.EpochResult | None:
        """Return None if the run finished instead, before its last epoch."""

    def can_dump_state(self, is_stopping: bool) -> bool:
        """Return whether this epoch's state may replace the stored state."""

    def dump_state(self) -> bytes:
        """Return the `state` from which `Backend.start_training` continues."""

    def get_result(self) -> TrainingResult: ...

    def score_confirmation(self) -> messages.ConfirmationResult:
        """Score the best epoch of a finished run, on held-out groups if there are any."""

    def close(self) -> None: ...


class Backend(Protocol):
    """Runs one search's model in one worker."""

    def start_training(self, run: TrainingSpec, state: bytes | None = None) -> Training: ...

    def score_test_split(self, uri: str, identity: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return `TrialRow.test` for the checkpoint at `uri`, or None without a test split."""

    def execute_custom_run(self, run: messages.RunSpec) -> Iterator[messages.Result]:
        """Execute a kind of run that only this backend has, such as screening."""

    def is_device_broken(self) -> bool: ...

    def close(self) -> None: ...
