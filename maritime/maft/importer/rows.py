"""Parsed manifest rows and their conversion to the dataset's schema."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from tidetune.core.errors import InputError
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.tables import CsvTable
from tidetune.maritime.maft.importer import features as ais
from tidetune.maritime.maft.importer import manifest
from tidetune.maritime.maft.importer.media import Spool
from tidetune.maritime.maft.sensors import IMAGE_CHANNELS, SENSORS

SCHEMA = pa.schema(
    {
        **dict.fromkeys(("group", "label", "given_group"), pa.string()),
        "line": pa.int64(),
        **dict.fromkeys(IMAGE_CHANNELS, pa.binary()),
        "ais": pa.list_(pa.float32()),
    }
)
ROWS_PER_BATCH = 64

Files = dict[str, list[Path | None]]


@dataclass(frozen=True)
class ManifestRows:
    lines: np.ndarray
    labels: Sequence[str | None]
    groups: list[str]
    vessels: list[str]
    files: Files
    features: ais.Features


def resolve_sensor_files(
    sheet: CsvTable, root: Path, without: Collection[str], diagnostics: Diagnostics
) -> Files:
    if unknown := set(without) - set(SENSORS):
        raise InputError(
            f"--without {min(unknown)} is not known. Give one of {', '.join(SENSORS)}."
        )
    return {
        sensor: [None] * len(sheet)
        if sensor in without
        else manifest.resolve_sensor_paths(sheet, sensor, root, diagnostics)
        for sensor in IMAGE_CHANNELS
    }


def filter_sensor_rows(
    sheet: CsvTable, files: Files, features: ais.Features, diagnostics: Diagnostics
) -> tuple[CsvTable, ManifestRows]:
    """Drop rows that have no sensor data. `labels` of the result is empty; the caller sets it."""
    groups = manifest.read_groups(sheet, diagnostics)
    has_sensor = features.present | [any(paths) for paths in zip(*files.values(), strict=True)]
    if not has_sensor.any():
        raise InputError(
            f"No row of {sheet.name} that can be used has a file or AIS value. "
            f"{' '.join(diagnostics.notes)} Name the right columns with --column."
        )
    diagnostics.count_dropped("rows without any sensor", (~has_sensor).sum())
    sheet, rows = sheet.filter_rows(has_sensor), np.flatnonzero(has_sensor)
    return sheet, ManifestRows(
        sheet.line_numbers,
        [],
        [groups[row] for row in rows],
        manifest.read_vessels(sheet),
        {sensor: [paths[row] for row in rows] for sensor, paths in files.items()},
        replace(features, values=features.values[has_sensor]),
    )


def build_table(
    rows: ManifestRows, batch: np.ndarray, groups: np.ndarray, features: ais.Features, spool: Spool
) -> pa.Table:
    images = {
        sensor: [spool.read_entry(sensor, path) if (path := paths[row]) else None for row in batch]
        for sensor, paths in rows.files.items()
    }
    columns = {
        "group": groups[batch],
        "label": [rows.labels[row] for row in batch],
        "given_group": [rows.groups[row] for row in batch],
        "line": rows.lines[batch],
        **images,
        "ais": [None if np.isnan(values[0]) else values for values in features.values[batch]],
    }
    return pa.table(columns, SCHEMA)
