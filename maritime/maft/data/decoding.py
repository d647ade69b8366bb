"""Decode MAFT dataset rows to compact arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from tidetune.core.errors import InputError
from tidetune.maritime.maft.data.images import UnreadableImageError, read_image
from tidetune.maritime.maft.sensors import IMAGE_CHANNELS, SENSORS


def decode_rows(rows: pa.Table, info: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return uint8 images [row, y, x, channel], `ais`, `label` and `present` [row, sensor].

    An absent sensor's values are zero.
    """
    present = np.stack([rows[name].is_valid().to_numpy() for name in SENSORS], axis=1)
    if not present.any(axis=1).all():
        row = int(present.any(axis=1).argmin())
        raise _make_row_error(rows, row, f"all of the columns {', '.join(SENSORS)} are empty")
    return {
        **{name: _decode_images(rows, name, info) for name in IMAGE_CHANNELS},
        "ais": decode_ais(rows, len(info["ais_features"])),
        "present": present,
        "label": _decode_labels(rows, info["classes"]),
    }


def _decode_images(rows: pa.Table, column: str, info: Mapping[str, Any]) -> np.ndarray:
    channels, size = IMAGE_CHANNELS[column], info["image_size"]
    images = np.zeros((rows.num_rows, size, size, channels), np.uint8)
    for row, content in enumerate(rows[column].to_pylist()):
        if content is None:
            continue
        if not isinstance(content, bytes):
            raise _make_row_error(
                rows, row, f"the column {column} does not contain an image file's bytes"
            )
        try:
            image = read_image(content, channels, info.get("levels", {}).get(column))
        except UnreadableImageError as error:
            raise _make_row_error(rows, row, f"the image in the column {column} {error}") from error
        resized = image.resize((size, size), Image.Resampling.BILINEAR)
        images[row] = np.asarray(resized).reshape(size, size, channels)
    return images


def decode_ais(rows: pa.Table, feature_count: int) -> np.ndarray:
    features = np.zeros((rows.num_rows, feature_count), np.float32)
    for row, values in enumerate(rows["ais"].to_pylist()):
        if values is None:
            continue
        is_vector = isinstance(values, list) and len(values) == feature_count
        if not is_vector or not all(isinstance(v, float | int) and np.isfinite(v) for v in values):
            raise _make_row_error(
                rows, row, f"the column ais does not contain {feature_count} finite numbers"
            )
        features[row] = values
    return features


def _decode_labels(rows: pa.Table, classes: Sequence[str]) -> np.ndarray:
    class_indices = {name: index for index, name in enumerate(classes)}
    labels = rows["label"].to_pylist()
    for row, label in enumerate(labels):
        if label not in class_indices:
            raise _make_row_error(
                rows, row, f"the label {label!r} is not among the dataset's classes"
            )
    return np.array([class_indices[label] for label in labels], np.int64)


def _make_row_error(rows: pa.Table, row: int, problem: str) -> InputError:
    return InputError(
        f"In row {row} (group {rows['group'][row].as_py()}), {problem}. "
        "Correct it, and write the dataset again."
    )
