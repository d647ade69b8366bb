"""Read bounding boxes in MOT format: `frame, id, left, top, width, height, confidence, ...`."""

import re
from pathlib import Path

import numpy as np

from tidetune.core.errors import InputError
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.tables import read_texts

SUFFIXES = (".txt", ".csv", ".gz")


def read_boxes(path: Path, diagnostics: Diagnostics) -> dict[int, np.ndarray]:
    """Map each frame number to an array [box, (left, top, right, bottom)], ignoring track ids."""
    rows = []
    for name, text in read_texts(path):
        for line_number, line in enumerate(text.split("\n"), 1):
            if line.strip() and not re.match(r"(?i)\W*frame|#", line):
                rows.append(_parse_row(line, f"Line {line_number:,} of {name}"))
    frame, _, left, top, width, height, confidence = np.array(rows).reshape(-1, 7).T
    # MOT ground truth marks ignored boxes with `confidence` 0.
    is_valid = (width > 0) & (height > 0) & (confidence != 0)
    diagnostics.count_dropped("boxes that are empty or marked to be ignored", (~is_valid).sum())
    order = np.flatnonzero(is_valid)[np.argsort(frame[is_valid], kind="stable")]
    boxes = np.column_stack([left, top, left + width, top + height])[order]
    frames, start_indices = np.unique(frame[order].astype(int), return_index=True)
    return dict(zip(frames.tolist(), np.split(boxes, start_indices[1:]), strict=False))


def _parse_row(line: str, location: str) -> list[float]:
    cells = [cell for cell in re.split(r"[,\s]+", line) if cell][:7]
    try:
        values = [*map(float, cells), 1.0][:7]
    except ValueError:
        values = []
    if len(values) < 7 or not np.isfinite(values).all() or values[0] % 1 or abs(values[0]) > 1e9:
        raise InputError(
            f"{location} is not in MOT format: {line[:60]!r}. "
            "Write frame, id, left, top, width, height, with commas between them."
        )
    return values
