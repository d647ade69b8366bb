"""Runs the controller's attempts on Ray Tune, which reuses workers between them.

Tune's files are temporary and never restored: a resumed search creates a new `Tuner`.
"""

import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.progress_reporter import TrialProgressCallback
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from tidetune.cluster.runtime import ray_internals
from tidetune.cluster.runtime.heartbeats import HeartbeatChannel
from tidetune.cluster.runtime.nodes import get_autoscaler_nodes, get_live_nodes
from tidetune.cluster.runtime.resources import Capacity
from tidetune.cluster.runtime.session import override_environment
from tidetune.cluster.runtime.trainable import RunTrainable
from tidetune.cluster.scheduling.controller import Attempt, Controller
from tidetune.cluster.scheduling.stall_detector import StallDetector
from tidetune.core import messages
from tidetune.core.errors import SearchFailedError
from tidetune.core.observer import Observer
from tidetune.training.run_context import RunContext
from tidetune.training.shard_cache import ShardSource

WORKER_TIMEOUT_SECONDS = 1800
_NODE_REFRESH_SECONDS = 2
_STALL_CHECK_SECONDS = 1
_SAVE_TIMEOUT_SECONDS = 4
"""How long a stop waits for running trials to finish an epoch and store their resume state."""
_TUNE_ENV_VARS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_MAX_PENDING_TRIALS_PG": "100000",  # `_ControllerAdapter` enforces the real limit
    "RAY_AIR_NEW_OUTPUT": "0",
}


class _ControllerAdapter:
    """Connects Tune's hooks to the controller. Tune would attribute a hook's exception to a trial,
    so the first one is stored in `error`, stops the run, and is re-raised afterwards."""

    def __init__(
        self,
        controller: Controller,
        capacity: Capacity,
        observer: Observer,
        check_stop: Callable[[], None],
        channel: HeartbeatChannel,
        stall_detector: StallDetector,
    ) -> None:
        self._channel, self._stall_detector = channel, stall_detector
        self._stalls_checked_at = time.monotonic()
        self._killed: dict[str, messages.Failure] = {}
        self._save_deadline: float | None = None
        self._unsaved: set[str] = set()
        self.tune_controller: Any = None
        self._controller, self._capacity = controller, capacity
        self._observer, self._check_stop = observer, check_stop
        self._attempts: dict[str, Attempt] = {}
        self._can_autoscale = any(map(capacity.count_node_slots, get_autoscaler_nodes()))
        self._refreshed_at = self._slots = self._trial_bytes = 0.0
        self._last_active_at, self._wait_logged = time.monotonic(), False
        self.error: BaseException | None = None

    def call_guarded(self, action: Callable[[], Any]) -> Any:
        try:
            return None if self.error else action()
        except BaseException as error:
            self.error = error
            return None

    def suggest_config(self, trial_id: str) -> dict[str, Any] | str | None:
        if self._save_deadline:
            return None
        if time.monotonic() > self._refreshed_at + _NODE_REFRESH_SECONDS:  # nodes join and leave
            nodes = list(get_live_nodes().values())
            self._slots = self._capacity.count_slots(nodes, self._can_autoscale, self._trial_bytes)
            self._refreshed_at = time.monotonic()
        if len(self._attempts) >= self._slots:
            return None
        # Poll here: with no running trial, Tune sleeps for a second before calling again.
        while not (attempt := self._controller.get_next_attempt()):
            if self._controller.finished:
                return Searcher.FINISHED
            if self._attempts:
                return None
            self.raise_if_stopped()
            time.sleep(0.005)
        self._attempts[trial_id] = attempt
        nodes = list(get_live_nodes().values()) if attempt.exclusive else []
        return {
            "run": attempt.run,
            "resources": self._capacity.get_resource_request(nodes, attempt.exclusive),
        }

    def on_result(self, trial_id: str, result: messages.Result) -> bool:
        if trial_id in self._killed:
            if not isinstance(result, messages.Failure):
                return True  # sent just before the kill, which Tune reports next
            result = self._killed.pop(trial_id)
        elif isinstance(result, messages.Failure) and result.is_worker_broken:
            # Tune would reuse a stopped trial's worker. Its next step exits the process instead.
            self._killed[trial_id] = result
            return True
        self._stall_detector.record_result(trial_id, result)
        if isinstance(result, messages.EpochResult) and not self._capacity.gpus:
            self._trial_bytes = max(self._trial_bytes, result.epoch.memory_bytes)
        should_continue = self._controller.on_result(self._attempts[trial_id], result)
        if not should_continue:
            del self._attempts[trial_id]
        state = result.state if isinstance(result, messages.EpochResult) else None
        if not should_continue or (state and state.is_stored):
            self._unsaved.discard(trial_id)
        return should_continue

    def raise_if_stopped(self) -> None:
        self._controller.report_durable_results()
        self._controller.raise_if_failed()
        try:
            self._check_stop()
        except KeyboardInterrupt:
            if not self._is_awaiting_state():
                raise

    def _is_awaiting_state(self) -> bool:
        """Request the running trials' resume state, and return whether to keep waiting for it."""
        if self._save_deadline is None:
            self._save_deadline = time.monotonic() + _SAVE_TIMEOUT_SECONDS
            self._unsaved = {
                trial_id
                for trial_id, attempt in self._attempts.items()
                if isinstance(attempt.run, messages.TrialSpec)
            }
            self._channel.request_stop()
        return bool(self._unsaved) and time.monotonic() < self._save_deadline

    def kill_stalled_runs(self, trials: list[Trial]) -> None:
        elapsed = time.monotonic() - self._stalls_checked_at
        if elapsed < _STALL_CHECK_SECONDS or self._save_deadline:
            return
        self._stalls_checked_at += elapsed
        # Workers wait while the driver is suspended or retries a write. That is not a stall.
        elapsed = min(elapsed, 2 * _STALL_CHECK_SECONDS)
        for trial in trials:
            attempt, actor = (
                self._attempts.get(trial.trial_id),
                ray_internals.get_trial_actor(trial),
            )
            if not (attempt and actor and trial.status == Trial.RUNNING):
                continue
            heartbeat = self._channel.read_heartbeat(ray_internals.get_actor_id(actor))
            if failure := self._stall_detector.check_run(
                trial.trial_id, attempt.run, heartbeat, elapsed, time.time()
            ):
                self._killed.setdefault(trial.trial_id, failure)
                ray.kill(actor)

    def check_worker_timeout(self, trials: list[Trial]) -> None:
        """Report a wait for workers after 30 s, and raise after `WORKER_TIMEOUT_SECONDS`."""
        now = time.monotonic()
        if any(trial.status == Trial.RUNNING for trial in reversed(trials)):
            self._last_active_at, self._wait_logged = now, False
        elif now > self._last_active_at + WORKER_TIMEOUT_SECONDS:
            raise SearchFailedError(
                f"No worker started in {WORKER_TIMEOUT_SECONDS // 60} minutes. Free or add a node, "
                "and continue with `tidetune resume`."
            )
        elif now > self._last_active_at + 30 and not self._wait_logged:
            self._wait_logged = True
            self._observer.say(
                f"Waiting up to {WORKER_TIMEOUT_SECONDS // 60} minutes for a node with "
                f"{self._capacity.resources.cpus} CPU and {self._capacity.gpus:g} GPU free."
            )


