"""The ranks that run one trial at a time: a thread of the worker, or several processes."""

import io
import json
import marshal
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Pipe, wait
from types import CodeType
from typing import Any, Protocol

import cloudpickle

from tidetune.core import messages
from tidetune.core.errors import RunFailedError
from tidetune.core.utils.liveness import set_run_thread
from tidetune.core.utils.locked_directories import create_trial_directory
from tidetune.training.functions.rank import Rank
from tidetune.training.run_context import RunContext

_RANK_SCRIPT = f"""
import json, sys
sys.path[:], arguments = json.loads(sys.argv.pop())
from {Rank.__module__} import serve_process
serve_process(*arguments)
"""
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


class RankGroup(Protocol):
    def call_ranks(
        self, message: Any, *, only_first: bool = False, timeout: float | None = None
    ) -> list[Any]:
        """Send `message`, and return each rank's reply.

        Raise RunFailedError for the first failure, and TimeoutError after `timeout` seconds.
        """

    @property
    def is_reusable_after_failure(self) -> bool: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class _QueueChannel:
    incoming: queue.SimpleQueue[Any]
    outgoing: queue.SimpleQueue[Any]

    def send(self, message: Any, /) -> None:
        self.outgoing.put(message)

    def recv(self) -> Any:
        if (message := self.incoming.get()) is None:
            raise EOFError
        return message


class ThreadGroup:
    """One rank. The worker's main thread must stay free to return each epoch to the driver."""

    is_reusable_after_failure = True

    def __init__(self, context: RunContext) -> None:
        self._channel = _QueueChannel(queue.SimpleQueue(), queue.SimpleQueue())
        rank = Rank(self._channel, context)
        self._thread = threading.Thread(target=rank.serve_requests, name="function", daemon=True)
        self._thread.start()

    def call_ranks(
        self, message: Any, *, only_first: bool = False, timeout: float | None = None
    ) -> list[Any]:
        set_run_thread(self._thread.ident)
        self._channel.incoming.put(message)
        try:
            reply = self._channel.outgoing.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError from None
        if isinstance(reply, messages.Failure):
            raise RunFailedError(reply)
        return [reply]

    def close(self) -> None:
        self._channel.incoming.put(None)


class ProcessGroup:
    """`resources.processes` ranks on this machine. Several join a torch.distributed group."""

    is_reusable_after_failure = False  # the other ranks may be blocked in a collective

    def __init__(self, context: RunContext) -> None:
        size, payload = context.config.spec.resources.processes, _serialize_context(context)
        self._exit_stack = ExitStack()
        directory = self._exit_stack.enter_context(create_trial_directory())
        self._processes: list[subprocess.Popen[bytes]] = []
        self._channels: list[Any] = []
        for index in range(size):
            channel, child_channel = Pipe()
            arguments = [child_channel.fileno(), index, size, str(directory / "rendezvous")]
            command_input = json.dumps([list(map(str, sys.path)), arguments])
            with child_channel:
                process = subprocess.Popen(
                    [sys.executable, "-u", "-P", "-c", _RANK_SCRIPT, command_input],
                    env=_build_environment(context, index, size),
                    stdin=subprocess.PIPE,
                    stdout=2,  # standard output may hold a command's JSON
                    pass_fds=[child_channel.fileno()],
                    process_group=0,
                )
            self._processes.append(process)
            self._channels.append(channel)
        for channel in self._channels:
            with suppress(OSError):  # `call_ranks` reports the exit
                channel.send_bytes(payload)

    def call_ranks(
        self, message: Any, *, only_first: bool = False, timeout: float | None = None
    ) -> list[Any]:
        channels, replies = self._channels[: 1 if only_first else None], {}
        deadline = time.monotonic() + (timeout or float("inf"))
        for channel in channels:
            with suppress(OSError):
                channel.send(message)
        while pending := [channel for channel in channels if channel not in replies]:
            if time.monotonic() > deadline:
                raise TimeoutError
            # Polls for an exit too: a rank's own children keep its channel open.
            for channel in wait(pending, timeout=0.5):
                replies[channel] = self._receive_reply(channel)
            self._raise_if_exited(self._processes)
        return [replies[channel] for channel in channels]

    def close(self) -> None:
        for process, channel in zip(self._processes, self._channels, strict=True):
            with process, suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            channel.close()
        self._exit_stack.close()

    def _receive_reply(self, channel: Any) -> Any:
        index = self._channels.index(channel)
        try:
            reply = channel.recv()
        except EOFError, OSError:
            self._processes[index].wait()
            return None
        if isinstance(reply, messages.Failure):
            self._raise_if_exited(self._processes)  # a peer's exit causes connection errors
            if len(self._channels) > 1:
                reply.message = f"Rank {index}: {reply.message}"
            raise RunFailedError(reply)
        return reply

    @staticmethod
    def _raise_if_exited(processes: Sequence[subprocess.Popen[bytes]]) -> None:
        for index, process in enumerate(processes):
            if (code := process.poll()) is not None:
                cause = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
                raise RunFailedError(messages.Failure("lost", f"Rank {index} {cause}."))


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops its file name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _serialize_context(context: RunContext) -> bytes:
    with io.BytesIO() as buffer:
        _Pickler(buffer).dump(context)
        return buffer.getvalue()


def _build_environment(context: RunContext, index: int, size: int) -> dict[str, str]:
    resources = context.config.spec.resources
    values: dict[str, object] = {"OMP_NUM_THREADS": max(1, resources.cpus // size)}
    if resources.gpus == 0:
        values["CUDA_VISIBLE_DEVICES"] = ""
    if size > 1:  # the variables that torchrun sets
        values |= dict.fromkeys(("RANK", "LOCAL_RANK"), index)
        values |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), size)
        values |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK_INTERFACE)
    return os.environ | {name: str(value) for name, value in values.items()}
