"""Validates the task and the dataset before anything is stored."""

import inspect
import logging
import re
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import cloudpickle

from tidetune.core.errors import InputError, StorageError
from tidetune.core.splits import SPLIT_PARTS
from tidetune.core.task import TaskDefaults
from tidetune.core.task_loader import TaskWithDefaults
from tidetune.core.utils.text import format_error, format_trace
from tidetune.search_spaces.config import SearchConfig
from tidetune.storage.datasets.reader import Dataset
from tidetune.training.shard_cache import TRAIN_MEMORY_FRACTION, ShardStats

log = logging.getLogger(__name__)

_FRAME_PATTERN = re.compile(r'File "(.+\.py)", line (\d+), in (\S+)')
_LIBRARY_DIRECTORIES = (Path(__file__).parents[1], Path(sysconfig.get_path("stdlib")))


def check_searchable(config: SearchConfig, dataset: Dataset) -> None:
    if not dataset.count_rows("train"):
        raise InputError(
            f"The dataset {config.spec.data or dataset.uri} has only a test split, so it can be "
            "scored and not searched. Import it without --for."
        )
    columns = () if config.is_function else config.task.load_class().columns
    if missing := [column for column in columns if column not in dataset.columns]:
        raise InputError(
            f"The dataset {config.spec.data or dataset.uri} has the wrong columns for "
            f"{config.spec.model}: it lacks {', '.join(missing)}, and has "
            f"{', '.join(dataset.columns)}. `tidetune data show` describes a dataset."
        )


def check_function(config: SearchConfig, dataset: Dataset) -> None:
    if dataset.shards:
        check_searchable(config, dataset)
    try:
        cloudpickle.dumps(config.task)
    except Exception as error:  # raised by any object that the function refers to
        raise InputError(
            f"{config.spec.model} cannot be sent to a worker: {format_error(error)}. Create that "
            "object inside the function, and not in a variable that it uses."
        ) from error


def create_validated_task(config: SearchConfig, dataset: Dataset) -> TaskWithDefaults:
    """Instantiate the task and validate it against `dataset` and the search space."""
    task_class = config.task.load_class()
    check_searchable(config, dataset)
    with wrap_task_errors(config, dataset):
        task = task_class(dataset.info)
        values = config.space.get_boundary_values()
        task.check({name: [*values[name], config.get_baseline()[name]] for name in values})
    return task


def check_shard_stats(dataset: Dataset, stats: Sequence[ShardStats], limit: float) -> None:
    """Raise InputError if a part has no samples, or if `limit` bytes is too small to stream."""
    nonempty = {
        shard.part for shard, entry in zip(dataset.shards, stats, strict=True) if entry.sample_count
    }
    for part in dataset.groups:
        if part not in nonempty:
            split = next(split for split, parts in SPLIT_PARTS.items() if part in parts)
            raise InputError(f"The {split} split of {dataset.uri} has no samples. Add data.")
    # Streaming holds two training shards (current and prefetched) and one evaluation shard.
    max_size = max(entry.nbytes for entry in stats)
    required = max_size * max(2 / TRAIN_MEMORY_FRACTION, 1 / (1 - TRAIN_MEMORY_FRACTION))
    if limit < required:
        raise InputError(
            f"The data limit per trial is {limit / 1e6:.1f} MB, but streaming this dataset needs "
            f"{required / 1e6:.1f} MB. Raise `resources.memory`, or lower `resources.concurrent`."
        )


@contextmanager
def wrap_task_errors(config: SearchConfig, dataset: Dataset) -> Iterator[None]:
    """Convert an exception from the task to an InputError that names the task's file and line."""
    try:
        yield
    except InputError, StorageError, KeyboardInterrupt:
        raise
    except BaseException as error:
        log.info("The task raised an exception", exc_info=True)
        # Parse text, because an exception from a Ray actor has its traceback only in a note.
        frames = _FRAME_PATTERN.findall(format_trace(error, chain=False))
        hint = "Fix the task's code."
        if any(function == "_decode_shard" for *_, function in frames):
            hint = (
                f"It was decoding {config.spec.data or dataset.uri}, which has the columns "
                f"{', '.join(dataset.columns)}. Check `decode` and the data."
            )
        raise InputError(
            f"{config.spec.model} failed{_format_error_location(config, frames)}: "
            f"{format_error(error)}\n{hint}"
        ) from error


def format_member_location(config: SearchConfig, member: str) -> str:
    """Return the file and line that define the task's method `member`, if it has source code."""
    with suppress(OSError, TypeError):
        function = inspect.unwrap(getattr(config.task.load_class(), member))
        return f"{member} ({inspect.getfile(function)}, line {inspect.getsourcelines(function)[1]})"
    return member


def _format_error_location(config: SearchConfig, frames: Sequence[tuple[str, str, str]]) -> str:
    """Locate the innermost of `frames` that is in the task's module or outside any library."""
    task_files = {
        getattr(inspect.getmodule(base), "__file__", None)
        for base in config.task.load_class().__mro__
        if base is not TaskDefaults
    }
    for file, line, function in reversed(frames):
        is_library = "-packages/" in file or any(
            map(Path(file).is_relative_to, _LIBRARY_DIRECTORIES)
        )
        if file in task_files or not is_library:
            return f" in {function} ({file}, line {line})"
    # The task returned a value that a library rejected, as when `forward` cannot take a batch.
    functions = {function for *_, function in frames}
    for function, member in (
        ("forward", "build"),
        ("train_step", "loss"),
        ("compute_metrics", "score"),
        ("_decode_shard", "decode"),
    ):
        if function in functions:
            return f" on the result of {format_member_location(config, member)}"
    return ""
