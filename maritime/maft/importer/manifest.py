"""Parse labels, groups, splits and file paths from the manifest."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from unicodedata import normalize

import numpy as np

from tidetune.core.errors import InputError
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.headers import ColumnSchema
from tidetune.maritime.io.tables import CsvTable, read_csv_tables

_PATH_COLUMN_SUFFIXES = dict.fromkeys(
    ("", "path", "file", "filename", "filepath", "image", "img", "imagepath", "imagefile"), 1.0
)
_MANIFEST_VOCABULARY = ColumnSchema(
    aliases={
        "label": "label classname labelname class classlabel category target anomalytype anomaly",
        "group": "groupid group sceneid scene eventid encounterid",
        # After "group", so that a manifest whose only identifier is the vessel's is grouped by it.
        "vessel": "mmsi vesselid shipid imo vessel",
        "split": "split subset partition",
        "aerial": "aerial optical rgb photo eo image",
        "sar": "sar radar",
        "acoustic": "acoustic audio sound wav recording hydrophone",
        "spectrogram": "spectrogram melspectrogram mel spec",
    },
    required=("label",),
    units=dict.fromkeys(("aerial", "sar", "acoustic", "spectrogram"), _PATH_COLUMN_SUFFIXES),
    keywords={
        "label": {"label"},
        "aerial": {"aerial", "optical", "photo"},
        "sar": {"sar"},
        "acoustic": {"acoustic", "audio"},
        "spectrogram": {"spectrogram"},
    },
    excluded_keywords={"id", "has", "present", "rate", "duration", "width", "height", "time"},
    fallback_aliases={"group": "vesselid shipid mmsi trackid vessel"},
)
_SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def read_manifest(
    path: Path, column_overrides: Mapping[str, str], diagnostics: Diagnostics
) -> CsvTable:
    """Return the rows that have a label."""
    sheet = _read_table(path, _MANIFEST_VOCABULARY, column_overrides, diagnostics)
    is_labeled = np.array([label is not None for label in sheet.parse_names("label")])
    if not is_labeled.any():
        raise InputError(
            f"The column {sheet.mapping.get_column_name('label')} of {sheet.name} is blank. "
            "Fill in the labels, or name their column with --column label=NAME."
        )
    diagnostics.count_dropped("rows without a label", (~is_labeled).sum())
    return sheet.filter_rows(is_labeled)


def read_unlabeled_manifest(
    path: Path, column_overrides: Mapping[str, str], diagnostics: Diagnostics
) -> CsvTable:
    """Return every row, with or without a label."""
    return _read_table(
        path, replace(_MANIFEST_VOCABULARY, required=()), column_overrides, diagnostics
    )


def _read_table(
    path: Path,
    vocabulary: ColumnSchema,
    column_overrides: Mapping[str, str],
    diagnostics: Diagnostics,
) -> CsvTable:
    if path.is_dir():
        raise InputError(f"{path} is a directory. Give the CSV file that lists the samples.")
    sheet, *others = read_csv_tables(path, vocabulary, column_overrides)
    if others:
        raise InputError(f"{path} contains several files. Unpack it, and give the manifest.")
    mapping = ", ".join(
        f"{field} from {sheet.mapping.get_column_name(field)}" for field in sheet.mapping.indices
    )
    diagnostics.add_note(f"Columns: {mapping or 'none named'}.")
    return sheet


def match_labels(sheet: CsvTable, classes: Sequence[str]) -> list[str | None]:
    """Return each row's label, or None, normalized to its spelling in `classes`."""
    spellings = {_normalize_name(name): name for name in classes}
    return [
        name and spellings.get(_normalize_name(name), name) for name in sheet.parse_names("label")
    ]


def read_labels(sheet: CsvTable, diagnostics: Diagnostics) -> list[str]:
    labels = _unify_spellings(sheet.parse_names("label"), _normalize_name, diagnostics)
    if len(set(labels)) < 2:
        raise InputError(
            f"{sheet.name} has {len(set(labels))} classes in rows with a sensor, and a search "
            "needs two or more. Add rows, or name the right column with --column label=NAME."
        )
    return labels


