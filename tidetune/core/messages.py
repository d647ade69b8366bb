"""The messages between the driver and its workers. Imports neither torch nor Ray."""

from dataclasses import dataclass, field
from typing import Any

from tidetune.core.ablation import Assessor, Variant
from tidetune.core.rows import EpochRow
from tidetune.core.utils.text import sanitize_message


@dataclass(frozen=True)
class TrialSpec:
    number: int
    params: dict[str, Any]
    seed: int
    resumed: bool = False
    retention_threshold: tuple[float, float] | None = None
    """Weights with a lower rank key would not be retained, so the worker does not store them."""
    deadline: float = float("inf")
    """Unix time after which the trial is interrupted, so the worker saves its resume state."""
    is_baseline: bool = False
    """The baseline runs past `deadline`."""

    def could_retain(self, rank_key: tuple[float, float]) -> bool:
        return self.retention_threshold is None or rank_key >= self.retention_threshold


@dataclass(frozen=True)
class ConfirmationSpec:
    number: int
    params: dict[str, Any]
    seed: int
    repeat: int


@dataclass(frozen=True)
class HoldoutSpec:
    """Evaluates the checkpoints of the trials in `numbers` on the test split."""

    numbers: tuple[int, ...]


@dataclass(frozen=True)
class CohortSpec:
    cohort: int
    members: tuple[dict[str, Any], ...]
    seed: int
    epochs: int


@dataclass(frozen=True)
class VariantSpec:
    """Trains one variant of an ablation, and scores it on the test split."""

    name: str
    repeat: int
    params: dict[str, Any]
    seed: int
    view_params: dict[str, Any]
    """The hyperparameters that select the data view."""
    variant: Variant
    assess: Assessor


@dataclass(frozen=True)
class CostSpec:
    """Measures each variant's latency and memory sequentially, on an exclusive device."""

    params: dict[str, dict[str, Any]]


RunSpec = TrialSpec | ConfirmationSpec | HoldoutSpec | CohortSpec | VariantSpec | CostSpec


@dataclass(frozen=True)
class Upload:
    """Blobs that a worker writes under a unique key prefix, for the driver to commit or delete."""

    trial: int
    directory: str
    digests: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each blob of a checkpoint, by name."""
    is_stored: bool = False
    """False if the worker may still be writing. It can then be lost before it finishes."""


@dataclass
class EpochResult:
    """Sent after an epoch."""

    epoch: EpochRow
    best_epoch: int
    best_metrics: dict[str, float]
    state: Upload | None = None


@dataclass
class TrialResult:
    """Sent after a trial's last epoch."""

    last_epoch: EpochResult | None
    """None if it was already sent, because a training function returned before `budget.epochs`."""
    fitted: dict[str, Any]
    details: dict[str, Any]
    checkpoint: Upload | None
    best: tuple[int, dict[str, float]] | None = None
    """The best epoch and its metrics. Required without `last_epoch`."""


@dataclass
class ConfirmationResult:
    score: float
    resampled: list[float]
    """Empty if `score` is a validation score, and not that of held-out groups."""
    seconds: float
    group_count: int | None = None
    """Set by a training function's evaluator, whose groups the driver may not know."""


@dataclass
class HoldoutResult:
    by_trial: dict[int, dict[str, Any]] = field(default_factory=dict)


@dataclass
class ScreeningResult:
    """Sent after each epoch of a cohort."""

    epoch: int
    metrics: list[Any]


@dataclass
class VariantResult:
    scores: dict[str, dict[str, Any]]
    counts: dict[str, Any]
    best_epoch: int | None
    seconds: float


@dataclass
class CostResult:
    by_variant: dict[str, dict[str, float]]
    device: str


@dataclass
class Failure:
    cause: str
    """diverged, raised, memory, damaged (corrupt checkpoint), lost (node or service failure),
    timeout (no progress for `stall_timeout`), deadline (no progress after `budget.time`),
    storage (a write to the store failed) or device (the GPU is unusable)."""
    message: str
    trace: str = ""
    is_worker_broken: bool = False
    """Whether the worker's process must be replaced, as after a sticky CUDA error."""

    def __post_init__(self) -> None:
        self.message = sanitize_message(self.message)


@dataclass(frozen=True)
class Heartbeat:
    progress_count: int
    location: str
    """The function and line that the worker is executing."""


Result = (
    EpochResult
    | TrialResult
    | ConfirmationResult
    | HoldoutResult
    | ScreeningResult
    | VariantResult
    | CostResult
    | Failure
)
