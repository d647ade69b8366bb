"""Preprocess one sample's images and AIS values in the same way as the training data."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from tidetune.core.errors import InputError
from tidetune.core.utils.progress import ignore_progress
from tidetune.maritime.maft.data.decoding import decode_rows
from tidetune.maritime.maft.data.images import encode_image
from tidetune.maritime.maft.generator.tracks import AIS_FEATURES
from tidetune.maritime.maft.sensors import IMAGE_CHANNELS, SENSORS


def preprocess_sample(
    readings: Mapping[str, Any], sensors: Sequence[str], info: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """Return a batch of size 1 from `readings`, for a model that uses `sensors`."""
    for name in readings.keys() - set(SENSORS):
        raise InputError(f"There is no sensor named {name}. Give any of {', '.join(SENSORS)}.")
    present_readings = {name: readings[name] for name in sensors if readings.get(name) is not None}
    if not present_readings:
        raise InputError(f"The model reads {', '.join(sensors)}. Give at least one of them.")
    arrays = {"present": np.array([name in present_readings for name in SENSORS])}
    for name in sensors:
        reading = present_readings.get(name)
        arrays[name] = (
            _preprocess_ais(reading, info)
            if name == "ais"
            else _preprocess_image(name, reading, info)
        )
    return {name: array[None] for name, array in arrays.items()}


def _preprocess_ais(values: Any, info: Mapping[str, Any]) -> np.ndarray:
    names = info["ais_features"]
    if values is None:
        return np.zeros(len(names), np.float32)
    is_mapping = isinstance(values, Mapping)
    try:
        vector = np.array([values[name] for name in names] if is_mapping else values, np.float32)
    except KeyError, TypeError, ValueError:
        vector = np.empty(0, np.float32)
    if vector.shape != (len(names),) or len(values) != len(names) or not np.isfinite(vector).all():
        raise InputError(f"Give `ais` a finite number for each of {', '.join(names)}.")
    if "generator" not in info:
        return vector
    if is_mapping:
        return (vector / np.array([AIS_FEATURES[name] for name in names], np.float32)).clip(-1, 1)
    if np.abs(vector).max() > 1:
        raise InputError(
            "As a list, this model's AIS values are fractions of each feature's full scale, from "
            "-1 to 1. To give knots and degrees, pass a dict by name."
        )
    return vector


def _preprocess_image(sensor: str, image: Any, info: Mapping[str, Any]) -> np.ndarray:
    shape = (info["image_size"], info["image_size"], IMAGE_CHANNELS[sensor])
    if image is None:
        return np.zeros(shape, np.uint8)
    is_uint8_array = isinstance(image, np.ndarray) and image.dtype == np.uint8
    if is_uint8_array and np.atleast_3d(image).shape == shape:
        return np.ascontiguousarray(image).reshape(shape)
    with tempfile.TemporaryDirectory() as directory:
        if not isinstance(image, str | Path):
            content, image = _to_image_bytes(sensor, image), Path(directory, sensor)
            image.write_bytes(content)
        stored_bytes = _import_media_file(sensor, Path(image).expanduser(), info)
    row = dict.fromkeys(SENSORS) | {
        "group": "new",
        "label": info["classes"][0],
        sensor: stored_bytes,
    }
    return decode_rows(pa.Table.from_pylist([row]), info)[sensor][0]


def _to_image_bytes(sensor: str, image: Any) -> bytes:
    if isinstance(image, bytes):
        return image
    try:
        if isinstance(image, Image.Image):
            return encode_image(image.convert("RGB") if image.mode in ("P", "CMYK") else image)
        return encode_image(Image.fromarray(np.asarray(image).squeeze()))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"`{sensor}` is not an image ({error}). Give a path, a file's bytes, a PIL image, "
            "or a uint8 array of [y, x] or [y, x, channel]."
        ) from error


def _import_media_file(sensor: str, path: Path, info: Mapping[str, Any]) -> bytes:
    # Imported lazily: it loads librosa, which uint8 arrays of the expected shape do not need.
    from tidetune.maritime.maft.importer.media import spool_media_files

    if not path.is_file():
        raise InputError(f"The {sensor} file {path} is missing. Check the path.")
    with spool_media_files(
        {sensor: [path]}, info["image_size"], ignore_progress, info.get("highest_hertz")
    ) as spool:
        return spool.read_entry(sensor, path)
