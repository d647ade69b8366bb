"""The model-specific inference protocol, and its default implementation for custom tasks."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from torch import nn

from tidetune.core.errors import InputError
from tidetune.core.registry import BUILTIN_TASKS, import_builtin_module
from tidetune.core.task_loader import TaskWithDefaults
from tidetune.storage.exports import ExportMetadata
from tidetune.training.shard_cache import Arrays, get_view

SampleIdentity = tuple[np.ndarray | None, dict[str, Any]]


class InferenceAdapter(Protocol):
    """Constructed with `(task, export, files)`. Each built-in model has an implementation."""

    limitations: Sequence[str]
    """Items for the model card's "Limitations" section."""

    @staticmethod
    def get_extra_files(settings: Mapping[str, Any]) -> dict[str, bytes]:
        """Return the weight files that the model needs in addition to its checkpoint."""

    def get_class_names(self, count: int) -> list[str]: ...

    def get_thresholds(self, classes: Sequence[str]) -> list[float]:
        """Return each flag's alarm threshold, as an uncalibrated probability."""

    def find_mismatches(self, info: Mapping[str, Any]) -> list[str]:
        """Describe each incompatibility of a dataset's `info` with the model, and its fix."""

    def fill_placeholders(self, rows: pa.Table) -> pa.Table:
        """Add placeholders for the labels and optional columns that `rows` lacks."""

    def build_view(self, arrays: Arrays) -> Arrays:
        """Apply the task's evaluation view, using only the export's files."""

    def get_targets(self, samples: Arrays) -> np.ndarray:
        """Return each sample's class index, flags or values."""

    def get_label_mask(self, rows: pa.Table) -> np.ndarray | None:
        """Return a mask of the rows with a known label, or None if there is no label column."""

    def identify_samples(self, rows: pa.Table, arrays: Arrays, samples: Arrays) -> SampleIdentity:
        """Return each sample's source row index (None if unknown) and its identifier columns."""

    def build_network(self, module: nn.Module) -> nn.Module:
        """Return a module that maps `build_inputs` to outputs. May mutate `module`."""

    def build_inputs(self, arrays: Arrays) -> Arrays:
        """Convert decoded `arrays` to the inputs of `build_network`."""


def get_adapter_class(model: str) -> Any:
    return (
        import_builtin_module(model, "adapter").Adapter
        if model in BUILTIN_TASKS
        else CustomTaskAdapter
    )


class CustomTaskAdapter:
    limitations: Sequence[str] = (
        "The export contains no code. It requires the task class, unchanged since training.",
    )

    def __init__(
        self, task: TaskWithDefaults, export: ExportMetadata, files: Mapping[str, bytes]
    ) -> None:
        self._task, self._export = task, export

    @staticmethod
    def get_extra_files(settings: Mapping[str, Any]) -> dict[str, bytes]:
        return {}

    def get_class_names(self, count: int) -> list[str]:
        names = list(map(str, self._export.info.get("classes", range(count))))
        if len(names) != count:
            raise InputError(
                f"The dataset's info names {len(names)} classes, and the model has {count} "
                "outputs. Give info['classes'] one name for each output, or omit it."
            )
        return names

    def get_thresholds(self, classes: Sequence[str]) -> list[float]:
        fitted = self._export.fitted.get("alarm_thresholds", {})
        return [fitted.get(name, 0.5) for name in classes]

    def find_mismatches(self, info: Mapping[str, Any]) -> list[str]:
        return [
            f"its info gives {key} as {info.get(key)}, and the training data's as {value}. "
            "Write it as the training data was written"
            for key, value in self._export.info.items()
            if key != "notes" and info.get(key) != value
        ]

    def fill_placeholders(self, rows: pa.Table) -> pa.Table:
        for name, placeholder in self._export.stand_ins.items():
            if name not in rows.column_names:
                rows = rows.append_column(name, pa.array([placeholder] * len(rows)))
            elif rows[name].null_count:
                values = [
                    placeholder if value is None else value for value in rows[name].to_pylist()
                ]
                rows = rows.drop_columns(name).append_column(name, pa.array(values))
        return rows

    def build_view(self, arrays: Arrays) -> Arrays:
        return self._task.view(arrays, dict(get_view(self._task, self._export.settings)), False)

    def get_targets(self, samples: Arrays) -> np.ndarray:
        return samples[self._task.targets[0]]

    def get_label_mask(self, rows: pa.Table) -> np.ndarray | None:
        placeholders = self._export.stand_ins
        targets = self._task.targets
        if not targets or targets[0] in placeholders.keys() - set(rows.column_names):
            return None
        mask = np.ones(len(rows), bool)
        for name in placeholders.keys() & set(rows.column_names):
            mask &= rows[name].is_valid().to_numpy()
        return mask

    def identify_samples(self, rows: pa.Table, arrays: Arrays, samples: Arrays) -> SampleIdentity:
        """If the view's samples do not map one-to-one to `rows`, only their group is known."""
        keys = arrays.keys() & {"group", *self._task.targets}
        if all(np.array_equal(arrays[name], samples[name], equal_nan=True) for name in keys):
            names = [f.name for f in rows.schema if _is_identifier_type(f.type)]
            excluded = (*self._task.targets[:1], "label", "row")
            names = [name for name in names if name not in excluded]
            return np.arange(len(rows)), {name: _normalize_strings(rows[name]) for name in names}
        if "group" not in rows.column_names:
            return None, {}
        group_ids, indices = np.unique(arrays["group"], return_index=True)
        return None, {
            "group": _normalize_strings(rows["group"]).take(
                indices[group_ids.searchsorted(samples["group"])]
            )
        }

    def build_network(self, module: nn.Module) -> nn.Module:
        return module

    def build_inputs(self, arrays: Arrays) -> Arrays:
        return self.build_view(arrays)


def _is_text(dtype: pa.DataType) -> bool:
    dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    return pa.types.is_string(dtype) or pa.types.is_large_string(dtype)


def _is_identifier_type(dtype: pa.DataType) -> bool:
    return _is_text(dtype) or pa.types.is_integer(dtype) or pa.types.is_timestamp(dtype)


def _normalize_strings(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.cast(pa.string()) if _is_text(column.type) else column
