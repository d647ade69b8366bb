"""Sea surface noise fields. Both are separable, so each costs a few small matrix products."""

import numpy as np

WAVE_TRAINS = 48


def generate_waves(size: int, wind_direction: float, rng: np.random.Generator) -> np.ndarray:
    """Return a unit-variance height field, swell to ripples, roughly along `wind_direction`."""
    cycles = np.exp(rng.uniform(np.log(3), np.log(min(60, size / 2.5)), WAVE_TRAINS))
    direction = wind_direction + rng.normal(0, 0.5, WAVE_TRAINS)
    amplitudes = cycles**-0.4
    amplitudes *= np.sqrt(2 / (amplitudes**2).sum())
    position = np.linspace(0, 2 * np.pi, size)[:, None]
    x_phase = position * cycles * np.sin(direction) + rng.uniform(0, 2 * np.pi, WAVE_TRAINS)
    y_phase = position * cycles * np.cos(direction)
    rows = np.hstack(
        [amplitudes * np.cos(y_phase), -amplitudes * np.sin(y_phase)], dtype=np.float32
    )
    return rows @ np.hstack([np.cos(x_phase), np.sin(x_phase)], dtype=np.float32).T


def generate_perlin_noise(
    size: int, cell_count: int, rng: np.random.Generator, octaves: int = 3
) -> np.ndarray:
    """Return Perlin noise, mostly in [-0.5, 0.5]. The first octave is `cell_count` cells wide."""
    noise = np.zeros((size, size), np.float32)
    for octave in range(octaves):
        count = cell_count * 2**octave
        offsets = np.linspace(0, count, size)[:, None] + rng.random() - np.arange(count + 2)
        proximity = (1 - np.abs(offsets)).clip(0)
        fade = proximity**3 * (10 - 15 * proximity + 6 * proximity**2)
        weights, ramps = fade.astype(np.float32), (fade * offsets).astype(np.float32)
        angles = 2 * np.pi * rng.random((count + 2, count + 2), np.float32)
        layer = weights @ np.cos(angles) @ ramps.T + ramps @ np.sin(angles) @ weights.T
        noise += layer / 2**octave
    return noise
