"""Inference adapter for exported MF-GCN models: dataset compatibility and sample identifiers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from torch import nn

from tidetune.maritime.mfgcn.data.segments import DURATION, GRID, Arrays
from tidetune.maritime.mfgcn.task import MfgcnTask
from tidetune.storage.exports import ExportMetadata

_REIMPORT_HINT = "Import it with --for MODEL"


class Adapter:
    def __init__(self, task: MfgcnTask, export: ExportMetadata, files: Mapping[str, bytes]) -> None:
        self._task, self._info = task, export.info
        self._params, self._fitted = export.settings, export.fitted
        first, last = self._info["horizon"]
        self.limitations = [
            f"A warning predicts events {first} to {last} s after its instant. It can "
            "draw a watchkeeper's attention, and must not steer a ship.",
            "Each alarm threshold is fitted to the positive rate of the validation data. "
            "Where events are rarer, more of the alarms will be false.",
            "Its features depend on lanes fitted to the training logs, so it is valid for that "
            "waterway only."
            if "lanes" in self._info
            else "It was trained only on simulated traffic, so it is not valid for real ships.",
        ]

    @staticmethod
    def get_extra_files(settings: Mapping[str, Any]) -> dict[str, bytes]:
        return {}

    def get_class_names(self, count: int) -> list[str]:
        return list(self._task.tasks)

    def get_thresholds(self, classes: Sequence[str]) -> list[float]:
        return [self._fitted["alarm_thresholds"][task] for task in classes]

    def find_mismatches(self, info: Mapping[str, Any]) -> list[str]:
        mismatches = [
            f"its {name} {info.get(key)}, and the model's {self._info[key]}. {_REIMPORT_HINT}"
            for key, name in (("tasks", "tasks are"), ("horizon", "horizon is"))
            if info.get(key) != self._info[key]
        ]
        mismatches += [
            f"its {sensor} readings are missing, or have other channels or another staleness "
            f"limit than the model's. {_REIMPORT_HINT}"
            for sensor, sensor_info in self._info["sensors"].items()
            if info.get("sensors", {}).get(sensor) != sensor_info
        ]
        if any(info.get(key) != self._info.get(key) for key in ("lanes", "map_centre")):
            mismatches.append(
                "its features were made with other lanes than the model's. "
                "Import it again with --for MODEL"
            )
        return mismatches

    def fill_placeholders(self, rows: pa.Table) -> pa.Table:
        if "instants" not in rows.column_names:
            all_instants = pa.scalar(range(0, DURATION, GRID), pa.list_(pa.int32()))
            rows = rows.append_column("instants", pa.repeat(all_instants, len(rows)))
        for name in {"margins", "waits"} - set(rows.column_names):
            counts = rows["instants"].combine_chunks().value_lengths().to_numpy()
            offsets = np.append(0, counts.cumsum()) * len(self._task.tasks)
            zeros = pa.ListArray.from_arrays(offsets, np.zeros(offsets[-1], np.float32))
            rows = rows.append_column(name, zeros)
        return rows

    def build_view(self, arrays: Arrays) -> Arrays:
        return self._task.view(arrays, self._params, False)

    def get_targets(self, samples: Arrays) -> np.ndarray:
        return samples["margins"] < 0

    def get_label_mask(self, rows: pa.Table) -> np.ndarray | None:
        return np.ones(len(rows), bool) if "margins" in rows.column_names else None

    def identify_samples(
        self, rows: pa.Table, arrays: Arrays, samples: Arrays
    ) -> tuple[np.ndarray, dict[str, Any]]:
        segment = arrays["instant_segment"][arrays["instants"] % GRID == 0]
        return segment, {
            "vessel": rows["vessel"].cast(pa.string()).take(segment),
            "time": pa.array(samples["time"], pa.timestamp("s", "UTC")),
        }

    def build_network(self, module: nn.Module) -> nn.Module:
        return module

    def build_inputs(self, arrays: Arrays) -> Arrays:
        return {"nodes": self.build_view(arrays)["nodes"].astype(np.float32)}
