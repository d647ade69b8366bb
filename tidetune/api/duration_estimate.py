"""Estimates a search's duration from the duration of an epoch. Does not import torch."""

import operator
import os
from itertools import accumulate, pairwise
from typing import Any

from tidetune.search_spaces.config import SearchConfig
from tidetune.tuning.pruning.pruner import Pruner

_STARTUP_SECONDS = 10


def estimate_trial_epochs(config: SearchConfig) -> float:
    """Mean epochs per trial, if each rung promotes its nominal share of the trials."""
    pass_rates = Pruner(config).policy.pass_rates
    shares = accumulate(pass_rates.values(), operator.mul, initial=1.0)
    intervals = pairwise([0, *pass_rates, config.epochs])
    return sum(share * (end - start) for share, (start, end) in zip(shares, intervals, strict=True))


def estimate_duration(
    config: SearchConfig, epoch_seconds: float, baseline_epoch_seconds: float, slots: int
) -> int:
    spec, baseline_seconds = config.spec, baseline_epoch_seconds * config.epochs
    work_seconds = (
        baseline_seconds + (config.trials - 1) * estimate_trial_epochs(config) * epoch_seconds
    )
    seconds = max(baseline_seconds, min(work_seconds / slots, spec.budget.time or work_seconds))
    if spec.confirm:
        finalists = spec.confirm.finalists * epoch_seconds * config.epochs
        seconds += spec.confirm.seeds * (baseline_seconds + finalists) / slots
    return round(_STARTUP_SECONDS + seconds)


def estimate_function_cost(config: SearchConfig, epoch_seconds: float) -> dict[str, Any]:
    """`epoch_seconds` is for a first epoch, and so includes the function's set-up."""
    resources = config.spec.resources
    slots = max(1, (os.cpu_count() or 1) // resources.cpus)
    slots = 1 if resources.gpus else min(slots, resources.concurrent or slots)
    return {
        "hardware": f"{slots} trials at once",
        "seconds": estimate_duration(config, epoch_seconds, epoch_seconds, slots),
        "memory_bytes": None,
        "stored_bytes": None,
    }
