"""What a training function receives as `trial`."""

import sys
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import psutil

from tidetune.core.errors import InputError
from tidetune.training.functions import protocol
from tidetune.training.functions.splits import Split, SplitReader

MAX_METRIC_COUNT, MAX_METRIC_NAME_LENGTH = 100, 100


class TrialStopped(BaseException):
    """Raised by `Trial.report` when the trial is pruned or interrupted. Let it propagate.

    Like KeyboardInterrupt, it is not an Exception, so `except Exception` does not catch it.
    """


class Trial:
    """The second argument of a training function."""

    number: int
    seed: int
    """Python's, NumPy's and PyTorch's global generators start from this seed."""
    start_epoch: int
    """The epochs that `resume_directory` has trained, or 0."""
    max_epochs: int
    """The search's `budget.epochs`."""
    rank: int
    world_size: int
    """This process's index among the trial's `resources.processes`, and their count."""

    def __init__(
        self,
        request: protocol.Train,
        channel: protocol.Channel,
        splits: SplitReader,
        max_epochs: int,
        objectives: Collection[str],
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.number, self.seed, self.start_epoch = request.number, request.seed, request.start_epoch
        self.max_epochs, self.rank, self.world_size = max_epochs, rank, world_size
        self._request, self._channel = request, channel
        self._splits, self._objectives = splits, objectives
        self._epoch, self._has_resumed, self._is_stopped = self.start_epoch, False, False
        self._epoch_started_at = time.perf_counter()

    @property
    def resume_directory(self) -> Path | None:
        """The checkpoint to continue from, as it was saved, or None for a new trial.

        A function that never reads this cannot have loaded it, and restarts from epoch 0.
        """
        self._has_resumed = True
        return self._request.resume_directory

    def get_split(self, name: str) -> Split:
        """Return the "train" or "validation" rows of the search's `data`."""
        if name not in ("train", "validation"):
            raise InputError(
                f"A trial cannot read the split {name!r}. Use train or validation: held-out rows "
                "go only to the function given to `tidetune.add_evaluator`."
            )
        return Split(name, self._splits)

    def report(
        self, metrics: Mapping[str, Any], checkpoint: Callable[[Path], object] | None = None
    ) -> None:
        """End an epoch with its validation `metrics`. Raise TrialStopped if the trial is pruned.

        `checkpoint(directory)` writes files into an empty directory. It is called before this
        method returns, and only if they could be kept or resumed from.
        """
        if self._is_stopped:
            raise TrialStopped
        if self._epoch >= self.max_epochs:
            raise InputError(
                f"`trial.report` was called for epoch {self._epoch + 1}, but `budget.epochs` is "
                f"{self.max_epochs}. Set it to the number of reports, and loop over "
                "range(trial.start_epoch, trial.max_epochs)."
            )
        if checkpoint is not None and not callable(checkpoint):
            raise InputError(
                f"`checkpoint` has the type {type(checkpoint).__name__}. Pass a function that "
                "takes a directory, and writes files into it."
            )
        values = self._parse_metrics(metrics)
        self._epoch += 1
        self._channel.send(self._build_report(values, has_checkpoint=checkpoint is not None))
        while isinstance(command := self._channel.recv(), protocol.Save):
            directory = command.directory / str(self.rank)
            directory.mkdir(parents=True)
            if checkpoint:
                self._save_checkpoint(checkpoint, directory)
            self._channel.send(None)
        self._is_stopped, self._epoch_started_at = command.should_stop, time.perf_counter()
        if self._is_stopped:
            raise TrialStopped

    def _save_checkpoint(self, checkpoint: Callable[[Path], object], directory: Path) -> None:
        try:
            checkpoint(directory)
        except Exception as error:
            # The worker awaits this save, so the function must not catch the error and go on.
            self._is_stopped = True
            raise TrialStopped from error

    def _build_return(self, value: Any) -> protocol.Returned:
        """A return value is the trial's result only if the function has reported no epoch."""
        is_result = not self._epoch and not self.rank
        if is_result and hasattr(value, "__float__") and len(self._objectives) == 1:
            value = dict.fromkeys(self._objectives, value)
        if is_result and not isinstance(value, Mapping):
            raise InputError(
                f"The function returned {value!r:.60} and never called `trial.report`. Report or "
                f"return a mapping with {', '.join(self._objectives)}."
            )
        metrics = self._parse_metrics(value) if is_result else {}
        return protocol.Returned(self._build_report(metrics, has_checkpoint=False))

    def _parse_metrics(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        if self.rank:  # only rank 0's metrics are recorded
            return {}
        check_metric_names(metrics, self._objectives)
        # A curve's rows have their own `epoch`.
        return {name: to_number(name, value) for name, value in metrics.items() if name != "epoch"}

    def _build_report(self, metrics: dict[str, float], has_checkpoint: bool) -> protocol.Reported:
        seconds, torch = time.perf_counter() - self._epoch_started_at, sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            usage = torch.cuda.max_memory_allocated(), torch.cuda.get_device_name()
        else:
            usage = psutil.Process().memory_info().rss, "cpu"
        return protocol.Reported(metrics, has_checkpoint, self._has_resumed, seconds, *usage)


def check_metric_names(metrics: Mapping[str, Any], required_names: Collection[str]) -> None:
    if not isinstance(metrics, Mapping) or len(metrics) > MAX_METRIC_COUNT:
        raise InputError(
            f"The metrics are {metrics!r:.60}. Give a mapping of up to {MAX_METRIC_COUNT} names."
        )
    for name in metrics:
        if not (
            isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_METRIC_NAME_LENGTH
        ):
            raise InputError(
                f"A metric is named {name!r:.60}. Use 1 to {MAX_METRIC_NAME_LENGTH} printable "
                "characters."
            )
    if missing := [name for name in required_names if name not in metrics]:
        raise InputError(
            f"The objective {missing[0]} is missing from the metrics, which are: "
            f"{', '.join(metrics) or 'none'}. Add it, or change `objective`."
        )


def to_number(name: str, value: Any) -> float:
    """Accept Python and NumPy numbers, and arrays or tensors with one element."""
    try:
        if not isinstance(value, str | bytes):
            return float(value.item() if hasattr(value, "item") else value)
    except TypeError, ValueError, RuntimeError, OverflowError:
        pass
    raise InputError(f"The metric {name} is {value!r:.60}. Give one number.")
