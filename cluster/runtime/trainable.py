"""Adapts a worker to `tune.Trainable`: each `step` returns the current run's next result."""

import os
import threading
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray import tune
from threadpoolctl import threadpool_limits

from tidetune.cluster.runtime.heartbeats import HeartbeatChannel
from tidetune.cluster.runtime.session import configure_worker_signals
from tidetune.core import messages
from tidetune.core.utils.text import format_error, format_trace
from tidetune.training.backend import DeviceError
from tidetune.training.run_context import RunContext
from tidetune.training.shard_cache import ShardSource
from tidetune.training.trial_runner import Results, Worker


@dataclass
class Envelope:
    """Tune retains each trial's last result. Tune flattens and copies a dict, but not this."""

    result: messages.Result | None


def _create_worker(
    context: RunContext, source: ShardSource, stop_event: threading.Event
) -> Worker | messages.Failure:
    try:
        node = ray.get_runtime_context().get_node_id()
        label = f"{ray.util.get_node_ip_address()}/{node[:6]}"
        try:
            return Worker(context, source, label, stop_event)
        except DeviceError as error:
            return messages.Failure("device", str(error))
    except BaseException as error:  # such as a package missing on this node
        message = f"Its worker could not start. {format_error(error)}"
        return messages.Failure("raised", message, format_trace(error))


class RunTrainable(tune.Trainable):
    def setup(self, config: dict[str, Any], context: RunContext, source: ShardSource) -> None:  # type: ignore[override]
        self._context, self._source = context, source
        self._stop_event = threading.Event()
        self._worker: Worker | None = None
        self._results: Results | None = None
        if not context.uses_gpu:  # Ray leaves all GPUs visible to an actor that requests none
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if (cpus := context.config.spec.resources.cpus) > 1:  # a forked worker starts with 1
            threadpool_limits(cpus)
        configure_worker_signals()
        HeartbeatChannel(context.session_id).start_heartbeats(
            str(ray.get_runtime_context().get_actor_id()), self._stop_event.set
        )
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._results = self._execute_run(new_config["run"], self._results)
        return True

    def step(self) -> dict[str, Envelope]:
        assert self._results is not None
        return {"envelope": Envelope(next(self._results))}

    def cleanup(self) -> None:
        if self._results:
            self._results.close()
        if self._worker:
            self._worker.close()

    def _execute_run(self, run: messages.RunSpec, previous: Results | None) -> Results:
        if previous:  # a pruned function unwinds here, in a step, where stalls are detected
            previous.close()
        config = self._context.config
        if config.is_function:
            # Tune enters its own directory for each run. Another node may lack the user's.
            with suppress(OSError):
                os.chdir(config.origin["function"]["directory"])
        worker = self._worker or _create_worker(self._context, self._source, self._stop_event)
        if isinstance(worker, messages.Failure):
            yield worker
            return
        self._worker = worker
        if not config.is_function:
            from tidetune.training.devices import reuse_freed_memory  # deferred: imports torch

            reuse_freed_memory()
        with closing(worker.execute_run(run)) as results:
            for result in results:
                yield result
                if isinstance(result, messages.Failure) and result.is_worker_broken:
                    os._exit(1)  # the driver has the failure, and Tune starts a new process
