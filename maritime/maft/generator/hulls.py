"""Procedural top-down ship sprites: tightly cropped RGBA images with the bow to the right."""

import numpy as np
from PIL import Image, ImageDraw

SPRITE_LENGTH = 160

_BEAM_RATIOS = {
    "cargo": (0.17, 0.26),
    "passenger": (0.18, 0.3),
    "tanker": (0.18, 0.28),
    "tug": (0.28, 0.42),
}
_RUST, _GREEN, _GRAY, _NAVY = (150, 62, 48), (62, 118, 82), (128, 130, 134), (44, 62, 112)
_WHITE, _ORANGE, _BLACK = (232, 232, 226), (214, 128, 46), (42, 42, 46)
# Ship types share colors, so color alone does not identify the type.
_DECK_COLORS = {
    "cargo": (_RUST, _GRAY, _NAVY, _GREEN),
    "passenger": (_WHITE, _WHITE, _GRAY, _NAVY),
    "tanker": (_RUST, _RUST, _GREEN, _GRAY),
    "tug": (_ORANGE, _GREEN, _BLACK, _RUST),
}


def build_hull_mask(size: tuple[int, int], bow_fraction: float) -> Image.Image:
    """Return a hull mask that fills `size` and tapers over `bow_fraction` of its length."""
    position = np.linspace(0, 1, 40)
    bow = 1 - ((position - 1 + bow_fraction) / bow_fraction).clip(0) ** 2
    stern = 1 - 0.25 * (1 - position / 0.08).clip(0) ** 2
    half_beam = np.minimum(bow, stern) / 2
    x = np.concatenate([position, position[::-1]]) * (size[0] - 1)
    y = (0.5 + np.concatenate([half_beam, -half_beam[::-1]])) * (size[1] - 1)
    mask = Image.new("L", size)
    ImageDraw.Draw(mask).polygon(list(zip(x, y, strict=True)), fill=255)
    return mask


def draw_hull(ship_type: str, rng: np.random.Generator) -> Image.Image:
    size = (SPRITE_LENGTH, round(SPRITE_LENGTH * rng.uniform(*_BEAM_RATIOS[ship_type])))
    deck = _DeckCanvas(size, rng)
    colors = _DECK_COLORS[ship_type]
    deck.draw_box(0, 1, 1, colors[rng.integers(len(colors))])
    {"cargo": _draw_cargo, "passenger": _draw_passenger, "tanker": _draw_tanker, "tug": _draw_tug}[
        ship_type
    ](deck, rng)
    deck.image.putalpha(build_hull_mask(size, rng.uniform(0.2, 0.4)))
    return deck.image


class _DeckCanvas:
    """A canvas whose coordinates are fractions of the length (0 at the stern) and of the beam."""

    def __init__(self, size: tuple[int, int], rng: np.random.Generator) -> None:
        self.image = Image.new("RGB", size)
        self._draw = ImageDraw.Draw(self.image)
        self._rng = rng

    def draw_box(
        self, aft: float, fore: float, breadth: float, color: tuple[int, ...], center: float = 0.5
    ) -> None:
        length, beam = self.image.size
        port, starboard = beam * (center - breadth / 2), beam * (center + breadth / 2)
        jittered_color = np.multiply(color, self._rng.uniform(0.85, 1.1)) + self._rng.normal(
            0, 6, 3
        )
        fill = tuple(jittered_color.clip(0, 255).astype(int).tolist())
        self._draw.rectangle((aft * length, port, fore * length, starboard), fill=fill)

    def draw_aft_bridge(self) -> None:
        self.draw_box(0.06, 0.17, 0.9, _WHITE)
        self.draw_box(0.03, 0.08, 0.3, _BLACK)


def _draw_cargo(deck: _DeckCanvas, rng: np.random.Generator) -> None:
    container_colors = (_RUST, _GREEN, _GRAY, _NAVY, _WHITE, _ORANGE)
    bays, pitch = np.linspace(0.2, 0.84, rng.integers(5, 9), endpoint=False, retstep=True)
    is_bulk_carrier = rng.random() < 0.3
    for aft in bays:
        if is_bulk_carrier:
            deck.draw_box(aft, aft + 0.7 * pitch, 0.6, _GRAY)
            continue
        for center in (0.23, 0.5, 0.77):
            color = container_colors[rng.integers(len(container_colors))]
            deck.draw_box(aft, aft + 0.8 * pitch, 0.24, color, center)
    deck.draw_aft_bridge()


def _draw_passenger(deck: _DeckCanvas, rng: np.random.Generator) -> None:
    fore = rng.uniform(0.72, 0.84)
    deck.draw_box(0.06, fore, 0.85, _WHITE)
    deck.draw_box(fore - 0.05, fore - 0.03, 0.8, _NAVY)
    for aft in np.linspace(0.2, 0.6, rng.integers(3, 7)):
        for side in (0.1, 0.9):
            deck.draw_box(aft, aft + 0.04, 0.1, _ORANGE, side)
    pool = rng.uniform(0.35, 0.5)
    deck.draw_box(pool, pool + 0.1, 0.3, (80, 170, 205))
    deck.draw_box(0.18, 0.26, 0.32, _BLACK)


def _draw_tanker(deck: _DeckCanvas, rng: np.random.Generator) -> None:
    deck.draw_box(0.17, 0.9, 0.1, _GRAY)
    for manifold in rng.uniform(0.35, 0.7, rng.integers(1, 4)):
        deck.draw_box(manifold, manifold + 0.015, 0.85, _GRAY)
    deck.draw_aft_bridge()


def _draw_tug(deck: _DeckCanvas, rng: np.random.Generator) -> None:
    for side in (0.04, 0.96):
        deck.draw_box(0, 1, 0.1, _BLACK, side)
    deckhouse = rng.uniform(0.4, 0.5)
    deck.draw_box(deckhouse, deckhouse + 0.3, 0.6, _WHITE)
    deck.draw_box(deckhouse + 0.1, deckhouse + 0.22, 0.36, _NAVY)
    deck.draw_box(0.22, 0.32, 0.3, _BLACK)
