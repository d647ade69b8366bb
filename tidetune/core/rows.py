"""Row types of the record. Times are Unix timestamps in seconds."""

import time
from dataclasses import dataclass, field
from typing import Any

BASELINE_TRIAL = 0
"""The baseline's trial number. Without a baseline (`spec["baseline"]` is null), an ordinary one."""

TERMINAL_STATES = ("completed", "pruned", "diverged", "failed")
"""Terminal trial states. The non-terminal states are running and interrupted."""

HEARTBEAT_TIMEOUT_SECONDS = 30
"""A driver with no heartbeat for this many seconds is considered dead."""


@dataclass
class SearchRow:
    name: str
    model: str
    spec: dict[str, Any]
    """The search file, with all defaults applied."""
    origin: dict[str, Any]
    """Inputs of `resume`: `file` with its `content` and `overrides`, the task's import `folders`,
    `defaults`, `code` fingerprints and accepted `code_changes`, the search's unique `id`, and a
    pending `retry`. Release 0.2.0 stored five keys of the file as `written`, and no `code`.
    `function` exists for a training function, with `has_evaluator` and its working `directory`."""
    store: str
    metric: str
    """The name of the objective stored in `score`."""
    direction: str
    objectives: dict[str, str]
    searched: list[str]
    """The hyperparameters that have more than one value in the search space."""
    budget: int
    state: str = "pending"
    """pending, running, succeeded, failed, stopped, interrupted, or deleting until `delete` ends"""
    data: str | None = None
    fingerprint: str | None = None
    memory_limit: float | None = None
    versions: dict[str, str] = field(default_factory=dict)
    created_at: float = field(default_factory=time.time)
    heartbeat_at: float = field(default_factory=time.time)
    finished_at: float | None = None
    driver: str | None = None
    """The process with write access, as `host:pid:start time`."""
    job: dict[str, str] | None = None
    """The `address` and `id` of the Ray job, if it was submitted."""
    error: str | None = None
    best: int | None = None
    """The best trial's number: provisional during the search, final after confirmation."""
    verdict: str = "unconfirmed"
    confirmation: dict[str, Any] | None = None
    """`reason`, `level`, `seeds`, `groups`, `baseline_mean`, and `finalists`, each with `number`,
    `mean`, and `difference` from the baseline's mean with that difference's `low` and `high`.
    `groups` is 0 if only seeds were varied. Without a baseline, `reference` is the trial in its
    role, which `baseline_mean` then describes."""
    importances: dict[str, float] = field(default_factory=dict)
    screened: list[dict[str, Any]] = field(default_factory=list)
    """Screening candidates (not trials), best first. Each has `cohort`, `params`,
    `screened_metrics` (null if it diverged), `error`, and whether it was `nominated`."""
    ablating: bool = False
    """Whether `driver` is running an ablation, which does not change `state`."""
    tags: list[str] = field(default_factory=list)
    note: str | None = None
    effects: dict[str, Any] | None = None
    """The analysis behind `importances`: a `reason` if there is none, else `hyperparameters`. Each
    has `name`, `importance`, its interval's `low` and `high`, `log`, the `condition` under which it
    is active, an `edge` (`side`, `suggested` range) or null, and `marginal`: lists of each `value`
    and the mean `score` there, with `low` and `high`."""

    @property
    def baseline_number(self) -> int | None:
        return None if self.spec.get("baseline", {}) is None else BASELINE_TRIAL

    @property
    def has_active_driver(self) -> bool:
        return self.state == "running" or self.ablating


@dataclass
class TrialRow:
    number: int
    params: dict[str, Any]
    seed: int
    state: str = "running"
    score: float | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    """Validation metrics at `best_epoch`. An undefined metric is null."""
    best_epoch: int | None = None
    epochs: int = 0
    merit: float | None = None
    """`score`, signed so that higher is better. Set only if the trial is eligible to win."""
    pareto: bool = False
    checkpoint: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    """The task's `details` on validation data, for a completed trial."""
    test: dict[str, Any] | None = None
    """For the winner and the baseline: `metrics`, 95% `intervals` by metric, and `details`.
    `resampled` has each metric's value on every bootstrap resample, and `groups` the `count` and
    `digest` of the test groups. Results with equal `groups` share resamples, and can be paired."""
    error: str | None = None
    node: str | None = None
    device: str | None = None
    started_at: float = field(default_factory=time.time)
    finished_at: float | None = None
    seconds: float = 0.0
    """Total duration of the trial's epochs."""
    pruning: dict[str, Any] | None = None
    """For a pruned trial: the `epoch`, its `score` then, the `trial_count` that it was compared
    with, the `reason`, and the `cutoff` score that it missed, if the reason has one."""

    @property
    def is_finished(self) -> bool:
        return self.state in TERMINAL_STATES


@dataclass
class EpochRow:
    trial: int
    epoch: int
    """1-based."""
    score: float
    metrics: dict[str, Any]
    seconds: float
    wait_seconds: float
    """The part of `seconds` spent waiting for data."""
    samples_per_second: float
    memory_bytes: float
    """The worker's peak GPU memory, or its resident set size on a CPU."""
    node: str
    device: str
    at: float = field(default_factory=time.time)


@dataclass
class ConfirmationRow:
    """One retraining of a finalist or the baseline, evaluated on the `confirm` part."""

    trial: int
    repeat: int
    """Runs with the same `repeat` share a seed."""
    score: float | None
    """Null if the run failed."""
    resampled: list[float | None]
    """The score on each bootstrap resample of the groups. Every run uses the same resamples.
    Empty for a training function without an evaluator."""
    seconds: float
    error: str | None = None
    trial_count: int | None = None
    """The completed trials of the search when the run started, which identifies an extension."""


@dataclass
class AblationRow:
    """The ablation of one trial's hyperparameters, for one value of `epochs`."""

    trial: int
    epochs: int
    layout: dict[str, Any]
    """The `settings`, each variant's `changes` to them, the `tables` to fill, and `notes`."""
    costs: dict[str, dict[str, float]] = field(default_factory=dict)
    """By variant: `parameters`, `latency_ms` and `memory_mb`, all measured on `device`."""
    device: str | None = None


@dataclass
class AblationRunRow:
    """One variant trained on one seed, and scored on the test split."""

    trial: int
    epochs: int
    variant: str
    repeat: int
    """Runs with the same `repeat` share a seed."""
    state: str
    """completed, diverged or failed"""
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Metrics by scope: `overall`, and others such as one task or a sensor subset."""
    counts: dict[str, Any] = field(default_factory=dict)
    """Counts that are summed over seeds: `confusions` and `reliability` diagram bins, if any."""
    best_epoch: int | None = None
    seconds: float = 0.0
    error: str | None = None


ChildRow = TrialRow | EpochRow | ConfirmationRow | AblationRow | AblationRunRow