def read_groups(sheet: CsvTable, diagnostics: Diagnostics) -> list[str]:
    """A row with no group value forms a singleton group."""
    names = sheet.parse_names("group")
    if None in names:
        diagnostics.add_note(
            f"{names.count(None):,} rows have no group, so each is split on its own. Rows of one "
            "ship or scene should share a group."
        )
    names = [name or f"line {line}" for name, line in zip(names, sheet.line_numbers, strict=True)]
    return _unify_spellings(names, _normalize_id, Diagnostics())


def read_vessels(sheet: CsvTable) -> list[str]:
    """Return each row's normalized vessel id, which is empty if the cell is blank or 0."""
    return [_normalize_id(name or "") for name in sheet.parse_names("vessel")]


def read_splits(sheet: CsvTable) -> list[str | None]:
    splits = []
    for row, name in enumerate(sheet.parse_names("split")):
        if name and name.casefold() not in _SPLIT_ALIASES:
            hint = "Write train, validation or test, or leave it blank"
            raise sheet.build_error(row, f"the split is {name}", hint)
        splits.append(_SPLIT_ALIASES[name.casefold()] if name else None)
    return splits


def _normalize_name(name: str) -> str:
    return " ".join(normalize("NFKC", name).casefold().split())


def _normalize_id(name: str) -> str:
    return _normalize_name(name).lstrip("0")


def _unify_spellings(
    names: list[str] | list[str | None], key: Callable[[str], str], diagnostics: Diagnostics
) -> list[str]:
    """Replace `names` that have the same `key` with their most frequent spelling."""
    spellings: defaultdict[str, list[str]] = defaultdict(list)
    for name, _ in Counter(map(str, names)).most_common():
        spellings[key(name)].append(name)
    for canonical, *others in spellings.values():
        if others:
            diagnostics.add_note(
                f"The label {canonical!r} is also written {', '.join(map(repr, others))}."
            )
    canonical_names = {name: variants[0] for variants in spellings.values() for name in variants}
    return [canonical_names[str(name)] for name in names]


def resolve_sensor_paths(
    sheet: CsvTable, sensor: str, root: Path, diagnostics: Diagnostics
) -> list[Path | None]:
    """For "acoustic", rows without a recording fall back to the spectrogram column."""
    files = _resolve_paths(sheet, sensor, root, diagnostics)
    if sensor != "acoustic":
        return files
    spectrograms = _resolve_paths(sheet, "spectrogram", root, diagnostics)
    return [file or spectrogram for file, spectrogram in zip(files, spectrograms, strict=True)]


def _resolve_paths(
    sheet: CsvTable, sensor: str, root: Path, diagnostics: Diagnostics
) -> list[Path | None]:
    """Resolve paths against `root`, stripping the directory prefix of another machine."""
    raw_paths = [name.replace("\\", "/") if name else None for name in sheet.parse_names(sensor)]
    first_path = next(filter(None, raw_paths), None)
    prefix = _find_foreign_prefix(first_path, root) if first_path else ""
    if prefix:
        diagnostics.add_note(f"In the {sensor} paths, {prefix} is read as {root}/.")
    files = [root / name.removeprefix(prefix) if name else None for name in raw_paths]
    if missing_rows := [row for row, file in enumerate(files) if file and not _is_file(file)]:
        others = f", nor do {len(missing_rows) - 1:,} others" * (len(missing_rows) > 1)
        raise sheet.build_error(
            missing_rows[0],
            f"the {sensor} file {files[missing_rows[0]]} does not exist{others}",
            "Correct the path, leave it blank, or give its base directory with --root",
        )
    return files


def _find_foreign_prefix(name: str, root: Path) -> str:
    """One prefix applies to the entire column, so a same-named file elsewhere cannot match."""
    starts = [0, *(match.end() for match in re.finditer("/", name))]
    if not PureWindowsPath(name).root:
        starts = starts[:-1] or [0]  # a relative path retains its parent directory
        starts += [len(root.resolve().name) + 1] * name.startswith(f"{root.resolve().name}/")
    return next((name[:start] for start in starts if _is_file(root / name[start:])), "")


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # path too long, or permission denied
        return False
