"""Load and run an exported model, without Ray, a store, a record or network access."""

import copy
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch

from tidetune.core.errors import InputError
from tidetune.core.registry import BUILTIN_TASKS
from tidetune.core.task_loader import TaskSource, TaskWithDefaults, get_default_params
from tidetune.core.utils.progress import ProgressCallback, ignore_progress
from tidetune.inference import calibration
from tidetune.inference.adapter import get_adapter_class
from tidetune.inference.batching import Chunk, InputData, iter_chunks
from tidetune.inference.prediction_table import build_prediction_table
from tidetune.inference.predictor import SingleSamplePredictor
from tidetune.search_spaces.task_spec import get_task_source
from tidetune.storage.exports import WEIGHTS, ExportMetadata, read_export
from tidetune.training.devices import flush_denormals, has_bf16
from tidetune.training.evaluator import Evaluator, Predictions, compute_batch_size, copy_to_device
from tidetune.training.shard_cache import Arrays, count_bytes, hash_group_name

_MAX_BATCH_BYTES = 4 * 2**20
# A CUDA graph has one set of buffers, and its capture fails if another thread calls into CUDA.
_CUDA_GRAPH_LOCK = threading.Lock()
_EMPTY_DATA_MESSAGE = "The data has nothing to score. Give another split or dataset."


def load(
    folder: str | Path, *, task: type | str | None = None, device: str = "cpu", bf16: bool = True
) -> Model:
    """Load the export directory `folder`, written by `tidetune export`.

    `task` is the class of a custom task, or its `module:Class`. With `bf16`, the model computes in
    bf16 if the task and `device` support it, as in the search. Otherwise it computes in float32.
    """
    export, files = read_export(folder)
    return Model(export, files, _load_task_class(export.model, task), _parse_device(device), bf16)


def _load_task_class(model: str, task: type | str | None) -> type[TaskWithDefaults]:
    if model in BUILTIN_TASKS:
        return get_task_source(model).load_class()
    if task is None:
        raise InputError(
            f"This export needs the custom task {model}, and a module named in an export is never "
            f"imported automatically. If you trust it, pass --task {model}, or in Python "
            "tidetune.load(directory, task=TaskClass)."
        )
    return TaskSource(task, (str(Path.cwd()),)).load_class()


def _parse_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"There is no device {name!r} here. Use cpu, or cuda on a GPU.") from error


