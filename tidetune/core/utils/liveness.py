"""A process-wide progress counter, which distinguishes a slow run from a hung one."""

import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

_progress_count = 0
_is_waiting = False
_run_thread_id: int | None = None


def set_run_thread(thread_id: int | None) -> None:
    """Name the thread that runs the user's code, if it is not the worker's own."""
    global _run_thread_id
    _run_thread_id = thread_id


def get_run_thread() -> int | None:
    return _run_thread_id


def record_progress() -> None:
    global _progress_count
    _progress_count += 1


def get_progress_count() -> int:
    """Return a number that changes with progress. Imports count, since they can take minutes."""
    if _is_waiting:
        record_progress()
    return _progress_count + len(sys.modules)


def call_with_progress[Result](
    function: Callable[..., Result], /, *args: Any, **kwargs: Any
) -> Result:
    """Call `function`, and record progress when it returns."""
    result = function(*args, **kwargs)
    record_progress()
    return result


@contextmanager
def suspend_stall_timeout() -> Iterator[None]:
    """Count a wait as progress. The awaited operation must have its own timeout."""
    global _is_waiting
    _is_waiting = True
    try:
        yield
    finally:
        _is_waiting = False


def format_location(frame: FrameType | None) -> str:
    """Describe the innermost caller of `frame` outside the standard library and site-packages."""
    libraries = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "<")
    stack = [(entry.f_code, line) for entry, line in traceback.walk_stack(frame)] if frame else []
    own_frames = [entry for entry in stack if not entry[0].co_filename.startswith(libraries)]
    for code, line in own_frames or stack:
        return f"{code.co_qualname} ({Path(code.co_filename).name}, line {line})"
    return ""
