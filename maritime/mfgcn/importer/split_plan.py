"""Assignment of time slots to splits, and selection of the tasks that every split can score."""

from collections.abc import Sequence

import numpy as np

from tidetune.core.errors import InputError
from tidetune.core.splits import SPLIT_PARTS
from tidetune.maritime.mfgcn.data.segments import DURATION
from tidetune.maritime.mfgcn.importer.segmentation import LabeledTraffic
from tidetune.maritime.mfgcn.importer.splits import (
    Block,
    assign_blocks,
    exclude_adjacent_slots,
    partition_slots,
)
from tidetune.maritime.mfgcn.labels.rules import Rule


def plan_blocks(
    main: LabeledTraffic, test: LabeledTraffic | None, seed: int, notes: list[str]
) -> list[Block]:
    slots, *event_slots = _list_labeled_slots(main)
    test_blocks = build_test_blocks(test) if test else []
    if test:
        disjoint = exclude_adjacent_slots(slots, np.array(list_slots(test_blocks, "test"), int))
        if len(slots) and not len(disjoint):
            raise InputError(
                "--test-ais covers all the time that --ais does, so the test would duplicate the "
                "training data. Use logs of different periods, or omit --test-ais."
            )
        if len(disjoint) < len(slots):
            notes.append(
                _format_exclusion(len(slots) - len(disjoint), "that overlap or adjoin --test-ais")
            )
        slots = disjoint
    blocks = assign_blocks(slots, event_slots, seed, with_test=not test)
    if gap_count := len(slots) - sum(len(block.slots) for block in blocks):
        notes.append(_format_exclusion(gap_count, "between splits, to prevent leakage"))
    return blocks + test_blocks


def build_test_blocks(traffic: LabeledTraffic) -> list[Block]:
    slots, *event_slots = _list_labeled_slots(traffic)
    return [Block("test", run) for run in partition_slots(slots, np.concatenate(event_slots))]


def _list_labeled_slots(traffic: LabeledTraffic) -> list[np.ndarray]:
    """Return the slots with a scored instant, followed by each task's slots with a positive."""
    slots = np.array(list(traffic.labels))
    return [
        slots[counts > 0]
        for counts in np.array(
            [slot_labels.count_instants() for slot_labels in traffic.labels.values()]
        ).T
    ]


def _format_exclusion(slot_count: int, reason: str) -> str:
    return f"Excluded {slot_count * DURATION // 60:,} minutes of --ais {reason}."


def list_slots(blocks: Sequence[Block], split: str) -> list[int]:
    return [slot for block in blocks if block.split == split for slot in block.slots.tolist()]


def select_scorable_rules(counts: np.ndarray, rules: Sequence[Rule], notes: list[str]) -> list[int]:
    """Index the `rules` with positives in all splits. `counts` is [split, (total, *abnormal)]."""
    scorable_columns, problems = [], []
    for column, rule in enumerate(rules):
        abnormal = counts[:, 1 + column]
        if abnormal.all():
            scorable_columns.append(column)
            continue
        split = int(abnormal.argmin())
        problems.append(
            f"The {list(SPLIT_PARTS)[split]} split would have no positive example: none of its "
            f"{counts[split, 0]:,} instants is {_format_task(rule)}, "
            f"of {abnormal.sum():,} such in all splits."
        )
        notes.append(f"The task {rule.task} is excluded. {problems[-1]}")
    if not scorable_columns:
        descriptions = " ".join(rule.description for rule in rules)
        raise InputError(f"{' '.join(problems)} Use longer or busier logs. {descriptions}")
    return scorable_columns


def describe_splits(counts: np.ndarray, rules: Sequence[Rule]) -> list[str]:
    return [
        f"The {split} split has {instants:,} instants, of which "
        + ", ".join(
            f"{count:,} ({count / instants:.1%}) are {_format_task(rule)}"
            for count, rule in zip(abnormal, rules, strict=True)
        )
        + "."
        for split, (instants, *abnormal) in zip(SPLIT_PARTS, counts.tolist(), strict=True)
    ]


def _format_task(rule: Rule) -> str:
    return rule.task.replace("_", " ")