class Model:
    """An exported model. `samples` converts rows to arrays, the input of `probabilities`."""

    def __init__(
        self,
        export: ExportMetadata,
        files: Mapping[str, bytes],
        task: type[TaskWithDefaults],
        device: torch.device,
        bf16: bool = True,
    ) -> None:
        # Hyperparameters added after the export was written use their defaults.
        self.export = export = replace(export, settings=get_default_params(task) | export.settings)
        self.kind, self.settings, self.info = export.model, export.settings, export.info
        self.classes, self.temperature = export.classes, export.temperature
        self.thresholds = export.thresholds
        self.task = task(export.info)
        self.task.mixed_precision &= bf16  # type: ignore[misc]
        self.precision = "bf16" if self.task.mixed_precision and has_bf16(device) else "float32"
        self.adapter = get_adapter_class(self.kind)(self.task, export, files)
        with torch.random.fork_rng(devices=[]):  # preserve the caller's RNG state
            module = self.task.build(self.settings)
        try:
            module.load_state_dict(safetensors.torch.load(files[WEIGHTS]))
        except RuntimeError as error:
            raise InputError(
                f"The weights do not fit the model that {task.__name__} builds. "
                f"Use the task as it was when {self.kind} was trained. {error}"
            ) from error
        self.evaluator = Evaluator(self.task, self.settings, module.eval(), device)
        self.module = self.evaluator.model

    def predict(
        self, data: InputData, split: str | None = None, *, force: bool = False
    ) -> pa.Table:
        """Return the `tidetune predict` table for `data`: a table, a dataset or plain Parquet."""
        return pa.concat_tables(self.answers(data, split, force=force))

    def answers(
        self,
        data: InputData,
        split: str | None = None,
        *,
        force: bool = False,
        on_progress: ProgressCallback = ignore_progress,
    ) -> Iterator[pa.Table]:
        """Yield the rows of `predict`, one table per shard."""
        schema = None
        for chunk in iter_chunks(self.export, self.adapter, data, split, force):
            try:
                table = (
                    build_prediction_table(
                        self.export, self.adapter, chunk, self.decode_rows(chunk.rows), self.outputs
                    )
                    if len(chunk.rows)
                    else None
                )
            except InputError as error:
                raise InputError(f"In {chunk.origin}: {error}") from error
            if table:
                schema = schema or table.schema
                if table.schema != schema:
                    raise InputError(
                        f"{chunk.origin} has a different schema from the preceding data. "
                        "Predict on it separately."
                    )
                yield table
            on_progress("Predicting", round(100 * chunk.progress), 100)
        if schema is None:
            raise InputError(_EMPTY_DATA_MESSAGE)

    def predict_one(self, **readings: Any) -> dict[str, Any]:
        """Run MAFT on one sample, given any subset of `aerial`, `sar`, `acoustic` and `ais`.

        An image is a path, encoded bytes, a PIL image or an array. `acoustic` may also be the path
        of an audio file. `ais` is a dict keyed by feature name, or a dataset's list of values.
        Calls from several threads are safe.
        """
        if self.kind != "maft":
            raise InputError(f"`predict_one` supports only MAFT. For {self.kind}, use `predict`.")
        inputs = self.adapter.preprocess_sample(readings)
        with _CUDA_GRAPH_LOCK if self.evaluator.device.type == "cuda" else nullcontext():
            outputs = self._predictor(inputs)
        (probabilities,) = self.calibrate_outputs(outputs)
        return {
            "prediction": self.classes[probabilities.argmax()],
            "confidence": float(probabilities.max()),
            "probabilities": dict(zip(self.classes, probabilities.tolist(), strict=True)),
        }

    @cached_property
    def _predictor(self) -> SingleSamplePredictor:
        network, device = (
            self.adapter.build_network(copy.deepcopy(self.module)),
            self.evaluator.device,
        )
        if device.type == "cpu":
            network = self.adapter.skip_absent_sensors(network)
        return SingleSamplePredictor(network, device, self.precision == "bf16")

    def score(
        self, data: InputData, split: str | None = None, *, force: bool = False
    ) -> dict[str, float]:
        """Compute the task's metrics on uncalibrated outputs, as `tidetune best` reports them."""

        def require_labels(chunk: Chunk) -> pa.Table:
            label_mask = self.adapter.get_label_mask(chunk.rows)
            if self.task.targets and (label_mask is None or not label_mask.all()):
                raise InputError(
                    f"Not every row of {chunk.origin} has a label that the model knows, so it "
                    "cannot be scored. `predict` needs no labels."
                )
            return chunk.rows

        predictions = self.evaluate_tables(
            map(require_labels, iter_chunks(self.export, self.adapter, data, split, force))
        )
        return self.evaluator.compute_metrics(predictions, self.export.fitted)

    def decode_rows(self, rows: pa.Table) -> Arrays:
        """Decode `rows` into the task's arrays, with placeholders for missing labels and groups."""
        if "group" not in rows.column_names:
            rows = rows.append_column("group", pa.array(np.arange(len(rows))))
        rows = self.adapter.fill_placeholders(rows)
        required = self.task.columns or self.export.data["columns"]
        try:
            arrays = {name: np.asarray(array) for name, array in self.task.decode(rows).items()}
        except KeyError as error:
            if not (missing := [name for name in required if name not in rows.column_names]):
                raise
            raise InputError(
                f"The data lacks columns that the model was trained with: {', '.join(missing)}. "
                "Add them."
            ) from error
        groups = [
            hash_group_name(str(group)) for group in rows["group"].cast(pa.string()).to_pylist()
        ]
        return arrays | {"group": np.array(groups, np.int64)}

    def samples(self, rows: pa.Table) -> Arrays:
        """Convert `rows` to model inputs, using the same evaluation view as the search."""
        return self.adapter.build_view(self.decode_rows(rows))

    @torch.no_grad()
    @flush_denormals()
    def outputs(self, samples: Arrays) -> np.ndarray:
        """Return the module's uncalibrated outputs, one row per sample."""
        count = len(next(iter(samples.values())))
        if not count:
            return np.empty((0, len(self.classes)), np.float32)
        batch_size = compute_batch_size(count, count_bytes(samples), _MAX_BATCH_BYTES)
        batches = (
            copy_to_device(samples, self.evaluator.device, slice(start, start + batch_size))
            for start in range(0, count, batch_size)
        )
        return torch.cat([self.evaluator.forward(batch) for batch in batches]).cpu().numpy()

    def probabilities(self, samples: Arrays) -> np.ndarray:
        """Return calibrated probabilities of shape [sample, class]."""
        return self.calibrate_outputs(self.outputs(samples))

    def calibrate_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Convert the module's `outputs` to calibrated probabilities."""
        if self.export.output_kind == "values":
            raise InputError(f"{self.kind} outputs values, not probabilities. Use `outputs`.")
        logits = outputs.reshape(len(outputs), len(self.classes))
        return calibration.compute_probabilities(logits, self.export.output_kind, self.temperature)

    def evaluate_tables(self, tables: Iterable[pa.Table]) -> Predictions:
        """Compute outputs, targets and loss, holding one of the labeled `tables` at a time."""
        outputs, targets, loss = [], [], 0.0
        for samples in map(self.samples, filter(len, tables)):
            if len(samples["group"]):
                outputs.append(array := self.outputs(samples))
                targets.append(
                    {n: samples[n] for n in (*self.task.targets, "group") if n in samples}
                )
                tensor = torch.from_numpy(array).to(self.evaluator.device)
                batch = copy_to_device(samples, self.evaluator.device)
                loss += len(array) * self.task.loss(tensor, batch, self.settings).item()
        if not outputs:
            raise InputError(_EMPTY_DATA_MESSAGE)
        rows = {name: np.concatenate([chunk[name] for chunk in targets]) for name in targets[0]}
        return Predictions(np.concatenate(outputs), rows, loss / len(rows["group"]), None)
