import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tidetune.core.errors import InputError
from tidetune.maritime.maft import contact_sheet
from tidetune.maritime.maft.data.images import read_image
from tidetune.maritime.maft.generator.imagery import Ship, Weather, render_scene


@pytest.mark.parametrize("bow", [0, 60, 135, 200, 290])
def test_rendered_bow_matches_heading(bow):
    sprite = Image.new("RGBA", (160, 40), (0, 255, 0, 255))
    sprite.paste((255, 0, 0, 255), (80, 0, 160, 40))
    rng = np.random.default_rng(bow)
    weather = replace(Weather.sample_random(rng), fog=0, brightness=1, sea_state=0)
    aerial, sar = render_scene(96, weather, Ship(sprite, 0.5, bow, speed_knots=10), rng)
    red, green = (aerial[..., 0].astype(int) - aerial[..., 1]) * np.array([1, -1])[:, None, None]
    south, east = np.argwhere(red > 200).mean(axis=0) - np.argwhere(green > 200).mean(axis=0)
    assert abs((np.degrees(np.arctan2(east, -south)) - bow + 180) % 360 - 180) < 4
    assert sar[red > 200].mean() > np.median(sar) + 30


def test_16_bit_image_is_scaled_without_clipping():
    buffer = io.BytesIO()
    Image.fromarray(np.array([[1000, 21_000, 61_000]], np.uint16)).save(buffer, "PNG")
    assert np.asarray(read_image(buffer.getvalue(), channels=1)).tolist() == [[0, 85, 255]]


def test_contact_sheet_has_one_card_per_class(small_dataset, tmp_path):
    contact_sheet.save_contact_sheet(small_dataset, tmp_path / "sheet.png")
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    tile_count = (sheet != sheet[0, 0]).any(axis=-1).sum() / contact_sheet.TILE_SIZE**2
    assert 16 * 3 <= tile_count < 17 * 3
    with pytest.raises(InputError, match="cannot be saved"):
        contact_sheet.save_contact_sheet(small_dataset, tmp_path / "missing/sheet.png")
