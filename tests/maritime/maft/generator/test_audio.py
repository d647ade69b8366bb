import librosa
import numpy as np
import pytest
import soundfile

from tests.maritime.maft.assets import write_recording
from tidetune.core.errors import InputError
from tidetune.maritime.maft.generator import audio_synthesis
from tidetune.maritime.maft.generator.recordings import read_recordings


def test_mel_spectrogram_matches_librosa():
    waveform = audio_synthesis.synthesize_ship_noise("tug", np.random.default_rng(0))
    expected = librosa.feature.melspectrogram(
        y=waveform, sr=44_100, n_fft=2048, hop_length=512, n_mels=128, center=False
    )
    np.testing.assert_allclose(
        audio_synthesis.compute_mel_power(waveform), expected, rtol=1e-2, atol=1e-6
    )


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (32_000, 2), (96_000, 1)])
def test_segment_preserves_pitch_and_applies_cutoff(rate, channels, tmp_path):
    seconds = np.arange(4 * rate) / rate
    waveform = 0.2 * np.sin(2 * np.pi * 440 * seconds) + 0.6 * np.sin(2 * np.pi * 3500 * seconds)
    (tmp_path / "Tugboats").mkdir()
    soundfile.write(tmp_path / "Tugboats/a.FLAC", np.tile(waveform[:, None], channels), rate)
    (recording,), _ = read_recordings(tmp_path)
    segment = recording.read_random_segment(3000, np.random.default_rng(0))
    peak_hz = np.abs(np.fft.rfft(segment)).argmax() * audio_synthesis.SAMPLE_RATE / len(segment)
    assert (recording.ship_type, round(peak_hz)) == ("tug", 440)


def test_untyped_recordings_are_counted_and_skipped(tmp_path):
    write_recording(tmp_path / "0/a.wav", 0)
    with pytest.raises(InputError, match="cargo, passenger, tanker, tug"):
        read_recordings(tmp_path)
    write_recording(tmp_path / "Cargo/2017/b.wav", 1)
    recordings, untyped_count = read_recordings(tmp_path)
    assert (len(recordings), untyped_count) == (1, 1)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_text("text"), "bad.wav cannot be read"),
        (lambda path: write_recording(path, 1, seconds=0.2), "shorter than 1 s"),
        (lambda path: soundfile.write(path, np.zeros(9000), 8000), "silent"),
        (lambda path: soundfile.write(path, np.full(9000, np.nan), 8000, "FLOAT"), "not numbers"),
        (lambda path: write_recording(path, 0), "one recording under two ship types"),
    ],
)
def test_invalid_recording_raises_input_error(write, message, tmp_path):
    write_recording(tmp_path / "cargo/good.wav", 0)
    (tmp_path / "tug").mkdir()
    write(tmp_path / "tug/bad.wav")
    with pytest.raises(InputError, match=message):
        read_recordings(tmp_path)
