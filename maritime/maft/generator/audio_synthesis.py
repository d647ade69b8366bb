"""Ship and sea noise synthesis, and mel spectrograms."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from librosa.filters import mel
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from scipy import fft

from tidetune.maritime.maft.data.images import to_uint8

SAMPLE_RATE = 44_100
FFT_SIZE = 2048
HOP_LENGTH = 512
MEL_BINS = 128
SAMPLE_COUNT = 2**17  # 3 s; each row of a group uses a different segment
SPECTROGRAM_FRAMES = 176  # 2 s
RANGE_DB = 50

_FREQUENCIES = fft.rfftfreq(SAMPLE_COUNT, 1 / SAMPLE_RATE).astype(np.float32).clip(1)
_TIMES = np.arange(SAMPLE_COUNT, dtype=np.float32) / SAMPLE_RATE


@dataclass(frozen=True)
class _Signature:
    """A ship type's typical frequencies, in Hz. Per-ship variation makes the types overlap."""

    firing: float
    blade_rate: float
    cavitation: float


_SIGNATURES = {
    "cargo": _Signature(firing=110, blade_rate=7, cavitation=1100),
    "passenger": _Signature(firing=380, blade_rate=11, cavitation=5000),
    "tanker": _Signature(firing=55, blade_rate=3.5, cavitation=400),
    "tug": _Signature(firing=210, blade_rate=18, cavitation=2400),
}
_LOG_FREQUENCY_STD = 0.22  # standard deviation of each log frequency


def synthesize_ship_noise(ship_type: str, rng: np.random.Generator) -> np.ndarray:
    """Return engine harmonics plus cavitation noise, amplitude-modulated at the blade rate."""
    signature = _SIGNATURES[ship_type]
    factors = np.exp(rng.normal(0, _LOG_FREQUENCY_STD, 3)).tolist()
    harmonics = np.arange(1, 13)
    harmonic_bins = np.searchsorted(_FREQUENCIES, signature.firing * factors[0] * harmonics)
    engine = np.zeros(len(_FREQUENCIES), np.complex64)
    engine[harmonic_bins] = (
        rng.uniform(0.3, 1, 12) / harmonics**0.6 * np.exp(2j * np.pi * rng.random(12))
    )
    octaves = np.log2(_FREQUENCIES / (signature.cavitation * factors[1]))
    cavitation = _generate_noise(1 / (1 + octaves**2), rng)
    modulation = np.sin(2 * np.pi * (signature.blade_rate * factors[2] * _TIMES + rng.random()))
    cavitation *= 1 + rng.uniform(0.3, 0.8) * modulation
    return mix_signals(cavitation, fft.irfft(engine), rng.uniform(-8, 2))


def add_sea_noise(waveform: np.ndarray, sea_state: float, rng: np.random.Generator) -> np.ndarray:
    sea_noise = _generate_noise((1 + _FREQUENCIES / 300) ** -rng.uniform(0.6, 1), rng)
    return mix_signals(waveform, sea_noise, rng.uniform(-16, -4) + 14 * sea_state)


def mix_signals(first: np.ndarray, second: np.ndarray, gain_db: float) -> np.ndarray:
    """Normalize both signals and sum them, with `second` amplified by `gain_db`."""
    return first / (first.std() + 1e-20) + 10 ** (gain_db / 20) * second / (second.std() + 1e-20)


def _generate_noise(envelope: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    white_noise = rng.standard_normal(2 * len(envelope), np.float32).view(np.complex64)
    return fft.irfft(white_noise * envelope)


def compute_mel_power(waveform: np.ndarray) -> np.ndarray:
    """Equivalent to `librosa.feature.melspectrogram(center=False)`, as [mel bin, frame].

    librosa's STFT is avoided because its first call takes about 10 s to JIT-compile.
    """
    window = np.hanning(FFT_SIZE + 1)[:-1].astype(np.float32)
    frames = sliding_window_view(waveform, FFT_SIZE)[::HOP_LENGTH]
    return _get_mel_filters() @ (np.abs(fft.rfft(frames * window)) ** 2).T


@cache
def _get_mel_filters() -> np.ndarray:
    return mel(sr=SAMPLE_RATE, n_fft=FFT_SIZE, n_mels=MEL_BINS)


def render_spectrogram(power: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Render a random segment of `power` in dB below its peak, low frequencies at the bottom."""
    start = rng.integers(power.shape[1] - SPECTROGRAM_FRAMES + 1)
    decibels = 10 * np.log10(power[::-1, start : start + SPECTROGRAM_FRAMES] + 1e-10)
    levels = to_uint8(1 + (decibels - decibels.max()) / RANGE_DB)
    return np.asarray(Image.fromarray(levels).resize((size, size), Image.Resampling.BILINEAR))
