"""The loop that calls a training function, in a worker's thread or in a process of its own."""

import copy
import os
import random
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from tidetune.core import messages
from tidetune.core.utils.tracebacks import format_user_error
from tidetune.training.failures import classify_failure
from tidetune.training.functions import protocol
from tidetune.training.functions.held_out import score_split
from tidetune.training.functions.import_hook import call_after_import
from tidetune.training.functions.splits import SplitReader
from tidetune.training.functions.trial import Trial, TrialStopped
from tidetune.training.run_context import RunContext


class Rank:
    def __init__(
        self, channel: protocol.Channel, context: RunContext, index: int = 0, world_size: int = 1
    ) -> None:
        self._channel, self._config = channel, context.config
        self._index, self._world_size = index, world_size
        self._function = self._config.task.load_function()
        self._splits = SplitReader(
            context.dataset, self._config.rank_parts, context.memory_limit / world_size
        )

    def serve_requests(self) -> None:
        """Return when the channel is closed."""
        self._limit_threads()
        with suppress(EOFError):
            while True:
                request = self._channel.recv()
                self._channel.send(self._handle_request(request))

    def _limit_threads(self) -> None:
        """Call this on the function's thread: OpenMP keeps a limit for each thread."""
        thread_count = max(1, self._config.spec.resources.cpus // self._world_size)
        threadpool_limits(thread_count)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(thread_count)

    def _handle_request(self, request: protocol.Train | protocol.Evaluate) -> Any:
        try:
            if isinstance(request, protocol.Train):
                return self._train_model(request)
            evaluate, objective = (
                self._config.task.load_evaluator(),
                self._config.objectives.primary,
            )
            assert evaluate is not None
            with self._seed_generators(0):
                return score_split(evaluate, copy.deepcopy(request), self._splits, objective)
        except TrialStopped as stop:
            return _describe_failure(stop.__cause__) if stop.__cause__ else None
        except BaseException as error:  # including SystemExit
            return _describe_failure(error)

    def _train_model(self, request: protocol.Train) -> protocol.Returned:
        config = self._config
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # release cached memory to colocated trials
            torch.cuda.reset_peak_memory_stats()
        trial = Trial(
            request,
            self._channel,
            self._splits,
            config.epochs,
            list(config.spec.objective),
            self._index,
            self._world_size,
        )
        with self._seed_generators(request.seed):
            return trial._build_return(self._function(copy.deepcopy(request.params), trial))

    @contextmanager
    def _seed_generators(self, seed: int) -> Iterator[None]:
        """Seed the global generators. torch's is seeded on import if it is not yet imported."""

        def configure_torch() -> None:
            self._limit_threads()  # the thread count affects floating-point results
            sys.modules["torch"].manual_seed(seed)

        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)
        with call_after_import("torch", configure_torch):
            yield


def _describe_failure(error: BaseException) -> messages.Failure:
    return classify_failure(error, format_user_error)


def serve_process(descriptor: int, index: int, world_size: int, rendezvous_path: str) -> None:
    """The entry point of a rank's process. Its first message is the `RunContext`."""
    threading.Thread(target=_exit_with_parent, name="parent-watcher", daemon=True).start()
    channel = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    try:
        context: RunContext = channel.recv()
        rank = Rank(channel, context, index, world_size)
        if world_size > 1:
            _init_process_group(index, world_size, rendezvous_path, context.uses_gpu)
    except BaseException as error:
        channel.send(_describe_failure(error))
        threading.Event().wait()  # exiting would hide the failure behind the other ranks' errors
    rank.serve_requests()


def _exit_with_parent() -> None:
    """The parent holds the other end of this pipe, and never writes to it."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)  # includes the workers of a DataLoader


def _init_process_group(index: int, world_size: int, rendezvous_path: str, uses_gpu: bool) -> None:
    import torch
    import torch.distributed

    if uses_gpu:
        torch.cuda.set_device(index)
    torch.distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if uses_gpu else "gloo",
        store=torch.distributed.FileStore(rendezvous_path, world_size),
        rank=index,
        world_size=world_size,
    )
