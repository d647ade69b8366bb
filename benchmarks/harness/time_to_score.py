"""Seconds from launch until a tidetune search matches the stock search's final score.

The target is the best validation score of any epoch of the stock search. The stock time is when it
first reached the target, not when it exited. Screened scores are excluded. The tidetune search has
the same space and trial budget, and runs to its end, within a time budget equal to the stock
search's duration. A target that it never reaches counts as a ratio of 0.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.harness.result import Result, log_progress
from benchmarks.harness.search_runner import (
    Content,
    SearchRun,
    run_stock_search,
    run_tidetune_search,
)
from benchmarks.harness.workloads import resolve_search, select_stock_packing
from tidetune.core.errors import InputError
from tidetune.storage.datasets.reader import Dataset, open_dataset
from tidetune.storage.datasets.writer import write_dataset

_TEST_FRACTION = 0.05
_RAY_ASHA = {"after": 1, "factor": 4}
"""The defaults of `ASHAScheduler`."""


@dataclass(frozen=True, kw_only=True)
class SearchSize:
    train_fraction: float
    """The fraction of the generated training groups that is trained on, at most 0.95."""
    trials: int
    epochs: int
    probe_seconds: float
    seeds: Sequence[int] = (0, 1, 2, 3, 4)
    """One pair of searches for each, as in `--set seeds=[0,3]`."""
    search: dict[str, Any] = field(default_factory=dict)
    """Search file keys for tidetune alone, as in `--set 'search={"screen": false}'`."""
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By name, the keys of further tidetune searches to compare on each seed."""

    def __post_init__(self) -> None:
        if not self.seeds or not all(isinstance(seed, int) for seed in self.seeds):
            raise ValueError(f"seeds is {self.seeds}, but must be a list of integers.")
        if not isinstance(self.search, dict):
            raise ValueError(f"search is {self.search}, but must be a JSON object.")


def compare_searches(
    content: Content, size: SearchSize, metric_names: Sequence[str], directory: Path
) -> Result:
    """Run both searches for each seed. The scores are `metric_names` at each one's best epoch."""
    dataset = enlarge_validation(open_dataset(content["data"]), size.train_fraction, directory)
    content = {
        **content,
        "data": dataset.uri,
        "budget": {"trials": size.trials, "epochs": size.epochs},
    }
    try:
        resolve_search(merge_content(content, size.search), directory)
    except InputError as error:
        raise SystemExit(f"The workload is not a valid search: {error}") from None
    baseline = resolve_search(content, directory).baseline
    packing, details = select_stock_packing(dataset.uri, baseline, size.probe_seconds)
    pairs, variant_runs = [], {name: [] for name in size.variants}
    for seed in size.seeds:
        stock = run_stock_search(
            content | {"seed": seed, "stopping": _RAY_ASHA}, packing, directory
        )
        time_limit = math.ceil(stock.process.seconds)
        limited = merge_content(content, {"seed": seed, "budget": {"time": time_limit}})
        pairs.append((run_tidetune_search(merge_content(limited, size.search), directory), stock))
        log_progress(f"Seed {seed}: {_format_pair(*pairs[-1], metric_names)}")
        for name, runs in variant_runs.items():
            runs.append(run_tidetune_search(merge_content(limited, size.variants[name]), directory))
            log_progress(f"Seed {seed}, {name}: {_format_pair(runs[-1], stock, metric_names)}")
    for name, runs in variant_runs.items():
        variant_pairs = [(run, stock) for run, (_, stock) in zip(runs, pairs, strict=True)]
        summary = summarize_pairs(variant_pairs, metric_names, {}).to_dict()
        details[name] = {
            "ratio": summary["ratio"],
            "seconds_to_target": summary["repeats"]["ours"],
            "scores": summary["scores"]["ours"],
            "timing": summary["details"]["ours"],
            "epochs_to_the_weaker_final_score": [
                _count_common_epochs(ours, run) for run, (ours, _) in zip(runs, pairs, strict=True)
            ],
        }
    details["rows"] = {split: dataset.count_rows(split) for split in ("train", "validation")}
    return summarize_pairs(pairs, metric_names, details)