class _NullProgressCallback(TrialProgressCallback):
    """Replaces Tune's default callback, which retains every trial even when it prints nothing."""

    def _ignore_event(self, *args: Any, **kwargs: Any) -> None:
        pass

    on_trial_result = on_trial_error = on_trial_complete = _ignore_event


class _Hook:
    adapter: _ControllerAdapter

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its hooks to disk, and `adapter` references credentials


class _Searcher(_Hook, Searcher):
    def __init__(self, adapter: _ControllerAdapter) -> None:
        Searcher.__init__(self)
        self.adapter = adapter

    def suggest(self, trial_id: str) -> Any:
        config = self.adapter.call_guarded(lambda: self.adapter.suggest_config(trial_id))
        return Searcher.FINISHED if self.adapter.error else config

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        pass


class _Scheduler(_Hook, FIFOScheduler):
    def __init__(self, adapter: _ControllerAdapter) -> None:
        FIFOScheduler.__init__(self)
        self.adapter = adapter

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        self.adapter.tune_controller = tune_controller

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict) -> str:
        ray_internals.drop_finished_trials(tune_controller)
        envelope = result["envelope"]
        run_result, envelope.result = envelope.result, None
        should_continue = self.adapter.call_guarded(
            lambda: self.adapter.on_result(trial.trial_id, run_result)
        )
        return self.CONTINUE if should_continue else self.STOP

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        error = " ".join(Path(trial.error_file).read_text(errors="replace").splitlines()[1:])
        is_oom = "low on memory" in error or "OutOfMemoryError" in error  # Ray's OOM killer
        message = f"Its worker died: {error[:600]}"
        failure = messages.Failure("memory" if is_oom else "lost", message)
        self.adapter.call_guarded(lambda: self.adapter.on_result(trial.trial_id, failure))


class _Monitor(_Hook, tune.Stopper, tune.Callback):
    def __init__(self, adapter: _ControllerAdapter) -> None:
        self.adapter = adapter

    def __call__(self, trial_id: str, result: dict) -> bool:
        return False

    def stop_all(self) -> bool:
        self.adapter.call_guarded(self.adapter.raise_if_stopped)
        if self.adapter.error is not None and self.adapter.tune_controller:
            ray_internals.kill_trial_actors(self.adapter.tune_controller)
        return self.adapter.error is not None

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        self.adapter.call_guarded(lambda: self.adapter.check_worker_timeout(trials))
        self.adapter.call_guarded(lambda: self.adapter.kill_stalled_runs(trials))


def run_on_tune(
    controller: Controller,
    context: RunContext,
    source: ShardSource,
    capacity: Capacity,
    observer: Observer,
    check_stop: Callable[[], None],
) -> None:
    """Run until `controller` finishes, or until it or `check_stop` raises."""
    channel = HeartbeatChannel(context.session_id)
    stall_detector = StallDetector(context.config.spec.stall_timeout, context.config.is_function)
    adapter = _ControllerAdapter(
        controller, capacity, observer, check_stop, channel, stall_detector
    )
    monitor = _Monitor(adapter)
    trainable = tune.with_resources(
        tune.with_parameters(RunTrainable, context=context, source=source),
        lambda config: tune.PlacementGroupFactory([config["resources"]]),
    )
    with (
        tempfile.TemporaryDirectory(prefix="tidetune-tune-") as temp_directory,
        override_environment(_TUNE_ENV_VARS),
        ray_internals.restrict_tune(),
        closing(channel),
    ):
        tune.Tuner(
            trainable,
            tune_config=tune.TuneConfig(
                search_alg=_Searcher(adapter),
                scheduler=_Scheduler(adapter),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name=f"tidetune-{context.session_id}",
                storage_path=temp_directory,
                verbose=0,
                stop=monitor,
                callbacks=[monitor, _NullProgressCallback()],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
    if adapter.error:
        raise adapter.error
