"""Import a manifest as inference data for a trained model. Labels are optional."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tidetune.core.errors import InputError
from tidetune.core.utils.progress import ProgressCallback, ignore_progress
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.headers import normalize_column_name
from tidetune.maritime.io.tables import CsvTable
from tidetune.maritime.maft.data.images import find_depth_mismatches
from tidetune.maritime.maft.importer import features as ais
from tidetune.maritime.maft.importer import manifest
from tidetune.maritime.maft.importer.media import spool_media_files
from tidetune.maritime.maft.importer.rows import (
    ROWS_PER_BATCH,
    build_table,
    filter_sensor_rows,
    resolve_sensor_files,
)
from tidetune.storage.datasets.reader import Dataset
from tidetune.storage.datasets.writer import write_dataset

_INHERITED_KEYS = ("classes", "ais_features", "image_size", "levels")


def import_inference_data(
    out: str | Path,
    path: str | Path,
    training_info: Mapping[str, Any],
    *,
    root: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    without: Collection[str] = (),
    overwrite: bool = False,
    on_progress: ProgressCallback = ignore_progress,
) -> Dataset:
    """Like `import_manifest`, but writes every row to the test split, in manifest order.

    `training_info` is the `info` of the model's training dataset.
    """
    diagnostics = Diagnostics()
    sheet = manifest.read_unlabeled_manifest(Path(path), columns or {}, diagnostics)
    files = resolve_sensor_files(
        sheet, Path(root) if root else Path(path).parent, without, diagnostics
    )
    features = _read_ais_features(sheet, training_info, "ais" not in without, diagnostics)
    sheet, rows = filter_sensor_rows(
        sheet, files, features, Diagnostics(dropped=diagnostics.dropped)
    )
    rows = replace(rows, labels=manifest.match_labels(sheet, training_info["classes"]))
    if diagnostics.dropped:
        diagnostics.add_note(f"Dropped: {diagnostics.format_dropped()}.")
    info = {key: training_info[key] for key in _INHERITED_KEYS if key in training_info}
    info |= {"source": "manifest", "dropped": dict(diagnostics.dropped), "notes": diagnostics.notes}

    def iter_tables() -> Iterator[tuple[str, pa.Table]]:
        groups, row_count = np.array(rows.groups), len(rows.groups)
        size, cutoff_hz = training_info["image_size"], training_info.get("highest_hertz")
        with spool_media_files(rows.files, size, on_progress, cutoff_hz) as spool:
            _check_bit_depths(spool.get_high_depth_sensors(), training_info)
            for start in range(0, row_count, ROWS_PER_BATCH):
                batch = np.arange(start, min(row_count, start + ROWS_PER_BATCH))
                table = build_table(rows, batch, groups, rows.features, spool)
                yield "test", table if any(rows.labels) else table.drop_columns("label")
                on_progress("Writing", start + len(batch), row_count)

    return write_dataset(out, "maft", iter_tables(), info, overwrite=overwrite, test_only=True)


def _check_bit_depths(sensors: Collection[str], training_info: Mapping[str, Any]) -> None:
    if mismatches := find_depth_mismatches(sorted(sensors), training_info):
        raise InputError(f"The {mismatches[0]}.")


def _read_ais_features(
    sheet: CsvTable, training_info: Mapping[str, Any], use_ais: bool, diagnostics: Diagnostics
) -> ais.Features:
    """Return the AIS features in the order of `training_info`, imputed with its medians."""
    names, medians = training_info["ais_features"], training_info.get("ais_medians", {})
    titles = ais.find_feature_columns(sheet, names) if use_ais else []
    columns = ais.read_columns(sheet, titles, Diagnostics()) if titles else {}
    encoded = ais.encode_features(
        columns, len(sheet), Diagnostics(), training_info.get("angle_units")
    )
    by_key = dict(zip(map(normalize_column_name, encoded.names), encoded.values.T, strict=True))
    indicators = set(map(ais.get_indicator_name, names))
    measurements = [name for name in names if name in medians or name not in indicators]
    available = [name for name in measurements if normalize_column_name(name) in by_key]
    if not available or not columns:
        diagnostics.add_note("No column gives one of the model's AIS features, so no row has AIS.")
        return ais.Features(names, np.full((len(sheet), len(names)), np.nan, np.float32))
    if "generator" in training_info:
        raise InputError(
            "The model was trained on generated AIS values, whose scales are not your columns'. "
            "Pass --without ais."
        )
    nan_column = np.full(len(sheet), np.nan)
    values = np.column_stack(
        [by_key.get(normalize_column_name(name), nan_column) for name in measurements]
    )
    features = ais.Features(measurements, values)
    for name, column in zip(measurements, values.T, strict=True):
        is_missing = np.isnan(column) & features.present
        # The model has an indicator only for features that had missing values in training.
        allows_missing = name in medians and ais.get_indicator_name(name) in names
        if is_missing.any() and not allows_missing:
            problem = f"{name} has no value, and the model needs one wherever there is AIS"
            hint = f"Fill in all of {', '.join(measurements)} or none, or pass --without ais"
            raise sheet.build_error(int(is_missing.argmax()), problem, hint)
    diagnostics.add_note(f"AIS features: {', '.join(available)}.")
    return features.impute_missing(dict.fromkeys(measurements, 0.0) | medians, names)
