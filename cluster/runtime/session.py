"""Connects to the Ray cluster at RAY_ADDRESS, or starts a local instance on loopback."""

import logging
import os
import secrets
import signal
import site
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path

from tidetune.cluster.runtime import process_reaper
from tidetune.cluster.runtime.forking.launcher import IDLE_COMMAND, ForkServer, launch_fork_server
from tidetune.core.utils.locked_directories import remove_stale_trial_directories
from tidetune.core.utils.signals import STOP_SIGNALS

# Ray reads these when it is imported.
LOCAL_ENV_VARS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",  # at the default of 15, any other busy process starves the trials
}

_fork_server: ContextVar[ForkServer | None] = ContextVar("fork_server", default=None)

log = logging.getLogger(__name__)


@contextmanager
def override_environment(values: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def create_temporary_home() -> Iterator[dict[str, str]]:
    """Yield environment variables that give Ray's processes a temporary HOME.

    Even with usage stats disabled, Ray queries cloud metadata endpoints unless its home directory
    contains ray_bootstrap_config.yaml.
    """
    with tempfile.TemporaryDirectory(prefix="tidetune-home-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield {"HOME": home, "PYTHONUSERBASE": site.getuserbase()}


@contextmanager
def open_fork_server() -> Iterator[ForkServer | None]:
    """Start importing for the workers of a local Ray instance. Reentrant, so enter it early.

    Yield None if a cluster starts the workers, and outside Linux, where forking is unsafe.
    """
    is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    if (
        _fork_server.get()
        or is_connected
        or os.environ.get("RAY_ADDRESS")
        or sys.platform != "linux"
    ):
        yield _fork_server.get()
        return
    with launch_fork_server(LOCAL_ENV_VARS) as server, _fork_server.set(server):
        yield server


@contextmanager
def open_ray_session(fork_server: ForkServer | None = None) -> Iterator[Path]:
    """Yield the path of Ray's log file. An existing Ray connection is left open on exit.

    Without `fork_server`, a local instance has all of Ray's usual processes.
    """
    with ExitStack() as stack:
        local = not os.environ.get("RAY_ADDRESS")
        if local:
            stack.enter_context(override_environment(LOCAL_ENV_VARS))
        import ray

        from tidetune.cluster.runtime import ray_internals

        descriptor, log_path = tempfile.mkstemp(prefix="tidetune-", suffix=".log")
        os.close(descriptor)
        stack.enter_context(_redirect_logs(Path(log_path)))
        stack.enter_context(ray_internals.redirect_worker_errors(partial(log.info, "%s")))
        stack.callback(remove_stale_trial_directories)  # runs after the workers are killed
        if not ray.is_initialized():
            if local:
                register_process = stack.enter_context(process_reaper.start_reaper())
                stack.enter_context(ray_internals.block_stop_signals(register_process))
                if fork_server:
                    register_process(fork_server.process.pid)
                    stack.enter_context(
                        ray_internals.minimize_local_processes(
                            fork_server.command_prefix, IDLE_COMMAND
                        )
                    )
            stack.callback(ray.shutdown)
            stack.enter_context(ray_internals.preserve_sigterm_handler())
            if local:
                ray_internals.bind_to_loopback()
                _start_local_ray(stack)
            else:
                ray.init(log_to_driver=False, configure_logging=False)
        log.info("Worker logs are in %s", ray_internals.get_log_directory())
        yield Path(log_path)


def _start_local_ray(stack: ExitStack) -> None:
    import ray

    # Loopback is reachable by other local users. Ray caches the first token that it reads.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    runtime_env = {"env_vars": {"HOME": str(Path.home())}}
    # Prestarted workers would lack `env_vars`, and so would never be used.
    with override_environment(
        stack.enter_context(create_temporary_home()) | {"RAY_enable_worker_prestart": "0"}
    ):
        ray.init(
            address="local",
            include_dashboard=False,
            log_to_driver=False,
            configure_logging=False,
            runtime_env=runtime_env,
        )


def configure_worker_signals() -> None:
    """Replace Ray's SIGTERM handler, whose SystemExit would be recorded as the task's failure.

    A local worker outlives a stop signal, to send its state to the driver. It handles the signals
    instead of blocking them, because the task's subprocesses would inherit the mask.
    """
    if signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, []):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        return
    for signum in STOP_SIGNALS:
        signal.signal(signum, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


@contextmanager
def _redirect_logs(path: Path) -> Iterator[None]:
    import ray.tune  # noqa: F401 (it configures its logger on import, which would undo this)

    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(message)s"))
    own_logger = logging.getLogger("tidetune")
    own_logger.setLevel(logging.INFO)
    own_logger.addHandler(handler)
    ray_loggers = [logging.getLogger(name) for name in ("ray", "ray.tune", "ray.train")]
    previous = [(logger.handlers, logger.propagate) for logger in ray_loggers]
    for logger in ray_loggers:
        logger.handlers, logger.propagate = [handler], False
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"ray\b")
            yield
    finally:
        for logger, (handlers, propagate) in zip(ray_loggers, previous, strict=True):
            logger.handlers, logger.propagate = handlers, propagate
        own_logger.removeHandler(handler)
        handler.close()
