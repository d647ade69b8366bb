"""Assignment of time blocks, with all their ships, to splits.

A slot is `DURATION` seconds long. A segment's inputs start less than one slot before it and its
labels end less than one slot after it, so a one-slot gap prevents leakage between splits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain, cycle

import numpy as np

from tidetune.maritime.mfgcn.data.segments import DURATION

_MAX_BLOCK_SLOTS, _MIN_BLOCKS = 12, 16
# The first entries give a block to each split and to both validation parts.
_TRAIN, _VALIDATION, _TEST = "train", "validation", "test"
_PATTERN_WITH_TEST = (_TRAIN, _VALIDATION, _TEST, _VALIDATION, _TRAIN, _TRAIN, _TEST, *[_TRAIN] * 3)
_PATTERN_WITHOUT_TEST = (_TRAIN, _VALIDATION, _VALIDATION, *[_TRAIN] * 5)


@dataclass(frozen=True)
class Block:
    split: str
    slots: np.ndarray

    @property
    def name(self) -> str:
        return datetime.fromtimestamp(int(self.slots[0]) * DURATION, UTC).isoformat()


def partition_slots(slots: np.ndarray, event_slots: np.ndarray) -> list[np.ndarray]:
    """Partition sorted `slots` into runs of up to about an hour, avoiding `event_slots`."""
    length = int(np.clip(len(slots) // _MIN_BLOCKS, 3, _MAX_BLOCK_SLOTS))
    has_event = np.isin(slots, event_slots)
    # If over 75% of slots have events, as in a port, do not extend runs to find an event-free one.
    max_length = length if has_event.sum() > 0.75 * len(slots) else 3 * length
    cuts = [0]
    for index in range(1, len(slots)):
        run_length = index - cuts[-1]
        after_gap = slots[index] - slots[index - 1] > 1
        if run_length >= length and (after_gap or not has_event[index] or run_length >= max_length):
            cuts.append(index)
    return np.split(slots, cuts[1:]) if len(slots) else []


def assign_blocks(
    slots: np.ndarray, event_slots: Sequence[np.ndarray], seed: int, with_test: bool
) -> list[Block]:
    """`event_slots` holds the slots with an event, per task.

    Blocks with events are assigned and returned first, which stratifies them across splits.
    """
    runs = partition_slots(slots, np.concatenate(event_slots))
    rarest_first = sorted(event_slots, key=len)

    # Ignore events in a block's first slot, which may be dropped as a gap between splits.
    has_event = [[bool(np.isin(run[1:], events).any()) for events in rarest_first] for run in runs]
    shuffled = np.random.default_rng(seed).permutation(len(runs)).tolist()
    pattern = _PATTERN_WITH_TEST if with_test else _PATTERN_WITHOUT_TEST
    assignments: dict[int, str] = {}
    for task in range(len(event_slots)):
        # Restart `pattern` per task, minus the splits its blocks received through a rarer task.
        first_round = list(pattern)
        for split in (split for index, split in assignments.items() if has_event[index][task]):
            if split in first_round:
                first_round.remove(split)
        split_cycle = chain(first_round, cycle(pattern))
        assignments |= {
            i: next(split_cycle) for i in shuffled if has_event[i][task] and i not in assignments
        }
    assignments |= {index: next(split_cycle) for index in shuffled if index not in assignments}
    blocks = []
    for index, split in assignments.items():
        run = runs[index]
        is_adjacent = index > 0 and run[0] - runs[index - 1][-1] == 1
        # Adjacent validation blocks may go to different parts, so they also need a gap.
        if is_adjacent and (split != assignments[index - 1] or split == _VALIDATION):
            run = run[1:]
        if len(run):
            blocks.append(Block(split, run))
    return blocks


def exclude_adjacent_slots(slots: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the `slots` that are neither in `others` nor adjacent to one."""
    return slots[~np.isin(slots, others[:, None] + np.array([-1, 0, 1]))]
