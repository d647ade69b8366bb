"""Video frame sampling and ship detection with a pretrained model."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from tidetune.core.errors import InputError
from tidetune.core.utils.optional_imports import import_optional
from tidetune.maritime.io.files import wrap_read_errors

SUFFIXES = (".mp4", ".mkv", ".mov", ".avi", ".ts", ".webm")
MAX_PIXELS = 50_000_000
DEFAULT_DETECTOR = "facebook/detr-resnet-50"
# The format allowlist prevents a playlist with a video suffix from fetching its URLs.
_CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts"}
_MIN_CONFIDENCE = 0.5
_CONTAINMENT_THRESHOLD = 0.7
"""A box with this fraction of its area inside a larger box is part of the same ship."""


def sample_frames(
    path: Path, start: float, interval: int, staleness: float
) -> Iterator[tuple[float, Image.Image]]:
    """Yield the last frame at or before each UTC multiple of `interval`, within `staleness`."""
    av = import_optional("av", "video", "Reading video")
    try:
        with (
            wrap_read_errors(str(path)),
            path.open("rb") as file,
            av.open(file, options=_CONTAINER_OPTIONS) as video,
        ):
            stream = video.streams.video[0]
            if (decoder := stream.codec_context) is None:
                raise InputError(f"{path} has a codec that cannot be decoded. Convert it to MP4.")
            if decoder.width * decoder.height > MAX_PIXELS:
                raise InputError(
                    f"The frames of {path} exceed the limit of {MAX_PIXELS:,} pixels. Downscale it."
                )
            first_time, pending, pending_time, sample_time = None, None, 0.0, 0.0
            for frame in video.decode(stream):
                first_time = frame.time if first_time is None else first_time
                time = round(start + frame.time - first_time, 3)
                if pending is not None and time > sample_time:
                    yield pending_time, pending.to_image()
                sample_time = math.ceil(time / interval) * interval
                pending, pending_time = (
                    frame if round(sample_time - time, 3) <= staleness else None,
                    time,
                )
            if pending is not None:
                yield pending_time, pending.to_image()
    except (av.FFmpegError, IndexError, TypeError) as error:
        raise InputError(
            f"{path} is not a video that can be decoded ({error}). Convert it to MP4."
        ) from error


class Detector:
    """Wraps a Transformers object detection model that has a boat or ship class."""

    def __init__(self, name: str = DEFAULT_DETECTOR) -> None:
        transformers = import_optional("transformers", "video", "Finding ships in video")
        import_optional("timm", "video", "Finding ships in video")
        import torch

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            self._processor = transformers.AutoImageProcessor.from_pretrained(name)
            model = transformers.AutoModelForObjectDetection.from_pretrained(
                name, use_safetensors=True
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"The detector {name} could not be loaded ({str(error).splitlines()[0][:160]}). "
                "Check the network, give --detector a local model directory, or give --video a "
                "MOT file of boxes."
            ) from error
        self._model = model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
        classes = model.config.id2label.items()
        self._ship_class_ids = [
            n for n, label in classes if re.search(r"(?i)boat|ship|vessel", label)
        ]
        if not self._ship_class_ids:
            raise InputError(f"The detector {name} has no class of boats or ships. Give another.")

    def __call__(self, image: Image.Image) -> np.ndarray:
        """Return the ship boxes in `image` as [box, (left, top, right, bottom)]."""
        import torch

        with torch.inference_mode():
            inputs = self._processor(images=image, return_tensors="pt").to(self._model.device)
            (detections,) = self._processor.post_process_object_detection(
                self._model(**inputs), threshold=_MIN_CONFIDENCE, target_sizes=[image.size[::-1]]
            )
        is_ship = np.isin(detections["labels"].cpu().numpy(), self._ship_class_ids)
        return suppress_nested_boxes(detections["boxes"].cpu().numpy()[is_ship].astype(float))


def suppress_nested_boxes(boxes: np.ndarray) -> np.ndarray:
    """Drop nested boxes: a generic detector also detects a ship's bow, wheelhouse and cargo."""
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    ends = np.minimum(boxes[:, None, 2:], boxes[:, 2:])
    intersections = (ends - np.maximum(boxes[:, None, :2], boxes[:, :2])).clip(0).prod(axis=2)
    is_nested = (intersections > _CONTAINMENT_THRESHOLD * areas[:, None]) & (areas[:, None] < areas)
    return boxes[~is_nested.any(axis=1) & (areas > 0)]
