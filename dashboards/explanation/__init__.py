"""A self-contained HTML page that explains one prediction."""

import base64
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tidetune.core.utils.atomic_write import write_file
from tidetune.dashboards.explanation import charts, text
from tidetune.dashboards.templates import load_template

SIGNATURE = re.compile(
    r"(?s)<!doctype html>.{,1000}?<title>[^<]*, row \d+ · tidetune</title>".encode()
)
"""Matches the start of a page that `write_explanation` wrote."""


def write_explanation(
    path: Path, explanation: Mapping[str, Any], images: Mapping[str, np.ndarray]
) -> None:
    """`explanation` is the output of `explain --json`; `images` are uint8 [y, x, channel]."""
    page = load_template(
        f"explanation/{explanation['model']}.html",
        percent=text.format_percent,
        intervals=text.format_intervals,
        sensor=text.get_sensor_title,
        png=_encode_png,
    ).render(explanation=explanation, images=images, text=text, charts=charts, payload=None)
    write_file(path, page)


def _encode_png(pixels: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(pixels.squeeze()).save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
