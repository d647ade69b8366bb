"""A real multi-node Ray cluster on loopback, managed by a subprocess.

The subprocess reads commands from stdin, so the test process never connects to Ray.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.servers import find_free_port

ROOT = Path(__file__).parents[1]


class Cluster:
    def __init__(self, environment=None, head_cpus=0):
        from tidetune.cluster.runtime.session import LOCAL_ENV_VARS

        self.token, port = secrets.token_hex(32), find_free_port()
        self.address = f"http://127.0.0.1:{port}"
        # In Ray's default temporary directory, a bare `ray.init()` would join this cluster.
        self.directory = Path(tempfile.mkdtemp(prefix="ray-"))
        variables = {"RAY_AUTH_TOKEN": self.token, "RAY_TMPDIR": str(self.directory)}
        self.environment = LOCAL_ENV_VARS | variables
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.clusters"],
            cwd=ROOT,
            env=os.environ | self.environment | (environment or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._descendants = set()
        self.head = self.add_node(num_cpus=head_cpus, include_dashboard=True, dashboard_port=port)

    def add_node(self, **options):
        return self._send_command(
            "add", options | {"dashboard_agent_listen_port": find_free_port()}
        )

    def kill_node(self, node):
        """Simulate a power failure: kill all of the processes of `node` at once."""
        roots = [psutil.Process(pid) for pid in node["pids"] if psutil.pid_exists(pid)]
        self._kill_processes(
            [*roots, *(p for root in roots for p in root.children(recursive=True))]
        )

    def query_state(self, query):
        """`query` is "free" (available resources), "actors" (live ones) or "all actors"."""
        return self._send_command(query, {})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        process = psutil.Process(self._process.pid)
        self._kill_processes([process, *process.children(recursive=True), *self._descendants])
        self._process.communicate()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _send_command(self, command, options):
        print(json.dumps([command, options]), file=self._process.stdin, flush=True)
        response = json.loads(self._process.stdout.readline())
        self._descendants.update(psutil.Process(self._process.pid).children(recursive=True))
        return response

    @staticmethod
    def _kill_processes(processes):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _serve_commands():
    import ray
    from ray.cluster_utils import Cluster as RayCluster

    from tidetune.cluster.runtime.session import create_temporary_home, override_environment

    responses, sys.stdout = os.fdopen(os.dup(1), "w"), sys.stderr
    os.dup2(2, 1)
    cache = {"HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))}
    with create_temporary_home() as home, override_environment(home | cache):
        cluster = RayCluster()
        for line in sys.stdin:
            command, options = json.loads(line)
            if command == "add":
                node = cluster.add_node(**{"object_store_memory": 300 * 2**20} | options)
                pids = [info.process.pid for infos in node.all_processes.values() for info in infos]
                response = {"id": node.node_id, "pids": pids, "gcs": cluster.address}
            else:
                if not ray.is_initialized():
                    ray.init(cluster.address, log_to_driver=False, logging_level="ERROR")
                response = (
                    ray.available_resources() if command == "free" else _list_actors(ray, command)
                )
            print(json.dumps(response), file=responses, flush=True)


def _list_actors(ray, query):
    return [
        {"kind": actor["ActorClassName"], "pid": actor["Pid"], "node": actor["Address"]["NodeID"]}
        for actor in ray._private.state.actors().values()
        if actor["State"] == "ALIVE" or query == "all actors"
    ]


if __name__ == "__main__":
    _serve_commands()
