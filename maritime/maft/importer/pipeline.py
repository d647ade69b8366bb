"""The import pipeline: read the manifest, assign splits and write the dataset."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tidetune.core.errors import InputError
from tidetune.core.utils.progress import ProgressCallback, ignore_progress
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.maft.data.images import check_image_size, fit_levels
from tidetune.maritime.maft.data.splits import SPLITS
from tidetune.maritime.maft.importer import features as ais
from tidetune.maritime.maft.importer import manifest
from tidetune.maritime.maft.importer.media import Spool, spool_media_files
from tidetune.maritime.maft.importer.rows import (
    ROWS_PER_BATCH,
    ManifestRows,
    build_table,
    filter_sensor_rows,
    resolve_sensor_files,
)
from tidetune.maritime.maft.importer.splits import assign_splits, find_components
from tidetune.maritime.maft.statistics import compute_ais_digests
from tidetune.storage.datasets.reader import Dataset
from tidetune.storage.datasets.writer import write_dataset


def import_manifest(
    out: str | Path,
    path: str | Path,
    *,
    root: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    features: Sequence[str] = (),
    without: Collection[str] = (),
    image_size: int = 224,
    seed: int = 0,
    overwrite: bool = False,
    on_progress: ProgressCallback = ignore_progress,
) -> Dataset:
    """Write the rows listed in the CSV file at `path` to `out`, a directory or an s3:// URI.

    Paths are relative to `root` (default: the manifest's directory). `columns` maps field names to
    CSV titles, `features` overrides the detected AIS columns, and `without` lists sensors to omit.
    """
    check_image_size(image_size)
    diagnostics = Diagnostics()
    directory = Path(root) if root else Path(path).parent
    rows, given_splits = _read_rows(
        Path(path), directory, columns or {}, features, without, diagnostics
    )
    info: dict[str, Any] = {"source": "manifest", "classes": sorted(set(map(str, rows.labels)))}

    def iter_tables() -> Iterator[tuple[str, pa.Table]]:
        with spool_media_files(rows.files, image_size, on_progress) as spool:
            groups, splits = _merge_and_split(rows, given_splits, spool, seed, diagnostics)
            medians = rows.features.compute_medians(splits == "train")
            imputed = rows.features.impute_missing(medians)
            if diagnostics.dropped:
                diagnostics.add_note(f"Dropped: {diagnostics.format_dropped()}.")
            info.update(
                ais_features=imputed.names,
                ais_medians=medians,
                angle_units=rows.features.angle_units,
                image_size=image_size,
                highest_hertz=spool.cutoff_hz,
                complete=bool(imputed.present.all() and all(map(all, rows.files.values()))),
                levels=_fit_sensor_levels(rows, spool, splits == "train"),
                dropped=dict(diagnostics.dropped),
                notes=diagnostics.notes,
            )
            written_count = 0
            for split, batch in _iter_batches(groups, splits):
                yield split, build_table(rows, batch, groups, imputed, spool)
                on_progress("Writing", written_count := written_count + len(batch), len(groups))

    return write_dataset(out, "maft", iter_tables(), info, overwrite=overwrite)


def _read_rows(
    path: Path,
    root: Path,
    column_overrides: Mapping[str, str],
    requested: Sequence[str],
    without: Collection[str],
    diagnostics: Diagnostics,
) -> tuple[ManifestRows, list[str | None]]:
    """Return the rows and each row's split from the manifest, if any."""
    sheet = manifest.read_manifest(path, column_overrides, diagnostics)
    files = resolve_sensor_files(sheet, root, without, diagnostics)
    columns = {} if "ais" in without else ais.read_columns(sheet, requested, diagnostics)
    if columns and not requested:
        labels, groups = (
            manifest.read_labels(sheet, diagnostics),
            manifest.read_groups(sheet, diagnostics),
        )
        columns = ais.drop_leaking_columns(columns, labels, groups, diagnostics)
    sheet, rows = filter_sensor_rows(
        sheet, files, ais.encode_features(columns, len(sheet), diagnostics), diagnostics
    )
    return replace(rows, labels=manifest.read_labels(sheet, diagnostics)), manifest.read_splits(
        sheet
    )


def _merge_and_split(
    rows: ManifestRows,
    given_splits: list[str | None],
    spool: Spool,
    seed: int,
    diagnostics: Diagnostics,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's group, after merging those that share a vessel or content, and split."""
    digests = {
        sensor: [spool.entries[sensor, path].digest if path else None for path in paths]
        for sensor, paths in rows.files.items()
    }
    ais_only = np.array([not any(paths) for paths in zip(*rows.files.values(), strict=True)])
    imputed = rows.features.impute_missing(rows.features.compute_medians(np.ones_like(ais_only)))
    digests["ais"] = compute_ais_digests(imputed.values, ais_only)
    row_count, identifiers = len(rows.labels), [rows.groups, rows.vessels]
    given_count = len(set(rows.groups))
    group_count = find_components(identifiers, row_count).max() + 1
    vessel_note = (
        f"Shared vessels join the {given_count:,} groups into {group_count:,}, so that each "
        "vessel stays within one split."
    )
    components = find_components([*identifiers, *digests.values()], row_count)
    splits = assign_splits(components, list(map(str, rows.labels)), given_splits, seed)
    sizes = {
        sensor: find_components([*identifiers, keys], row_count).max() + 1
        for sensor, keys in digests.items()
    }
    duplicated = [
        sensor for sensor in sorted(sizes, key=sizes.__getitem__) if sizes[sensor] < group_count
    ]
    merge_note = (
        f"Repeated {' and '.join(duplicated)} content joins the {group_count:,} groups into "
        f"{components.max() + 1:,}, so that it stays within one split."
    )
    if empty_splits := [split for split in SPLITS if split not in splits]:
        cause = f"There are only {group_count} groups to split. Add more."
        if group_count < given_count:
            cause = f"{vessel_note} Add other vessels, or delete the column of vessel ids."
        if duplicated:
            cause = f"{merge_note} Add distinct files, or give --without {duplicated[0]}."
        raise InputError(f"The {empty_splits[0]} split would be empty. {cause}")
    if group_count < given_count:
        diagnostics.add_note(vessel_note)
    if duplicated:
        diagnostics.add_note(merge_note)
    if moved := sum(g not in (None, s) for g, s in zip(given_splits, splits, strict=True)):
        diagnostics.add_note(
            f"{moved:,} rows left the split they were given: to fill one that was not given, or "
            "to join their group, their vessel or their repeated content."
        )
    _, first_rows = np.unique(components, return_index=True)
    return np.array(rows.groups)[first_rows][components], splits


def _fit_sensor_levels(
    rows: ManifestRows, spool: Spool, is_train: np.ndarray
) -> dict[str, list[float]]:
    """Fit one intensity scale per sensor for images above 8 bits, on the training split."""
    sensor_levels = {}
    for sensor, paths in rows.files.items():
        levels = [spool.entries[sensor, path].levels if path else None for path in paths]
        train_stats = [
            stats for stats, include in zip(levels, is_train, strict=True) if stats and include
        ]
        if image_stats := train_stats or list(filter(None, levels)):
            sensor_levels[sensor] = fit_levels(np.array(image_stats))
    return sensor_levels


def _iter_batches(groups: np.ndarray, splits: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield (split, row indices) with groups shuffled: manifests are often sorted by class."""
    names, group_index = np.unique(groups, return_inverse=True)
    order = np.argsort(np.random.default_rng(0).permutation(len(names))[group_index], kind="stable")
    for split in SPLITS:
        rows = order[splits[order] == split]
        for start in range(0, len(rows), ROWS_PER_BATCH):
            yield split, rows[start : start + ROWS_PER_BATCH]
