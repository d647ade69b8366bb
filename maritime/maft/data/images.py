"""Image encoding and decoding, for datasets and user-supplied files."""

import io
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from tidetune.core.errors import InputError

MAX_PIXELS = 50_000_000
IMAGE_SIZES = (32, 1024)
_TARGET_MEDIAN = 0.25


class UnreadableImageError(Exception):
    """The message is a sentence fragment: callers prefix it with the image's name."""


def check_image_size(size: int) -> None:
    min_size, max_size = IMAGE_SIZES
    if not min_size <= size <= max_size:
        raise InputError(f"The image size must be {min_size} to {max_size} px, not {size}.")


def read_image(
    source: bytes | Path,
    channels: int,
    levels: Sequence[float] | None = None,
    keep_depth: bool = False,
) -> Image.Image:
    """Decode an image to 8-bit grayscale (`channels` is 1) or RGB, applying EXIF orientation.

    Images above 8 bits are scaled by `levels` (default: their own range), unless `keep_depth`.
    """
    size_error = UnreadableImageError(f"has more than the limit of {MAX_PIXELS:,} pixels")
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise size_error
            oriented_image = ImageOps.exif_transpose(image)
            if is_high_bit_depth(oriented_image):
                values = np.nan_to_num(np.asarray(oriented_image, np.float32), posinf=0, neginf=0)
                if keep_depth:
                    return Image.fromarray(values)
                levels = levels or (float(values.min()), float(values.max()), 1)
                oriented_image = _convert_to_8_bit(values, levels)
            return oriented_image.convert("L" if channels == 1 else "RGB")
    except Image.DecompressionBombError:
        raise size_error from None
    except Image.UnidentifiedImageError:
        raise UnreadableImageError("is not in a known image format") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise UnreadableImageError(f"cannot be read ({error})") from error


def is_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _convert_to_8_bit(values: np.ndarray, levels: Sequence[float]) -> Image.Image:
    """Scale by `levels`; Pillow's conversion would clip values above 255 to white."""
    low, high, gamma = map(float, levels)
    intensities = ((values.astype(np.float64) - low) / (high - low or 1)).clip(0, 1)
    return Image.fromarray(to_uint8(intensities**gamma))


def fit_levels(image_stats: np.ndarray) -> list[float]:
    """Return [black, white, gamma] from `image_stats` [image, (min, median, max)].

    In SAR a ship can be 100 times as bright as the sea, so a linear scale renders the sea black.
    """
    low, median, high = (
        image_stats[:, 0].min(),
        np.median(image_stats[:, 1]),
        image_stats[:, 2].max(),
    )
    median_fraction = np.clip((median - low) / (high - low or 1), 1e-3, _TARGET_MEDIAN)
    return [float(low), float(high), float(np.log(_TARGET_MEDIAN) / np.log(median_fraction))]


def to_uint8(intensities: np.ndarray) -> np.ndarray:
    """Quantize `intensities` in [0, 1] to uint8."""
    return (intensities * 255 + 0.5).clip(0, 255).astype(np.uint8)


def encode_png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    # Speckle and waves barely compress, so a higher `compress_level` only costs time.
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def encode_image(image: Image.Image) -> bytes:
    """Encode losslessly: PNG for integers of up to 16 bits, otherwise TIFF."""
    values = np.asarray(image)
    if not is_high_bit_depth(image):
        return encode_png(values)
    if np.array_equal(values, values.round().clip(0, 2**16 - 1)):
        return encode_png(values.astype(np.uint16))
    buffer = io.BytesIO()
    image.save(buffer, "TIFF", compression="tiff_adobe_deflate")
    return buffer.getvalue()


def find_depth_mismatches(sensors: Iterable[str], training_info: Mapping[str, Any]) -> list[str]:
    """Describe each of `sensors`, all above 8 bits, whose training images had 8 bits."""
    return [
        f"{sensor} images have more than 8 bits, and the model's had 8. "
        "Convert them as the training images were"
        for sensor in sensors
        if sensor not in training_info.get("levels", {})
    ]
