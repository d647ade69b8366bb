"""Scan a dataset and report problems that would bias validation scores."""

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from tidetune.core.splits import SPLIT_PARTS
from tidetune.core.utils.progress import ProgressCallback, ignore_progress
from tidetune.maritime.data_check.label_leakage import (
    LabelLeak,
    detect_label_leakage,
    subsample_examples,
)
from tidetune.maritime.data_check.statistics import Examples
from tidetune.storage.datasets.reader import Dataset

SUPPORTED_MODELS = ("maft", "mfgcn")
_MAX_IMBALANCE_RATIO = 10
_MAX_LISTED_CLASSES = 5


@dataclass
class DataCheck:
    classes: dict[str, dict[str, int]]
    """Row counts by split and class."""
    missing_sensors: dict[str, float] = field(default_factory=dict)
    """The fraction of rows in which each sensor is missing."""
    repeats: dict[str, int] = field(default_factory=dict)
    """By sensor, the number of distinct inputs that occur in more than one split or half."""
    giveaways: list[LabelLeak] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"warnings": self.get_warnings()}

    def format_lines(self) -> list[str]:
        totals = self._count_classes()
        lines = []
        if totals:
            min_rows, max_rows = min(totals.values()), max(totals.values())
            lines.append(
                f"Class balance: {len(totals)} classes of {min_rows:,} to {max_rows:,} rows."
            )
        if self.missing_sensors:
            rates = [
                f"{name} in {rate:.1%} of rows"
                for name, rate in self.missing_sensors.items()
                if rate
            ]
            lines.append(f"Missing sensors: {', '.join(rates) or 'none'}.")
            lines += [] if self.repeats else ["No content is repeated across splits."]
            lines += [] if self.giveaways else ["No single feature leaks the label."]
        return lines + [f"Warning: {warning}" for warning in self.get_warnings()]

    def get_warnings(self) -> list[str]:
        totals, warnings = self._count_classes(), []
        for split, counts in self.classes.items():
            if missing_classes := sorted(totals.keys() - counts.keys()):
                overflow = f" and {len(missing_classes) - _MAX_LISTED_CLASSES} more" * (
                    len(missing_classes) > _MAX_LISTED_CLASSES
                )
                warnings.append(
                    f"The {split} split has no row of "
                    f"{', '.join(missing_classes[:_MAX_LISTED_CLASSES])}{overflow}. "
                    "Add groups of those classes."
                )
        if totals and max(totals.values()) > _MAX_IMBALANCE_RATIO * min(totals.values()):
            name, rows = totals.most_common(1)[0]
            warnings.append(
                f"The classes are imbalanced: {rows / totals.total():.1%} of rows are {name}. "
                "Evaluate with macro F1 or AP, not by accuracy."
            )
        warnings += [
            f"{count:,} {sensor} inputs are repeated across splits, so held-out scores "
            "will be too high. Put the rows that share them in one group."
            for sensor, count in self.repeats.items()
        ]
        warnings += [
            f"The feature {leak.feature} alone predicts {leak.target}, with a balanced "
            f"accuracy of {leak.accuracy:.1%}. Exclude it if it was derived from the label."
            for leak in self.giveaways
        ]
        return warnings

    def _count_classes(self) -> Counter[str]:
        return sum(map(Counter, self.classes.values()), Counter())


def check_dataset(dataset: Dataset, on_progress: ProgressCallback = ignore_progress) -> DataCheck:
    """For the dataset of a custom task, only the class balance is checked."""
    check = DataCheck({split: dataset.count_classes(split) for split in SPLIT_PARTS})
    if dataset.model in SUPPORTED_MODELS:
        _scan_shards(
            dataset,
            import_module(f"tidetune.maritime.{dataset.model}.statistics"),
            check,
            on_progress,
        )
    return check


def _scan_shards(
    dataset: Dataset, model: ModuleType, check: DataCheck, on_progress: ProgressCallback
) -> None:
    # Test labels are reserved for the final evaluation.
    development_shards = [shard for shard in dataset.shards if shard.part != "test"]
    sampled_shards = set(
        development_shards[:: 1 + len(development_shards) // model.MAX_SAMPLED_SHARDS]
    )
    missing: Counter[str] = Counter()
    first_part: defaultdict[str, dict[bytes, str]] = defaultdict(dict)
    duplicates: defaultdict[str, set[bytes]] = defaultdict(set)
    examples = []
    for shard_count, shard in enumerate(dataset.shards, 1):
        columns = None if shard in sampled_shards else model.get_content_columns(dataset.info)
        rows, part = dataset.read_shard(shard, columns), shard.part
        contents = model.extract_contents(rows, dataset.info)
        missing.update({name: int(np.sum(~mask)) for name, mask in contents.present.items()})
        for sensor, digests in contents.digests.items():
            seen = first_part[sensor]
            duplicates[sensor].update(d for d in digests if d and seen.setdefault(d, part) != part)
        if shard in sampled_shards:
            examples.append(subsample_examples(model.extract_examples(rows, dataset.info)))
        on_progress("Checking", shard_count, len(dataset.shards))
    row_count = sum(shard.rows for shard in dataset.shards)
    check.missing_sensors = {sensor: count / row_count for sensor, count in missing.items()}
    check.repeats = {sensor: len(digests) for sensor, digests in duplicates.items() if digests}
    check.giveaways = detect_label_leakage(Examples.concatenate(examples))
