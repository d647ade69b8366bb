"""A contact sheet of AIS tracks, for visual inspection of a dataset."""

from collections import defaultdict
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw

from tidetune.maritime.mfgcn.data.segments import DURATION, decode_segments
from tidetune.maritime.mfgcn.data.track_alignment import align_tracks
from tidetune.maritime.sheet_file import write_sheet_file
from tidetune.storage.datasets.reader import Dataset

_COLUMNS, _ROWS, _WIDTH, _HEIGHT = 3, 4, 520, 260
_OWN_COLOR, _OTHER_COLOR, _ABNORMAL_COLOR, _WATER_COLOR = "#0b4f8a", "#8a8f98", "#d62718", "#eef5fa"
_LEGEND = "Blue: the ship's AIS fixes, left to right. Red: abnormal instants. Grey: other ships."


def save_contact_sheet(dataset: Dataset, path: str | Path, overwrite: bool = False) -> None:
    write_sheet_file(Path(path), dataset, _draw_sheet, overwrite)


def _draw_sheet(dataset: Dataset) -> Image.Image:
    sheet = Image.new("RGB", (_COLUMNS * _WIDTH, _ROWS * _HEIGHT + 24), "white")
    for index, row in enumerate(_select_examples(dataset, _COLUMNS * _ROWS)):
        corner = (index % _COLUMNS * _WIDTH, index // _COLUMNS * _HEIGHT)
        sheet.paste(_draw_panel(row, dataset), corner)
    ImageDraw.Draw(sheet).text((8, _ROWS * _HEIGHT + 4), _LEGEND, "black", font_size=13)
    return sheet


def _select_examples(dataset: Dataset, count: int) -> list[pa.Table]:
    by_class: dict[str, list[pa.Table]] = defaultdict(list)
    classes = dataset.count_classes("train")
    for table in dataset.iter_tables("train"):
        for index, label in enumerate(table["label"].to_pylist()):
            if len(by_class[label]) < count:
                by_class[label].append(table.take([index]))
        if all(len(by_class[name]) >= min(count, total) for name, total in classes.items()):
            break
    interleaved = chain.from_iterable(zip_longest(*(by_class[name] for name in classes)))
    return [row for row in interleaved if row is not None][:count]


def _draw_panel(row: pa.Table, dataset: Dataset) -> Image.Image:
    arrays = decode_segments(row, dataset.info)
    panel = Image.new("RGB", (_WIDTH - 4, _HEIGHT - 4), _WATER_COLOR)
    canvas = ImageDraw.Draw(panel)
    title = f"{row['label'][0]}: {row['vessel'][0]}"
    canvas.text((6, 4), title, "black", font_size=13)
    if not (tracks := align_tracks(arrays)):
        return panel
    own_points, seconds = tracks[0].points, tracks[0].seconds
    scale = (_WIDTH - 60) / max(abs(own_points[-1] - own_points[0]), 300)
    center = (own_points[0] + own_points[-1]) / 4 + own_points[len(own_points) // 2] / 2

    def draw_points(points: np.ndarray, color: str) -> None:
        for point in (points - center) * scale:
            canvas.circle((_WIDTH / 2 + point.real, _HEIGHT / 2 - point.imag), 1.5, color)

    positives = arrays["instants"][(arrays["margins"] < 0).any(axis=1)]
    is_abnormal = (np.abs(seconds[:, None] - positives) <= 2.5).any(axis=1) & (seconds < DURATION)
    for other in tracks[1:]:
        draw_points(other.points, _OTHER_COLOR)
    draw_points(own_points[~is_abnormal], _OWN_COLOR)
    draw_points(own_points[is_abnormal], _ABNORMAL_COLOR)
    canvas.line([(8, _HEIGHT - 14), (8 + 100 * scale, _HEIGHT - 14)], "black", 2)
    canvas.text((8, _HEIGHT - 30), "100 m", "black", font_size=11)
    return panel
