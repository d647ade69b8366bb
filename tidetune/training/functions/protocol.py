"""The messages between a worker and the threads or processes (ranks) that run its function."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


class Channel(Protocol):
    def send(self, message: Any, /) -> None: ...

    def recv(self) -> Any:
        """Raise EOFError once the other side has closed the channel."""


@dataclass(frozen=True)
class Train:
    """Calls the function. The reply is `Reported`, `Returned` or a `Failure`."""

    number: int
    params: dict[str, Any]
    seed: int
    start_epoch: int = 0
    resume_directory: Path | None = None


@dataclass(frozen=True)
class Evaluate:
    """Calls the function's evaluator on rank 0. The reply is `Scores`, None or a `Failure`."""

    params: dict[str, Any]
    directory: Path
    split: str
    metric: str | None
    """The only metric to resample. None selects all."""


@dataclass(frozen=True)
class Save:
    """Rank `n` saves into `directory / str(n)`. The reply is None or a `Failure`."""

    directory: Path


@dataclass(frozen=True)
class Continue:
    """Returns from `Trial.report`, or raises TrialStopped there if `should_stop`."""

    should_stop: bool = False


@dataclass(frozen=True)
class Reported:
    metrics: dict[str, float]
    has_checkpoint: bool
    has_resumed: bool
    """Whether the function has read `Trial.resume_directory`."""
    seconds: float
    memory_bytes: float
    device: str


@dataclass(frozen=True)
class Returned:
    report: Reported
    """Has the returned metrics, if any."""


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    resampled: dict[str, list[float]]
    groups: Any
    """The distinct groups' hashes, as an array."""
