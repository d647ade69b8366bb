"""The driver's handle on a fork server. Imports neither torch nor Ray."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tidetune.core.utils.signals import STOP_SIGNALS

IDLE_COMMAND = (sys.executable, "-I", "-S", str(Path(__file__).with_name("idle_agent.py")))
_SERVER_SCRIPT = f"""
import json, sys
sys.path[:] = json.loads(sys.argv[2])
from {__package__}.server import serve_requests
serve_requests(int(sys.argv[1]))
"""
_IMPORT_ENV_VARS = {
    "OMP_NUM_THREADS": "1",  # BLAS would start a thread per core. Workers raise their own limit.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # `is_available` would break CUDA in forked processes
}


@dataclass(frozen=True)
class ForkServer:
    process: subprocess.Popen[bytes]
    socket_path: str

    @property
    def command_prefix(self) -> list[str]:
        """Prepend this to a Python command to run it in a forked process."""
        client = Path(__file__).with_name("client.py")
        return [sys.executable, "-I", "-S", str(client), self.socket_path]

    def preload_modules(self, names: Iterable[str]) -> None:
        """Return at once. Processes that are forked later have imported `names`."""
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):
            self.process.stdin.write(" ".join(names).encode() + b"\n")


@contextmanager
def launch_fork_server(environment: Mapping[str, str]) -> Iterator[ForkServer]:
    """The server and its forked processes are killed on exit. `environment` adds variables."""
    # Only this user can enter the directory, and so connect.
    with tempfile.TemporaryDirectory(prefix="tidetune-") as directory:
        socket_path = os.path.join(directory, "fork")
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(socket_path)
            listener.listen(socket.SOMAXCONN)
            search_path = json.dumps(list(map(str, sys.path)))
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVER_SCRIPT, str(listener.fileno()), search_path],
                env={**_IMPORT_ENV_VARS, **os.environ, **environment},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                pass_fds=[listener.fileno()],
                preexec_fn=_block_stop_signals,
            )
        with process:
            try:
                yield ForkServer(process, socket_path)
            finally:
                process.kill()


def _block_stop_signals() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
