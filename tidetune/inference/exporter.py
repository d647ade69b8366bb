"""Export a trial's checkpoint as a self-contained model directory."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch

from tidetune.core.errors import InputError, SearchFailedError
from tidetune.core.registry import BUILTIN_TASKS
from tidetune.core.rows import SearchRow, TrialRow
from tidetune.core.splits import SPLIT_PARTS
from tidetune.core.task_loader import TaskWithDefaults, get_default_params
from tidetune.core.utils.progress import ProgressCallback
from tidetune.core.version import VERSION
from tidetune.inference import calibration
from tidetune.inference.adapter import get_adapter_class
from tidetune.inference.model import Model
from tidetune.inference.model_card import (
    describe_calibration,
    describe_test_scores,
    render_model_card,
)
from tidetune.inference.onnx_export import to_onnx
from tidetune.search_spaces.config import SearchConfig
from tidetune.storage.datasets.reader import Dataset
from tidetune.storage.exports import (
    MANIFEST,
    MODEL_CARD,
    ONNX,
    WEIGHTS,
    ExportMetadata,
    write_export,
)
from tidetune.storage.record.writer import to_json_value
from tidetune.training.devices import prepare_device
from tidetune.training.evaluator import Predictions
from tidetune.training.local_runner import LocalRunner, merge_validation_into_train

OUTPUT_KINDS = ("classes", "flags", "values")


def export_checkpoint(
    search: SearchRow,
    trial: TrialRow,
    checkpoint: tuple[dict[str, Any], bytes],
    config: SearchConfig,
    dataset: Dataset,
    out: str | Path,
    refit: bool,
    onnx: bool,
    overwrite: bool,
    on_progress: ProgressCallback,
) -> dict[str, Any]:
    metadata, weights = checkpoint
    task = config.task.load_class()
    device = prepare_device(torch.get_num_threads(), allow_gpu=config.spec.resources.gpus != 0)
    manifest = _build_manifest(search, trial, task, dataset, metadata)
    files = {
        WEIGHTS: weights,
        **get_adapter_class(manifest.model).get_extra_files(manifest.settings),
    }

    base_model = Model(manifest, files, task, device)
    validation = base_model.evaluate_tables(
        _iter_tables(dataset, "validation", "Calibrating", on_progress)
    )
    manifest = replace(
        _calibrate_manifest(base_model, validation),
        stand_ins=_find_placeholders(base_model, dataset),
    )
    if refit:
        memory_budget = search.memory_limit or math.inf
        files[WEIGHTS] = _refit_weights(config, trial, dataset, memory_budget, on_progress)

    model = Model(manifest, files, task, device)
    test = model.evaluate_tables(
        _iter_tables(dataset, "test", "Scoring the test split", on_progress)
    )
    scores = manifest.scores | {
        "test": model.evaluator.compute_metrics(test, manifest.fitted),
        "precision": model.precision,
        "calibration": _measure_calibration(model, {"validation": validation, "test": test}),
    }
    origin = manifest.origin | {"refit": refit, "onnx": None}
    if onnx:
        on_progress("Converting to ONNX", 0, 1)
        float32_model = Model(manifest, files, task, torch.device("cpu"), bf16=False)
        files[ONNX], origin["onnx"] = to_onnx(
            float32_model, next(dataset.iter_tables("validation"))
        )
    manifest = replace(manifest, origin=origin, scores=to_json_value(scores))
    files[MODEL_CARD] = render_model_card(manifest, model.adapter.limitations).encode()
    directory = write_export(out, manifest, files, overwrite)
    return _build_summary(manifest) | {
        "folder": str(directory),
        "files": sorted([*files, MANIFEST]),
    }


def _build_summary(manifest: ExportMetadata) -> dict[str, Any]:
    remarks = [describe_test_scores(manifest)]
    if manifest.scores["calibration"]:
        remarks.append(describe_calibration(manifest))
    fields = ("model", "classes", "temperature", "thresholds", "origin", "scores")
    return {name: getattr(manifest, name) for name in fields} | {"remarks": remarks}


def _iter_tables(
    dataset: Dataset, split: str, stage: str, on_progress: ProgressCallback
) -> Iterator[pa.Table]:
    row_count = 0
    for table in dataset.iter_tables(split):
        on_progress(stage, row_count, dataset.count_rows(split))
        yield table
        row_count += len(table)


def _build_manifest(
    search: SearchRow,
    trial: TrialRow,
    task: type[TaskWithDefaults],
    dataset: Dataset,
    checkpoint: dict[str, Any],
) -> ExportMetadata:
    test_result = trial.test or {}
    if task.output_kind not in OUTPUT_KINDS:
        raise InputError(f"{task.__name__}.output_kind must be one of {', '.join(OUTPUT_KINDS)}.")
    splits = {
        split: {
            "rows": dataset.count_rows(split),
            "groups": sum(dataset.groups.get(part, 0) for part in parts),
            "labels": dataset.count_classes(split),
        }
        for split, parts in SPLIT_PARTS.items()
    }
    return ExportMetadata(
        model=search.model,
        settings=get_default_params(task) | checkpoint["settings"],
        info=dataset.info,
        fitted=checkpoint["fitted"],
        output_kind=task.output_kind if task.targets else "values",
        classes=[],
        temperature=1.0,
        thresholds={},
        stand_ins={},
        data={
            "model": dataset.model,
            "fingerprint": dataset.fingerprint,
            "columns": dataset.columns,
            "splits": splits,
        },
        origin={
            "search": search.name,
            "state": search.state,
            "trial": trial.number,
            "winner": trial.number == search.best,
            "verdict": search.verdict,
            "reason": (search.confirmation or {}).get("reason"),
            "epochs": trial.best_epoch,
            "seed": trial.seed,
            "exported_at": datetime.now(UTC).isoformat(timespec="seconds"),
            "versions": {"tidetune": VERSION, "torch": str(torch.__version__)},
        },
        scores={
            "metric": search.metric,
            "search_validation": trial.metrics,
            "search_test": test_result.get("metrics", {}),
            "search_test_intervals": test_result.get("intervals", {}),
        },
    )


def _find_placeholders(model: Model, dataset: Dataset) -> dict[str, Any]:
    """Return a placeholder for missing labels, unless the model's outputs depend on the label."""
    column = next(iter(model.task.targets), None)
    if model.kind in BUILTIN_TASKS or column is None or column not in dataset.columns:
        return {}
    rows = next(dataset.iter_tables("validation"))
    try:
        label = json.loads(json.dumps(rows[column][0].as_py()))
        masked_rows = rows.drop_columns(column).append_column(column, pa.array([label] * len(rows)))
        original, masked = (model.outputs(model.samples(table)) for table in (rows, masked_rows))
    except Exception:  # custom task code may raise any exception on these rows
        return {}
    return {column: label} if np.array_equal(original, masked) else {}


