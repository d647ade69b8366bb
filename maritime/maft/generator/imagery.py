"""Render a scene's aerial and SAR images, both north-up."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from tidetune.maritime.maft.data.images import to_uint8
from tidetune.maritime.maft.generator.sea_surface import generate_perlin_noise, generate_waves

SAR_LOOKS = 4
SAR_RANGE_DB = (-8, 18)  # relative to a moderate sea
_DEEP_WATER = np.array([0.07, 0.2, 0.34])
_COASTAL_WATER = np.array([0.17, 0.33, 0.3])


@dataclass(frozen=True)
class Weather:
    """Conditions shared by a group's four rows. `sea_state` and `fog` are in [0, 1]."""

    sea_state: float
    wind_direction: float
    fog: float
    brightness: float
    water_color: np.ndarray

    @classmethod
    def sample_random(cls, rng: np.random.Generator) -> Weather:
        water = _DEEP_WATER + rng.random() * (_COASTAL_WATER - _DEEP_WATER)
        return cls(
            sea_state=rng.beta(1.5, 2),
            wind_direction=rng.uniform(0, 2 * np.pi),
            fog=rng.beta(0.5, 1.6),
            brightness=rng.uniform(0.55, 1.2),
            water_color=water.astype(np.float32)[:, None, None],
        )


@dataclass(frozen=True)
class Ship:
    """`length` is a fraction of the image size; `heading` is in degrees clockwise from north."""

    sprite: Image.Image
    length: float
    heading: float
    speed_knots: float


def render_scene(
    size: int, weather: Weather, ship: Ship | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the aerial image [y, x, 3] and the SAR image [y, x], as uint8."""
    surface = generate_waves(size, weather.wind_direction, rng)
    shading = generate_perlin_noise(size, 2, rng)
    whitecaps = (surface + 2 * shading - 3.2 + 1.6 * weather.sea_state).clip(0, 1)
    hull, wake = (
        _render_ship(ship, size, rng) if ship else (np.zeros((4, size, size), np.float32), 0.0)
    )
    foam = np.maximum(0.7 * whitecaps, wake * (1 + 0.2 * surface)).clip(0, 1)
    swell = (0.04 + 0.14 * weather.sea_state) * surface + 0.45 * shading
    return _render_aerial(weather, swell, foam, hull, rng), _render_sar(
        weather, swell, foam, hull, rng
    )


def _render_ship(ship: Ship, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the hull [RGBA, y, x] with premultiplied alpha, and its wake [y, x]."""
    length = round(ship.length * size)
    beam = max(3, round(length * ship.sprite.height / ship.sprite.width))
    sprite = ship.sprite.convert("RGBa").resize((length, beam), Image.Resampling.LANCZOS)
    east, south = float(np.sin(np.radians(ship.heading))), float(-np.cos(np.radians(ship.heading)))
    # Offset the ship forward of the image center so that the wake fits.
    x, y = (size * (0.5 + 0.18 * np.array([east, south]) + rng.uniform(-0.05, 0.05, 2))).tolist()
    affine_matrix = (
        *(east, south, length / 2 - east * x - south * y),
        *(-south, east, beam / 2 + south * x - east * y),
    )
    hull = sprite.transform(
        (size, size), Image.Transform.AFFINE, affine_matrix, Image.Resampling.BILINEAR
    )
    pixels = np.arange(size, dtype=np.float32) + 0.5
    dx, dy = pixels - x, pixels[:, None] - y
    astern = 0.5 - (east * dx + south * dy) / length
    abeam = np.abs(east * dy - south * dx) / length
    layers = np.ascontiguousarray(np.asarray(hull).transpose(2, 0, 1)) / np.float32(255)
    return layers, _render_wake(astern, abeam, beam / length, ship.speed_knots)


def _render_wake(astern: np.ndarray, abeam: np.ndarray, beam: float, knots: float) -> np.ndarray:
    """Return propeller wash plus the Kelvin wake. Distances are in hull lengths from the bow."""
    strength = min(0.95, 0.55 + 0.03 * knots)
    aft_distance = astern.clip(0)
    wash = (1 - abeam / (beam * (0.2 + 0.35 * aft_distance))).clip(0) * (astern > 0.9)
    wedge = (1 - np.abs(abeam - 0.354 * aft_distance) / 0.06).clip(0) * (astern > 0)
    return strength * (1.8 * wash + wedge) * (1 - aft_distance / 2.6).clip(0)


def _render_aerial(
    weather: Weather,
    swell: np.ndarray,
    foam: np.ndarray,
    hull: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    water = weather.water_color * (1 + swell)
    water += (0.9 - water) * foam
    scene = water * (1 - hull[3]) + hull[:3]
    fog = (weather.fog * (1.05 + generate_perlin_noise(len(swell), 2, rng, octaves=2))).clip(0, 1)
    scene += (0.78 - scene) * fog
    noise = 0.03 * (rng.random(swell.shape, np.float32) - 0.5)
    return to_uint8(weather.brightness * scene + noise).transpose(1, 2, 0)


def _render_sar(
    weather: Weather,
    swell: np.ndarray,
    foam: np.ndarray,
    hull: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """SAR is unaffected by fog, but clutter at a high `sea_state` can nearly match a weak echo."""
    clutter = (0.5 + 2 * weather.sea_state) * np.exp(1.5 * swell) * (1 + 4 * foam)
    superstructure = hull[:3].mean(axis=0) ** 2
    echo = 10 ** rng.uniform(0.7, 1.7) * (0.4 * hull[3] + 1.5 * superstructure)
    speckle = rng.standard_gamma(SAR_LOOKS, swell.shape, np.float32) / SAR_LOOKS
    decibels = 10 * np.log10((clutter + echo) * speckle + 1e-6)
    min_db, max_db = SAR_RANGE_DB
    return to_uint8((decibels - min_db) / (max_db - min_db))
