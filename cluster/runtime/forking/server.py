"""The fork server's process. It imports libraries, and never a user's module: one that starts a
thread or queries CUDA on import would break every forked process."""

import gc
import importlib
import marshal
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from typing import NoReturn

_BASE_MODULES = ("tidetune.cluster.runtime.trainable", "tidetune.cluster.runtime.shard_actors")


def serve_requests(listener_descriptor: int) -> None:
    """Import the modules named on stdin, and fork for each client, until stdin is closed."""
    gc.disable()  # imports create almost no garbage
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Ray would consider a zombie worker alive
    _import_modules(_BASE_MODULES)
    with (
        socket.socket(fileno=listener_descriptor) as listener,
        open(0, "rb", 0, closefd=False) as stdin,
    ):
        while True:
            if stdin.fileno() in select.select([stdin.fileno(), listener_descriptor], [], [])[0]:
                if not (line := stdin.readline()):
                    os._exit(0)
                _import_modules(line.decode().split())
                continue
            with listener.accept()[0] as connection:
                gc.freeze()  # a collection in the child would copy every shared page
                if os.fork() == 0:
                    listener.close()
                    _run_child(connection)


def _import_modules(names: Iterable[str]) -> None:
    for name in names:
        with suppress(Exception):  # the worker that needs the module reports the error
            importlib.import_module(name)


def _run_child(connection: socket.socket) -> NoReturn:
    exit_code = 1
    try:
        import numpy as np

        from tidetune.cluster.runtime import ray_internals

        os.setpgid(0, 0)  # Ray kills a worker's process group when the worker exits
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for target, descriptor in enumerate(socket.recv_fds(connection, 1, 3)[1]):
            os.dup2(descriptor, target)
            os.close(descriptor)
        with connection.makefile("rb") as request:
            command, environment, directory = marshal.loads(request.read())
        os.chdir(directory)
        os.environ.clear()
        os.environ.update(environment)
        np.random.seed()  # unlike `random`, NumPy does not reseed after a fork
        gc.enable()
        ray_internals.run_forked_command(command)
        exit_code = 0
    except SystemExit as error:
        exit_code = int(bool(error.code))
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(exit_code)
