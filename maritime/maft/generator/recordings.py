"""Read hydrophone recordings from one directory per ship type."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
from scipy import fft

from tidetune.core.errors import InputError
from tidetune.maritime.io.files import find_files
from tidetune.maritime.maft.data.classes import SHIP_TYPES
from tidetune.maritime.maft.generator.audio_synthesis import SAMPLE_COUNT, SAMPLE_RATE

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".mp3", ".aif", ".aiff")
MIN_SECONDS = 1
BLOCK_FRAMES = 2**20


@dataclass(frozen=True)
class Recording:
    digest: str
    path: Path
    ship_type: str
    sample_rate: int
    frame_count: int

    def read_random_segment(self, cutoff_hz: float, rng: np.random.Generator) -> np.ndarray:
        """Return a random segment resampled to `SAMPLE_RATE` and low-passed at `cutoff_hz`."""
        frame_count = round(SAMPLE_COUNT * self.sample_rate / SAMPLE_RATE)
        start = int(rng.integers(max(0, self.frame_count - frame_count) + 1))
        channels, _ = soundfile.read(self.path, frame_count, start, dtype="float32", always_2d=True)
        spectrum = fft.rfft(np.resize(channels[:, 0], frame_count))  # loops if short
        spectrum[0] = 0
        return fft.irfft(spectrum[: int(cutoff_hz * SAMPLE_COUNT / SAMPLE_RATE)], SAMPLE_COUNT)


def read_recordings(directory: Path) -> tuple[list[Recording], int]:
    """Return the validated recordings and the count of files outside any ship type directory."""
    paths = find_files(directory, AUDIO_SUFFIXES)
    ship_types = {
        path: type_name
        for path in paths
        if (type_name := _infer_ship_type(path.relative_to(directory)))
    }
    if not ship_types:
        raise InputError(
            f"{directory} contains no recordings ({', '.join(AUDIO_SUFFIXES)}) in ship type "
            f"directories. Put them in directories whose names begin with {', '.join(SHIP_TYPES)}."
        )
    recordings = [read_recording(path, ship_type) for path, ship_type in ship_types.items()]
    by_digest: dict[str, Recording] = {}
    for recording in recordings:
        first = by_digest.setdefault(recording.digest, recording)
        if first.ship_type != recording.ship_type:
            raise InputError(
                f"{first.path} and {recording.path} are one recording under two ship types. "
                "Remove the wrong one."
            )
    return recordings, len(paths) - len(ship_types)


def _infer_ship_type(relative_path: Path) -> str | None:
    directory_names = [name.casefold() for name in relative_path.parent.parts]
    return next(
        (
            ship_type
            for name in directory_names
            for ship_type in SHIP_TYPES
            if name.startswith(ship_type)
        ),
        None,
    )


def read_sample_rate(path: Path) -> int:
    with _open_audio(path) as file:
        return int(file.samplerate)


@contextmanager
def _open_audio(path: Path) -> Iterator[soundfile.SoundFile]:
    try:
        with soundfile.SoundFile(path) as file:
            yield file
    except soundfile.LibsndfileError as error:
        raise _make_recording_error(
            path, f"cannot be read ({error.error_string.rstrip('.')})"
        ) from error


def read_recording(path: Path, ship_type: str = "", min_seconds: float = MIN_SECONDS) -> Recording:
    digest, frames, peak_to_peak = hashlib.sha256(), 0, np.float32(0)
    with _open_audio(path) as file:
        rate = file.samplerate
        while len(block := file.read(BLOCK_FRAMES, dtype="float32", always_2d=True)[:, 0]):
            digest.update(block.tobytes())
            frames += len(block)
            peak_to_peak = np.maximum(peak_to_peak, np.ptp(block))
    if frames < min_seconds * rate:
        raise _make_recording_error(path, f"is shorter than {min_seconds} s")
    if not 0 < peak_to_peak < np.inf:
        raise _make_recording_error(path, "is silent, or contains samples that are not numbers")
    return Recording(digest.hexdigest(), path, ship_type, rate, frames)


def _make_recording_error(path: Path, problem: str) -> InputError:
    return InputError(f"The recording {path} {problem}. Replace or remove it.")
