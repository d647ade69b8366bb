"""Import of AIS logs and auxiliary sensor files as an MF-GCN dataset."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tidetune.core.errors import InputError
from tidetune.core.splits import SPLIT_PARTS
from tidetune.core.utils.progress import ProgressCallback, ignore_progress
from tidetune.maritime.ais import AisLog, read_ais
from tidetune.maritime.mfgcn.data.segments import DURATION, GRID
from tidetune.maritime.mfgcn.features.lanes import LaneChart
from tidetune.maritime.mfgcn.features.shore_sensors import ShoreSensors
from tidetune.maritime.mfgcn.importer.auxiliary_inputs import (
    AuxiliaryInputs,
    AuxiliaryOptions,
    load_auxiliary_inputs,
    select_column_mapping,
)
from tidetune.maritime.mfgcn.importer.inference_data import (
    generate_inference_tables,
    resolve_inference_options,
)
from tidetune.maritime.mfgcn.importer.preprocessing import (
    CleanLog,
    clean_log,
    label_log,
    report_unused_events,
)
from tidetune.maritime.mfgcn.importer.segmentation import Segmenter
from tidetune.maritime.mfgcn.importer.split_plan import (
    describe_splits,
    list_slots,
    plan_blocks,
    select_scorable_rules,
)
from tidetune.maritime.mfgcn.importer.splits import Block
from tidetune.maritime.mfgcn.labels import close_quarters
from tidetune.maritime.mfgcn.labels.rules import Rule
from tidetune.maritime.mfgcn.statistics import compute_track_digests
from tidetune.storage.datasets.reader import Dataset
from tidetune.storage.datasets.writer import write_dataset
from tidetune.storage.exports import ExportMetadata

Tables = Iterator[tuple[str, pa.Table]]


def import_ais(
    out: str | Path,
    ais: Sequence[str | Path],
    test_ais: Sequence[str | Path] = (),
    *,
    extra: AuxiliaryOptions | None = None,
    timezone: str | None = None,
    columns: Mapping[str, str] | None = None,
    date_order: str | None = None,
    seed: int = 0,
    model: ExportMetadata | None = None,
    overwrite: bool = False,
    on_progress: ProgressCallback = ignore_progress,
) -> Dataset:
    """`test_ais` becomes the test split. Without it, a fifth of the time in `ais` is held out.

    `timezone` and `date_order` apply to every file that does not specify them. Keys of `columns`
    are AIS column names, or start with `gauge.` or `labels.`. With `model`, all of `ais` is
    prepared for inference with that model.
    """
    files = extra or AuxiliaryOptions()
    if model is not None:
        files = resolve_inference_options(model.info, files, bool(test_ais))
    info: dict[str, Any] = {}

    def read_log(
        paths: Sequence[str | Path], center: tuple[float, float] | None, option: str
    ) -> CleanLog:
        log = read_ais(
            paths,
            timezone=timezone,
            columns=select_column_mapping("", columns or {}),
            date_order=date_order,
            on_progress=partial(on_progress, f"Reading {option}"),
        )
        return clean_log(log, center, option, on_progress)

    def generate_tables() -> Tables:
        # Fail fast: `out` and then the small files are validated before the slow log parsing.
        model_sensors = model.info["sensors"] if model else {}
        extras = load_auxiliary_inputs(files, timezone, date_order, columns or {}, model_sensors)
        if model is not None:
            log = read_log(ais, tuple(model.info["map_centre"]), "--ais")
            yield from generate_inference_tables(model, log, extras, info, on_progress)
            return
        main = read_log(ais, None, "--ais")
        test = read_log(test_ais, main.center, "--test-ais") if test_ais else None
        pa.default_memory_pool().release_unused()
        yield from _generate_tables(main, test, extras, seed, info, on_progress)

    return write_dataset(
        out, "mfgcn", generate_tables(), info, overwrite=overwrite, test_only=bool(model)
    )


def write_segments(
    out: str | Path,
    log: AisLog,
    test_log: AisLog | None = None,
    *,
    extras: AuxiliaryInputs | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> Dataset:
    """Like `import_ais`, for logs that are already in memory."""
    main = clean_log(log, None, "--ais", ignore_progress)
    test = clean_log(test_log, main.center, "--test-ais", ignore_progress) if test_log else None
    info: dict[str, Any] = {}
    table_stream = _generate_tables(
        main, test, extras or AuxiliaryInputs(), seed, info, ignore_progress
    )
    return write_dataset(out, "mfgcn", table_stream, info, overwrite=overwrite)


def _generate_tables(
    log: CleanLog,
    test_log: CleanLog | None,
    extras: AuxiliaryInputs,
    seed: int,
    info: dict[str, Any],
    on_progress: ProgressCallback,
) -> Tables:
    """Yield (split, table) pairs. Populates `info` as a side effect."""
    logs, notes, horizon = (
        [log, test_log] if test_log else [log],
        list(extras.notes),
        extras.horizon,
    )
    if extras.events:
        report_unused_events(extras.events, logs, horizon, notes)
    shore = ShoreSensors(extras.instruments, log.center, log.tracks)
    main, rules = label_log(log, shore, extras.events, horizon, on_progress)
    test = label_log(test_log, shore, extras.events, horizon, on_progress)[0] if test_log else None
    blocks = plan_blocks(main, test, seed, notes)
    sources = dict.fromkeys(SPLIT_PARTS, main) | {"test": test or main}
    zeros = np.zeros(1 + len(rules), int)
    counts = [
        sum(
            (sources[split].labels[slot].count_instants() for slot in list_slots(blocks, split)),
            zeros,
        )
        for split in sources
    ]
    tasks = {
        rules[column].task: column
        for column in select_scorable_rules(np.array(counts), rules, notes)
    }
    rules = [rules[column] for column in tasks.values()]

    # Like feature scaling, the lanes are fitted on the training split alone.
    lanes = LaneChart.fit(
        log.tracks, np.isin(log.tracks.time // DURATION, list_slots(blocks, "train"))
    )
    info |= {
        "source": "ais",
        "tasks": list(tasks),
        "horizon": list(horizon),
        "sensors": shore.describe_sensors(),
        "key_features": close_quarters.KEY_FEATURES if list(tasks) == [close_quarters.TASK] else {},
        "dropped": dict(sum((item.dropped for item in logs), Counter())),
        "notes": [],
        "map_centre": list(log.center),
        "lanes": lanes.to_text(),
    }
    tracker = _SplitTracker(info)
    for completed, block in enumerate(blocks, 1):
        segmenter = Segmenter(sources[block.split], lanes, shore, tasks, horizon)
        for table in segmenter.iter_tables(block.slots, block.name):
            yield block.split, tracker.deduplicate_rows(block, table)
        on_progress("Writing", completed, len(blocks))
    info["notes"] = [
        *(note for item in logs for note in item.notes),
        *notes,
        *tracker.build_notes(rules),
    ]


class _SplitTracker:
    """Counts each split's instants, and drops segments that duplicate one in another split."""

    def __init__(self, info: Mapping[str, Any]) -> None:
        self._info, self._duplicate_count = info, 0
        self._owner_by_digest: dict[bytes, str] = {}
        self._counts = {split: np.zeros(1 + len(info["tasks"]), int) for split in SPLIT_PARTS}

    def deduplicate_rows(self, block: Block, table: pa.Table) -> pa.Table:
        # Any two validation blocks may be in different halves.
        split, owner = block.split, block.name if block.split == "validation" else block.split
        keep_mask = [
            self._owner_by_digest.setdefault(digest, owner) == owner
            for digest in compute_track_digests(table, self._info)
        ]
        if not all(keep_mask):
            self._duplicate_count += keep_mask.count(False)
            table = table.filter(keep_mask)
        scored = pc.list_flatten(table["instants"]).to_numpy() % GRID == 0
        margins = (
            pc.list_flatten(table["margins"])
            .to_numpy()
            .reshape(len(scored), len(self._info["tasks"]))
        )
        self._counts[split] += [scored.sum(), *(margins[scored] < 0).sum(axis=0)]
        return table

    def build_notes(self, rules: Sequence[Rule]) -> list[str]:
        counts = np.array(list(self._counts.values()))
        duplicates_note = (
            f"Excluded {self._duplicate_count:,} segments that duplicate one in another split."
        )
        if not counts.all():
            raise InputError(
                f"{duplicates_note} The rest cannot score every task. Use logs without duplicates."
            )
        notes = [duplicates_note] if self._duplicate_count else []
        return [*notes, *describe_splits(counts, rules), *(rule.description for rule in rules)]