def summarize_pairs(
    pairs: Sequence[tuple[SearchRun, SearchRun]], metric_names: Sequence[str], details: Content
) -> Result:
    """Each of `pairs` has the tidetune search, then the stock search."""
    systems = {"ours": [ours for ours, _ in pairs], "stock": [stock for _, stock in pairs]}
    targets = list(map(_get_final_score, systems["stock"]))
    times = {
        name: list(map(SearchRun.get_time_to_target, runs, targets, strict=True))
        for name, runs in systems.items()
    }
    return Result(
        f"seconds to the stock search's final validation {pairs[0][1].objectives.primary}",
        False,
        times["ours"],
        times["stock"],
        scores={
            system: [
                {name: run.get_best_epoch().metrics[name] for name in metric_names} for run in runs
            ]
            for system, runs in systems.items()
        },
        details={
            **details,
            "targets_reached": f"{sum(map(math.isfinite, times['ours']))} of {len(pairs)}",
            **{name: [run.get_timing() for run in runs] for name, runs in systems.items()},
            "seconds_to_the_weaker_final_score": [_time_common_target(*pair) for pair in pairs],
        },
    )


def merge_content(content: Content, overrides: Content) -> dict[str, Any]:
    """Merge each section that both have, so that overriding `budget.trials` keeps the epochs."""
    return dict(content) | {
        key: content[key] | value
        if isinstance(value, dict) and isinstance(content.get(key), dict)
        else value
        for key, value in overrides.items()
    }


def enlarge_validation(source: Dataset, train_fraction: float, directory: Path) -> Dataset:
    """Copy `source` with its test split added to validation, so that scores are less noisy.

    The copy's training split is `train_fraction` of the training groups. Its test split, which
    only tidetune reads and which is not reported, is a few of the others.
    """
    rows = pa.concat_tables(source.iter_tables("train"))
    groups = rows["group"].unique()
    order = np.random.default_rng(0).permutation(len(groups))
    test_count = math.ceil(_TEST_FRACTION * len(groups))
    train_count = math.ceil(train_fraction * len(groups))
    indices = {"train": order[test_count:][:train_count], "test": order[:test_count]}
    tables = [
        (split, rows.filter(pc.is_in(rows["group"], groups.take(selected))))
        for split, selected in indices.items()
    ]
    for split in "validation", "test":
        tables += [("validation", table) for table in source.iter_tables(split)]
    return write_dataset(directory / "enlarged", source.model, tables, source.info)


def _get_final_score(run: SearchRun) -> float:
    return run.get_signed_objective(run.get_best_epoch())


def _time_common_target(ours: SearchRun, stock: SearchRun) -> dict[str, float]:
    """Use the worse final score as the target, so that both searches have a finite time."""
    target = min(map(_get_final_score, (ours, stock)))
    return {"ours": ours.get_time_to_target(target), "stock": stock.get_time_to_target(target)}


def _count_common_epochs(ours: SearchRun, variant: SearchRun) -> dict[str, int]:
    target = min(map(_get_final_score, (ours, variant)))
    return {
        name: sum(epoch.end_time <= run.get_time_to_target(target) for epoch in run.epochs)
        for name, run in (("ours", ours), ("variant", variant))
    }


def _format_pair(ours: SearchRun, stock: SearchRun, metric_names: Sequence[str]) -> str:
    result = summarize_pairs([(ours, stock)], metric_names, {})
    parts = [f"ratio {result.compute_ratios()[0]:.2f}"]
    for system, (seconds,) in ("ours", result.ours), ("stock", result.stock):
        reached = f"at {seconds:.1f} s" if math.isfinite(seconds) else "never"
        scores = ", ".join(f"{k} {v:.4f}" for k, v in result.scores[system][0].items())
        parts.append(f"{system} reached the target {reached}, final {scores}")
    return "; ".join(parts)
