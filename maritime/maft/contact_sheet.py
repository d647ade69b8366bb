"""Contact sheet of a MAFT dataset: each sensor's data for one training row per class."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tidetune.maritime.maft.sensors import IMAGE_CHANNELS, SENSORS
from tidetune.maritime.maft.task import MaftTask
from tidetune.maritime.sheet_file import write_sheet_file
from tidetune.storage.datasets.reader import Dataset

TILE_SIZE = 128
CAPTION_HEIGHT = 22
GAP = 12
COLUMN_COUNT = 4
MAX_CLASSES = 64
BACKGROUND_COLOR, TEXT_COLOR, COURSE_COLOR = "#f4f4f1", "#1c1c1c", "#ffd400"

Row = dict[str, np.ndarray]


def save_contact_sheet(dataset: Dataset, path: str | Path, overwrite: bool = False) -> None:
    write_sheet_file(Path(path), dataset, _draw_sheet, overwrite)


def _draw_sheet(dataset: Dataset) -> Image.Image:
    examples = _read_class_examples(dataset)
    card_width, card_height = (
        len(IMAGE_CHANNELS) * TILE_SIZE + GAP,
        TILE_SIZE + CAPTION_HEIGHT + GAP,
    )
    row_count = math.ceil(len(examples) / COLUMN_COUNT)
    size = (GAP + COLUMN_COUNT * card_width, GAP + row_count * card_height + CAPTION_HEIGHT)
    sheet = Image.new("RGB", size, BACKGROUND_COLOR)
    for index, (label, row) in enumerate(sorted(examples.items())):
        grid_row, column = divmod(index, COLUMN_COUNT)
        card = _render_card(dataset.info["classes"][label], row, dataset.info["ais_features"])
        sheet.paste(card, (GAP + column * card_width, GAP + grid_row * card_height))
    legend = "Aerial, SAR and audio. The yellow line shows the course reported by AIS."
    _draw_text(sheet, (GAP, sheet.height - CAPTION_HEIGHT - 4), legend)
    return sheet


def _read_class_examples(dataset: Dataset) -> dict[int, Row]:
    """Return the first row of each class, skipping shards that contain no new class."""
    task = MaftTask(dataset.info)
    missing_classes = set(list(dataset.count_classes("train"))[:MAX_CLASSES])
    examples = {}
    for shard in dataset.get_shards(["train"]):
        if new_classes := missing_classes & shard.labels.keys():
            missing_classes -= new_classes
            table = dataset.read_shard(shard, task.columns)
            arrays = task.decode(
                table.take([table["label"].index(name).as_py() for name in new_classes])
            )
            for index, label in enumerate(arrays["label"]):
                examples[int(label)] = {name: values[index] for name, values in arrays.items()}
    return examples


def _render_card(name: str, row: Row, ais_features: list[str]) -> Image.Image:
    card = Image.new(
        "RGB", (len(IMAGE_CHANNELS) * TILE_SIZE, TILE_SIZE + CAPTION_HEIGHT), BACKGROUND_COLOR
    )
    for column, sensor in enumerate(IMAGE_CHANNELS):
        if row["present"][SENSORS.index(sensor)]:
            tile = Image.fromarray(row[sensor].squeeze()).resize((TILE_SIZE, TILE_SIZE))
            card.paste(tile, (column * TILE_SIZE, CAPTION_HEIGHT))
        else:
            _draw_text(
                card, (column * TILE_SIZE + GAP, CAPTION_HEIGHT + TILE_SIZE // 2), f"no {sensor}"
            )
    ais = dict(zip(ais_features, row["ais"].tolist(), strict=True))
    if not row["present"][SENSORS.index("ais")] or ais.get("signal_present") == 0:
        name += "   no AIS signal"
    elif {"course_sin", "course_cos"} <= ais.keys():
        _draw_course_line(card, ais["course_sin"], ais["course_cos"])
    _draw_text(card, (0, 2), name)
    return card


def _draw_course_line(card: Image.Image, east: float, north: float) -> None:
    radius = TILE_SIZE // 7
    x, y = card.width - radius - 2, CAPTION_HEIGHT + radius + 2
    canvas = ImageDraw.Draw(card)
    canvas.circle((x, y), radius, fill=TEXT_COLOR)
    canvas.line((x, y, x + radius * east, y - radius * north), fill=COURSE_COLOR, width=3)


def _draw_text(image: Image.Image, position: tuple[int, int], text: str) -> None:
    ImageDraw.Draw(image).text(position, text, fill=TEXT_COLOR, font=ImageFont.load_default(14))