def _calibrate_manifest(model: Model, validation: Predictions) -> ExportMetadata:
    outputs, kind = validation.outputs, model.export.output_kind
    classes = model.adapter.get_class_names(math.prod(outputs.shape[1:]))
    if kind == "values":
        return replace(model.export, classes=classes)
    _check_output_kind(model, validation)
    temperature = calibration.fit_temperature(
        outputs, model.adapter.get_targets(validation.rows), kind
    )
    pairs = (
        zip(classes, model.adapter.get_thresholds(classes), strict=True) if kind == "flags" else ()
    )
    thresholds = {name: calibration.calibrate_threshold(p, temperature) for name, p in pairs}
    return replace(model.export, classes=classes, temperature=temperature, thresholds=thresholds)


def _check_output_kind(model: Model, validation: Predictions) -> None:
    outputs, target = validation.outputs, model.task.targets[0]
    targets = (
        model.adapter.get_targets(validation.rows) if target in validation.rows else np.empty(0)
    )
    if model.export.output_kind == "classes":
        valid = outputs.ndim == 2 and outputs.shape[1] > 1 and targets.shape == outputs.shape[:1]
        valid = (
            valid and targets.dtype.kind != "f" and np.isin(targets, range(outputs.shape[1])).all()
        )
    else:
        valid = targets.size == outputs.size and np.isin(targets, (0, 1)).all()
    if not valid:
        raise InputError(
            f"{type(model.task).__name__}'s outputs, of shape {outputs.shape}, and its `{target}`, "
            f"{targets.dtype} of shape {targets.shape}, do not fit its output_kind, "
            f"{model.export.output_kind!r}. Give the task output_kind = 'classes' for one logit "
            "per class, 'flags' for binary logits, or 'values' for anything else."
        )


def _measure_calibration(model: Model, splits: dict[str, Predictions]) -> dict[str, Any]:
    kind = model.export.output_kind
    return {
        split: {
            name: calibration.compute_calibration_metrics(
                predictions.outputs, model.adapter.get_targets(predictions.rows), kind, temperature
            )
            for name, temperature in (("before", 1.0), ("after", model.temperature))
        }
        for split, predictions in splits.items()
        if kind != "values"
    }


def _refit_weights(
    config: SearchConfig,
    trial: TrialRow,
    dataset: Dataset,
    memory_limit: float,
    on_progress: ProgressCallback,
) -> bytes:
    """Retrain on train and validation data with the trial's seed and schedule, to `best_epoch`."""
    assert trial.best_epoch is not None
    on_progress("Refitting", 0, trial.best_epoch)
    merged = merge_validation_into_train(dataset)
    runner = LocalRunner(
        config.task.load_class(),
        merged,
        torch.get_num_threads(),
        memory_limit,
        allow_gpu=config.spec.resources.gpus != 0,
    )
    trainer = runner.create_trainer(trial.params, config.epochs, trial.seed, rank_parts=())
    while trainer.epoch < trial.best_epoch:
        if not math.isfinite(loss := trainer.train_epoch().item()):
            raise SearchFailedError(
                f"The refit diverged: its loss was {loss} in epoch {trainer.epoch}. "
                "Export without --refit."
            )
        on_progress("Refitting", trainer.epoch, trial.best_epoch)
    return safetensors.torch.save(trainer.evaluator.copy_weights())
