"""Decode each media file in the manifest once and convert it to the dataset's stored format."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from tidetune.core.errors import InputError
from tidetune.core.utils.progress import ProgressCallback
from tidetune.maritime.io.parallel import map_parallel
from tidetune.maritime.maft.data.images import (
    MAX_PIXELS,
    UnreadableImageError,
    encode_image,
    is_high_bit_depth,
    read_image,
)
from tidetune.maritime.maft.generator import audio_synthesis
from tidetune.maritime.maft.generator.recordings import (
    AUDIO_SUFFIXES,
    read_recording,
    read_sample_rate,
)
from tidetune.maritime.maft.sensors import IMAGE_CHANNELS
from tidetune.maritime.maft.statistics import compute_image_digest

_MIN_SECONDS = 0.1


@dataclass(frozen=True)
class SpoolEntry:
    offset: int
    size: int
    digest: bytes | None
    levels: tuple[float, ...] | None
    """Minimum, median and maximum pixel value; None unless the image has more than 8 bits."""


class Spool:
    """Buffers encoded images on disk, because split assignment needs every file's digest."""

    def __init__(self, file: IO[bytes], cutoff_hz: float) -> None:
        self._file, self.cutoff_hz = file, cutoff_hz
        self.entries: dict[tuple[str, Path], SpoolEntry] = {}

    def add_entry(
        self, key: tuple[str, Path], content: bytes, levels: tuple[float, ...] | None
    ) -> None:
        self.entries[key] = SpoolEntry(
            self._file.tell(), len(content), compute_image_digest(content), levels
        )
        self._file.write(content)

    def get_high_depth_sensors(self) -> set[str]:
        return {sensor for (sensor, _), entry in self.entries.items() if entry.levels}

    def read_entry(self, sensor: str, path: Path) -> bytes:
        self._file.seek(self.entries[sensor, path].offset)
        return self._file.read(self.entries[sensor, path].size)


@contextmanager
def spool_media_files(
    files: Mapping[str, Sequence[Path | None]],
    size: int,
    on_progress: ProgressCallback,
    training_cutoff_hz: float | None = None,
) -> Iterator[Spool]:
    """Recordings are low-passed at `training_cutoff_hz`, or else at their minimum Nyquist limit."""
    keys = list(dict.fromkeys((s, path) for s, paths in files.items() for path in paths if path))
    # If sample rates differ by class, the bandwidth would leak the label.
    rates = [read_sample_rate(path) for sensor, path in keys if _is_recording(sensor, path)]
    cutoff_hz = training_cutoff_hz or min([*rates, audio_synthesis.SAMPLE_RATE]) / 2

    def encode_file(key: tuple[str, Path]) -> tuple[bytes, tuple[float, ...] | None]:
        image = (
            _load_spectrogram(key[1], size, cutoff_hz)
            if _is_recording(*key)
            else _load_image(*key, size)
        )
        levels = (
            np.percentile(np.asarray(image), [0, 50, 100]) if is_high_bit_depth(image) else None
        )
        return encode_image(image), None if levels is None else tuple(levels.tolist())

    with tempfile.TemporaryFile() as file:
        spool = Spool(file, cutoff_hz)
        for key, result in zip(
            keys, map_parallel(encode_file, keys, "Reading files", on_progress), strict=True
        ):
            spool.add_entry(key, *result)
        yield spool


def _is_recording(sensor: str, path: Path) -> bool:
    return sensor == "acoustic" and path.suffix.lower() in AUDIO_SUFFIXES


def _load_spectrogram(path: Path, size: int, cutoff_hz: float) -> Image.Image:
    rng = np.random.default_rng(0)  # copies of a recording must yield the same segment
    power = audio_synthesis.compute_mel_power(
        read_recording(path, min_seconds=_MIN_SECONDS).read_random_segment(cutoff_hz, rng)
    )
    return Image.fromarray(audio_synthesis.render_spectrogram(power, size, rng))


def _load_image(sensor: str, path: Path, size: int) -> Image.Image:
    try:
        if path.suffix.lower() == ".npy":
            image = _load_array(path, sensor)
        else:
            image = read_image(path, IMAGE_CHANNELS[sensor], keep_depth=True)
    except UnreadableImageError as error:
        raise InputError(
            f"The {sensor} file {path} {error}. Replace it, or leave it out."
        ) from error
    if sensor == "acoustic":
        resized = image.resize((size, size), Image.Resampling.BILINEAR)
    else:
        resized = _pad_to_square(image, size)
    # Round after resizing, so that 16-bit integer images are stored as 16-bit PNG.
    if is_high_bit_depth(image) and not (np.asarray(image) % 1).any():
        return Image.fromarray(np.asarray(resized).round())
    return resized


def _pad_to_square(image: Image.Image, size: int) -> Image.Image:
    """Pad with the median color; stretching would change the ship's apparent heading."""
    scale = size / max(image.size)
    width, height = (max(1, round(side * scale)) for side in image.size)
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(resized)
    square = np.empty((size, size, *pixels.shape[2:]), pixels.dtype)
    square[:] = np.median(pixels, axis=(0, 1))
    top, left = (size - height) // 2, (size - width) // 2
    square[top : top + height, left : left + width] = pixels
    return Image.fromarray(square)


def _load_array(path: Path, sensor: str) -> Image.Image:
    try:
        values = np.load(path, mmap_mode="r", allow_pickle=False).squeeze()
    except (OSError, ValueError, EOFError, AttributeError) as error:
        raise UnreadableImageError("is not a NumPy array of numbers") from error
    if values.ndim != 2 or values.dtype.kind not in "uif" or not 0 < values.size <= MAX_PIXELS:
        raise UnreadableImageError(f"is not a 2-D array of at most {MAX_PIXELS:,} real numbers")
    image = Image.fromarray(np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0))
    # Row 0 of a mel spectrogram is the lowest frequency, which images show at the bottom.
    return ImageOps.flip(image) if sensor == "acoustic" else image
