"""Convert the manifest's numeric columns to per-row AIS feature vectors."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tidetune.core.errors import InputError
from tidetune.maritime.data_check.label_leakage import detect_label_leakage
from tidetune.maritime.data_check.statistics import Examples
from tidetune.maritime.io.cells import normalize_text, to_floats, to_mask
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.headers import normalize_column_name, tokenize_column_name
from tidetune.maritime.io.tables import CsvTable
from tidetune.maritime.maft.statistics import build_label_targets

_LABEL_PATTERN = re.compile(r"(vessel|ship|anomaly)type|^(label|class|target)")
_IDENTIFIER_PATTERN = re.compile(
    r"^(|unnamed\d*|index|idx|row|no|nr|sample|fold|mmsi|imo|time|timestamp|date|datetime|epoch)$"
)
# Physical measurements: if one separates the classes, that is signal and not label leakage.
_MEASUREMENT_WORDS = {"sog", "speed", "cog", "course", "heading", "rot", "turn", "signal", "update"}
_ANGLE_PATTERN = re.compile(
    r"^(ais)?(cog|course(overground)?|(true)?heading|hdg)(deg|degrees|rad|radians)?$"
)
_SPEED_PATTERN = re.compile(r"^(ais)?(sog|speed)(kn|kts|knots)?$")
_SPEED_UNAVAILABLE = 102.3
_BOOLEAN_STRINGS = pa.array(["false", "true", "no", "yes", "n", "y"])
_MEDIA_PATTERN = r"(?i)\.(png|jpe?g|tiff?|bmp|webp|wav|flac|mp3|ogg|npy)$"
_MAX_MAGNITUDE = 1e30


@dataclass(frozen=True)
class Features:
    names: list[str]
    values: np.ndarray
    """[row, feature], NaN where blank."""
    angle_units: dict[str, str] = field(default_factory=dict)

    @property
    def present(self) -> np.ndarray:
        return np.isfinite(self.values).any(axis=1)

    def compute_medians(self, row_mask: np.ndarray) -> dict[str, float]:
        finite_columns = (values[row_mask & np.isfinite(values)] for values in self.values.T)
        medians = (float(np.median(values)) if len(values) else 0.0 for values in finite_columns)
        return dict(zip(self.names, medians, strict=True))

    def impute_missing(self, medians: Mapping[str, float], names: Sequence[str] = ()) -> Features:
        """Replace NaNs with `medians` and add `*_known` indicator features.

        The result has `names`; by default, every feature plus the indicators of those with NaNs.
        """
        columns = dict(zip(self.names, self.values.T, strict=True))
        indicators = {
            get_indicator_name(name): np.isfinite(values) | ~self.present
            for name, values in columns.items()
        }
        names = names or [*columns, *(name for name in indicators if not indicators[name].all())]
        imputed = indicators | {n: np.where(np.isnan(v), medians[n], v) for n, v in columns.items()}
        values = np.column_stack([imputed[name] for name in names])
        return Features(list(names), np.where(self.present[:, None], values, np.nan).astype("f4"))


def get_indicator_name(feature: str) -> str:
    return f"{re.sub('_(sin|cos)$', '', feature)}_known"


def read_columns(
    sheet: CsvTable, requested: Sequence[str], diagnostics: Diagnostics
) -> dict[str, np.ndarray]:
    """Return the `requested` columns, or else all numeric ones except identifiers and labels."""
    header = [title.strip() for title in sheet.mapping.header]
    keys = [normalize_column_name(title) for title in header]
    for title in requested:
        if normalize_column_name(title) not in keys:
            raise InputError(f"No column of {sheet.name} is named {title}. Correct --feature.")
    unmapped = [
        index for index in range(len(header)) if index not in sheet.mapping.indices.values()
    ]
    columns = {}
    for index in unmapped:
        title, key = header[index], keys[index]
        _reject_unmapped_files(sheet, index)
        if requested and key not in map(normalize_column_name, requested):
            continue
        values = (
            None
            if not requested and _is_id_or_label(title)
            else _parse_column(sheet, index, bool(requested))
        )
        if values is not None:
            if title in columns:
                raise InputError(f"{sheet.name} has two columns named {title}. Rename one.")
            columns[title] = values
        elif _LABEL_PATTERN.search(key):
            diagnostics.add_note(f"The column {title} is left out, because it restates the label.")
    if unused := [header[index] for index in unmapped if header[index] not in ("", *columns)]:
        diagnostics.add_note(f"Columns not used: {', '.join(unused)}.")
    return columns


def _is_id_or_label(title: str) -> bool:
    key = normalize_column_name(title)
    return bool(
        _LABEL_PATTERN.search(key)
        or _IDENTIFIER_PATTERN.match(key)
        or "id" in tokenize_column_name(title)
    )


def _reject_unmapped_files(sheet: CsvTable, index: int) -> None:
    if "aerial" in sheet and "sar" in sheet and ("acoustic" in sheet or "spectrogram" in sheet):
        return
    is_file = to_mask(
        pc.match_substring_regex(normalize_text(sheet.columns[index]), _MEDIA_PATTERN)
    )
    title = sheet.mapping.header[index].strip()
    if is_file.any() and normalize_column_name(title) not in ("id", "sampleid", "name"):
        raise InputError(
            f"The column {title} of {sheet.name} lists files, and its name does not say of which "
            f"sensor. Give --column aerial={title}, or sar= or acoustic=, or remove the column."
        )


def _parse_column(sheet: CsvTable, index: int, is_requested: bool) -> np.ndarray | None:
    """Return None if the column is text or empty."""
    values, is_text = sheet.parse_numbers(index)
    booleans = (
        to_floats(
            pc.index_in(pc.utf8_lower(normalize_text(sheet.columns[index])), _BOOLEAN_STRINGS)
        )
        % 2
    )
    values, is_text = np.where(is_text, booleans, values), is_text & np.isnan(booleans)
    title = sheet.mapping.header[index].strip()
    is_measurement = (
        is_requested
        or _ANGLE_PATTERN.match(normalize_column_name(title))
        or _SPEED_PATTERN.match(normalize_column_name(title))
    )
    if not is_measurement and is_text.sum() > np.isfinite(values).sum():
        return None
    if (is_invalid := is_text | (np.abs(values) > _MAX_MAGNITUDE)).any():
        row = int(is_invalid.argmax())
        problem = f"{title} is {sheet.columns[index][row]}, which is not a usable number"
        raise sheet.build_error(row, problem, "Write a plain number, or leave the cell blank")
    return values if np.isfinite(values).any() else None


def drop_leaking_columns(
    columns: dict[str, np.ndarray], labels: list[str], groups: list[str], diagnostics: Diagnostics
) -> dict[str, np.ndarray]:
    candidates = {
        t: values
        for t, values in columns.items()
        if _MEASUREMENT_WORDS.isdisjoint(tokenize_column_name(t))
    }
    targets = build_label_targets(labels, sorted(set(labels)))
    leaks = detect_label_leakage(Examples(candidates, targets, np.array(groups)))
    for leak in leaks:
        diagnostics.add_note(
            f"The column {leak.feature} is left out, because alone it gives away "
            f"{leak.target}. To keep it, list the columns you want with --feature."
        )
    return {
        t: values for t, values in columns.items() if all(t != other.feature for other in leaks)
    }


def encode_features(
    columns: dict[str, np.ndarray],
    row_count: int,
    diagnostics: Diagnostics,
    angle_units: Mapping[str, str] | None = None,
) -> Features:
    """Encode angles as sine and cosine, and AIS "not available" codes as NaN.

    An angle's unit comes from its column title, then `angle_units`, then its value range.
    """
    features: dict[str, np.ndarray] = {}
    units = dict(angle_units or {})
    for title, values in columns.items():
        if angle := _ANGLE_PATTERN.match(normalize_column_name(title)):
            name = "heading" if "h" in angle[2] else "course"
            name = title if f"{name}_sin" in features else name
            units[name] = (
                angle[5] or units.get(name) or _infer_angle_unit(title, values, diagnostics)
            )
            radians = _to_radians(values, units[name])
            features |= {f"{name}_sin": np.sin(radians), f"{name}_cos": np.cos(radians)}
        elif _SPEED_PATTERN.match(normalize_column_name(title)):
            features[title] = np.where(values == _SPEED_UNAVAILABLE, np.nan, values)
        else:
            features[title] = values
    if not features:
        return Features(["none"], np.full((row_count, 1), np.nan))
    diagnostics.add_note(f"AIS features: {', '.join(features)}.")
    return Features(list(features), np.column_stack(list(features.values())), units)


def _infer_angle_unit(title: str, values: np.ndarray, diagnostics: Diagnostics) -> str:
    max_abs = np.nanmax(np.abs(values))
    # With jitter, a value in turns can slightly exceed 1.
    if max_abs <= 1.2:
        diagnostics.add_note(
            f"The column {title} stays within about 1, so it is read as degrees / 360."
        )
        return "turns"
    if max_abs <= 6.3:
        raise InputError(
            f"The column {title} never exceeds {max_abs:g}, so it could be in degrees or radians. "
            f"Rename it {title}_deg or {title}_rad."
        )
    return "degrees"


def _to_radians(values: np.ndarray, unit: str) -> np.ndarray:
    if unit.startswith("deg"):
        return np.radians(np.where(values >= 360, np.nan, values))
    return 2 * np.pi * values if unit == "turns" else values


def find_feature_columns(sheet: CsvTable, features: Sequence[str]) -> list[str]:
    """Return the titles of the columns that can supply `features`."""
    keys = set(map(normalize_column_name, features))
    titles = (title.strip() for title in sheet.mapping.header)
    return [
        title
        for title in titles
        if normalize_column_name(title) in keys
        or _ANGLE_PATTERN.match(normalize_column_name(title))
    ]
