"""Every use of Ray's private names. None has a public equivalent: retest them on each upgrade."""

import os
import runpy
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import ray
from ray._private import node, ray_constants, services, state, utils, worker
from ray._private.runtime_env.context import RuntimeEnvContext
from ray.experimental import internal_kv

from tidetune.core.utils.signals import STOP_SIGNALS

_MAX_FINISHED_TRIALS = 10
_FORKED_COMMAND_OPTIONS = ("--python_worker_command", "--runtime_env_agent_command")
_RAYLET_OVERRIDES = {
    "--num_prestart_python_workers": "0",  # they lack the runtime environment, so stay unused
    # The raylet waits for the agent to report each port that is 0.
    "--metrics-agent-port": "-1",
    "--metrics_export_port": "-1",
    "--dashboard_agent_listen_port": "-1",
}


def bind_to_loopback() -> None:
    """Apply RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0, in case Ray was imported before it was set."""
    ray_constants.ENABLE_RAY_CLUSTER = False


def get_log_directory() -> str:
    assert worker.global_worker.node is not None
    return worker.global_worker.node.get_logs_dir_path()


def get_node_group_configs() -> list[Any]:
    config = state.state.get_cluster_config()
    return list(config.node_group_configs) if config else []


@contextmanager
def preserve_sigterm_handler() -> Iterator[None]:
    """Stop `ray.init` from replacing the caller's SIGTERM handler with one that only exits."""
    has_handler = callable(signal.getsignal(signal.SIGTERM))
    setter = (lambda sigterm_handler: None) if has_handler else utils.set_sigterm_handler
    with patch.object(utils, "set_sigterm_handler", setter):
        yield


@contextmanager
def block_stop_signals(on_start: Callable[[int], None]) -> Iterator[None]:
    """Start Ray's processes with stop signals blocked, and pass each PID to `on_start`.

    Slurm and systemd signal every process of a job, but the driver needs Ray to save state.
    """

    class SignalBlockingPopen(subprocess.Popen):
        def __init__(self, *args: Any, preexec_fn: Callable[[], None], **kwargs: Any) -> None:
            def prepare_child() -> None:
                signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
                preexec_fn()

            super().__init__(*args, preexec_fn=prepare_child, **kwargs)  # type: ignore[call-overload]
            on_start(self.pid)

        def terminate(self) -> None:
            self.kill()

    with patch.object(services, "ConsolePopen", SignalBlockingPopen):
        yield


@contextmanager
def minimize_local_processes(
    command_prefix: Sequence[str], idle_command: Sequence[str]
) -> Iterator[None]:
    """Prepend `command_prefix` to the raylet's Python commands, and omit the processes that a
    private instance does not use: the autoscaler, log monitor, dashboard and dashboard agent.

    `idle_command` replaces that agent.
    """
    options = _RAYLET_OVERRIDES | {
        "--dashboard_agent_command": subprocess.list2cmdline(idle_command)
    }
    start_process = services.start_ray_process

    def rewrite_argument(argument: str) -> str:
        option, _, value = argument.partition("=")
        if option in _FORKED_COMMAND_OPTIONS:
            return f"{option}={subprocess.list2cmdline(command_prefix)} {value}"
        return argument

    def start_rewritten_process(command: list[str], process_type: str, **kwargs: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_RAYLET:  # an option's last value applies
            overrides = [f"{option}={value}" for option, value in options.items()]
            command = [*map(rewrite_argument, command), *overrides]
        return start_process(command, process_type, **kwargs)

    omitted = ("start_monitor", "start_log_monitor", "start_api_server")
    with (
        patch.object(services, "start_ray_process", start_rewritten_process),
        patch.object(utils, "get_dashboard_dependency_error", lambda: None),  # 0.3 s of imports
        patch.multiple(node.Node, **dict.fromkeys(omitted, lambda *_, **__: None)),  # type: ignore[call-overload]
    ):
        yield


def run_forked_command(command: Sequence[str]) -> None:
    """Run one of the raylet's Python commands in this process, which has imported Ray already."""
    utils.set_kill_on_parent_death_linux()
    scripts = [argument for argument in command if argument.endswith(".py")]
    arguments = list(command[command.index(scripts[0]) :])
    if scripts[0].endswith("setup_worker.py"):  # it applies the runtime environment, then execs
        from ray._private.workers.setup_worker import parser

        options, worker_arguments = parser.parse_known_args(arguments[1:])
        context = RuntimeEnvContext.deserialize(options.serialized_runtime_env_context or "{}")
        if context.command_prefix or context.container or context.py_executable != sys.executable:
            os.execv(command[0], list(command))
        utils.update_envs(context.env_vars)
        arguments = worker_arguments[worker_arguments.index(scripts[1]) :]
    ray._config.initialize(b"")  # rereads the variables that the raylet set, such as the job ID
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


@contextmanager
def restrict_tune() -> Iterator[None]:
    """Stop Tune from copying AWS keys into actors' runtime environments, which Ray's API shows,
    and from importing MLflow and other trackers for its usage statistics, which takes a second."""
    from ray.air._internal import usage
    from ray.tune.execution import class_cache

    names = {name for name in class_cache.ENV_VARS_TO_PROPAGATE if not name.startswith("AWS_")}
    with (
        patch.object(class_cache, "ENV_VARS_TO_PROPAGATE", names),
        patch.object(usage, "tag_callbacks", lambda callbacks: False),
    ):
        yield


def get_value(key: str) -> bytes | None:
    return internal_kv._internal_kv_get(key)


def put_value(key: str, value: bytes) -> None:
    internal_kv._internal_kv_put(key, value)


def delete_values(prefix: str) -> None:
    internal_kv._internal_kv_del(prefix, del_by_prefix=True)


def get_trial_actor(trial: Any) -> Any:
    return trial.temporary_state.ray_actor


def get_actor_id(actor: Any) -> str:
    return actor._actor_id.hex()


def kill_trial_actors(tune_controller: Any) -> None:
    """Kill Tune's actors. It would wait 15 s for those that are starting or inside an epoch."""
    manager = tune_controller._tune_controller._actor_manager
    for actor, _ in manager._live_actors_to_ray_actors_resources.values():
        ray.kill(actor)


@contextmanager
def redirect_worker_errors(write: Callable[[list[str]], None]) -> Iterator[None]:
    """Pass worker deaths to `write`. Ray prints them to stdout, which corrupts JSON output."""
    with patch.object(worker, "print_to_stdstream", lambda data, *_, **__: write(data["lines"])):
        yield


def drop_finished_trials(tune_controller: Any) -> None:
    """Drop finished trials, which Tune retains for its final analysis and scans at every step.

    They are in the record, and would only increase the driver's memory use and step time.
    """
    controller = tune_controller._tune_controller
    finished = controller._stopped_trials
    if len(finished) < _MAX_FINISHED_TRIALS:
        return
    controller._trials[:] = [trial for trial in controller._trials if trial not in finished]
    controller._trials_to_cache -= finished
    controller._live_trials -= finished
    finished.clear()
