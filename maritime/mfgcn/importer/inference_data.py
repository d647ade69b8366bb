"""Import of new logs for inference, with a trained model's map center, lanes and tasks."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from tidetune.core.errors import InputError
from tidetune.core.utils.progress import ProgressCallback
from tidetune.maritime.mfgcn.features.lanes import LaneChart
from tidetune.maritime.mfgcn.features.shore_sensors import ShoreSensors
from tidetune.maritime.mfgcn.importer.auxiliary_inputs import AuxiliaryInputs, AuxiliaryOptions
from tidetune.maritime.mfgcn.importer.preprocessing import CleanLog, label_log
from tidetune.maritime.mfgcn.importer.segmentation import Segmenter
from tidetune.maritime.mfgcn.importer.split_plan import build_test_blocks
from tidetune.storage.exports import ExportMetadata

_INHERITED_KEYS = ("source", "tasks", "horizon", "key_features", "map_centre", "lanes")


def resolve_inference_options(
    model_info: Mapping[str, Any], files: AuxiliaryOptions, has_test_logs: bool
) -> AuxiliaryOptions:
    """Validate `files` against `model_info`, and return it with the model's `horizon`."""
    if "lanes" not in model_info:
        raise InputError(
            "The model was trained on simulated traffic, so it has no map center or lanes. "
            "Omit --for, and run a search on the imported dataset."
        )
    first, last = model_info["horizon"]
    if has_test_logs or files.horizon not in (None, (first, last)):
        raise InputError(
            "With --for, every log is test data, and the horizon is the model's. "
            "Pass each log with --ais, and omit --horizon."
        )
    return replace(files, horizon=(first, last))


def generate_inference_tables(
    model: ExportMetadata,
    log: CleanLog,
    extras: AuxiliaryInputs,
    info: dict[str, Any],
    on_progress: ProgressCallback,
) -> Iterator[tuple[str, pa.Table]]:
    """Yield every segment in the test split. Populates `info` as a side effect."""
    model_info, shore = model.info, ShoreSensors(extras.instruments, log.center, log.tracks)
    sensors = shore.describe_sensors()
    for name, sensor_info in model_info["sensors"].items():
        if sensors.get(name) != sensor_info:
            raise InputError(
                f"The model reads {name} readings of {', '.join(sensor_info['channels'])}, with "
                f"a staleness limit of {sensor_info['staleness']:g} s. Pass the file types "
                "used for its training data, and omit --staleness."
            )
    traffic, rules = label_log(log, shore, extras.events, extras.horizon, on_progress)
    columns = {rule.task: column for column, rule in enumerate(rules)}
    missing_tasks = [task for task in model_info["tasks"] if task not in columns]
    tasks = {} if missing_tasks else {task: columns[task] for task in model_info["tasks"]}
    notes = [*log.notes, *extras.notes]
    if missing_tasks:
        notes.append(f"There are no labels, since no input file defines {missing_tasks[0]}.")
    info |= {key: model_info[key] for key in _INHERITED_KEYS}
    info |= {"sensors": sensors, "dropped": dict(log.dropped), "notes": notes}
    lanes = LaneChart.from_text(model_info["lanes"])
    segmenter = Segmenter(traffic, lanes, shore, tasks, extras.horizon)
    blocks = build_test_blocks(traffic)
    for completed, block in enumerate(blocks, 1):
        for table in segmenter.iter_tables(block.slots, block.name):
            yield "test", table.drop_columns(["label", "margins", "waits"] if missing_tasks else [])
        on_progress("Writing", completed, len(blocks))
