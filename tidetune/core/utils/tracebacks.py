"""Formats an exception with the frames of the user's own code."""

import os
import sysconfig
import traceback
from pathlib import Path

from tidetune.core.errors import InputError
from tidetune.core.utils.text import format_error, get_error_text, sanitize_message

TRACEBACK_HEADER = "Traceback (most recent call last):"
_PACKAGE_DIRECTORY = str(Path(__file__).parents[2]) + os.sep
_MAX_FRAME_COUNT, _MAX_TEXT_LENGTH = 6, 600


def _is_installed(frame: traceback.FrameSummary) -> bool:
    return "-packages/" in frame.filename


def _is_standard_library(frame: traceback.FrameSummary) -> bool:
    return frame.filename.startswith(sysconfig.get_path("stdlib")) and not _is_installed(frame)


def format_user_error(error: BaseException) -> str:
    """Return a line with the error and its location, and then the traceback.

    The traceback has the user's innermost frames and the frame that raised, but none of tidetune's.
    """
    text = get_error_text(error) if isinstance(error, InputError) else format_error(error)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((_PACKAGE_DIRECTORY, "<frozen"))
    ]
    candidates = [frame for frame in frames if not _is_standard_library(frame)]
    # A training function may itself be installed.
    own_frames = [frame for frame in candidates if not _is_installed(frame)] or candidates
    if not own_frames:
        return text
    summary, location = " ".join(text.split())[:200], own_frames[-1]
    shown = own_frames[-_MAX_FRAME_COUNT:] + frames[-1:] * (frames[-1] is not location)
    lines = [
        f"{summary} ({Path(location.filename).name}, line {location.lineno})",
        TRACEBACK_HEADER,
    ]
    for frame in shown:
        lines.append(f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}')
        lines += [f"    {frame.line:.120}"] if frame.line else []
    return "\n".join([*lines, sanitize_message(text, _MAX_TEXT_LENGTH)])


def strip_traceback(message: str) -> str:
    """Return the first line of a result of `format_user_error`, or any other `message` whole."""
    return message.partition(TRACEBACK_HEADER)[0].rstrip()


class TracebackFilter:
    """Selects one traceback for each line that raises, so that many trials do not repeat it."""

    def __init__(self) -> None:
        self._locations: set[str] = set()

    def select_new(self, message: str) -> str | None:
        frames = message.partition(TRACEBACK_HEADER)[2]
        location = frames.rpartition('  File "')[2].partition("\n")[0]
        if not frames or location in self._locations:
            return None
        self._locations.add(location)
        return TRACEBACK_HEADER + frames
