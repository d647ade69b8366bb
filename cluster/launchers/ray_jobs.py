"""A client for Ray's Jobs API.

Ray's `JobSubmissionClient` takes a second to import, has no timeouts, and lets RAY_ADDRESS override
its `address` argument.
"""

import hashlib
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests

from tidetune.cluster.runtime.resources import Node
from tidetune.core.errors import InputError, StorageError, UnavailableError

TERMINAL_STATUSES = ("SUCCEEDED", "FAILED", "STOPPED")
STOP_TIMEOUT_SECONDS = 20
_TIMEOUTS = (4, 30)

# Ray's Python environment may not be on the head's PATH. Read the interpreter path from the command
# line of the raylet, the job's grandparent process, if /proc is available.
_FIND_PYTHON = (
    r"raylet=$(sed -n 's/^PPid:[[:space:]]*//p' /proc/$PPID/status); "
    r"ray_python=$(tr '\0' '\n' </proc/$raylet/cmdline"
    r" | sed -n 's/^--python_worker_command=\([^ ]*\).*/\1/p')"
)


def _read_token() -> str | None:
    """Read the token from the same variables and file as Ray's CLI."""
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    token = os.environ.get("RAY_AUTH_TOKEN") or (path.read_text() if path.is_file() else "")
    if not re.fullmatch(r"[!-~]*", token.strip()):
        raise InputError("Ray's token contains invalid characters. Check RAY_AUTH_TOKEN.")
    return token.strip() or None


class JobsApi:
    def __init__(self, address: str) -> None:
        parts = urlsplit(address if "://" in address else f"http://{address}")
        if parts.scheme not in ("http", "https") or "@" in parts.netloc or not parts.netloc:
            raise InputError(
                "The address must be a Ray cluster's Jobs API, as in http://HOST:8265, with no "
                "password in it. The token goes in RAY_AUTH_TOKEN."
            )
        self.address = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"

    def get_ray_version(self) -> str:
        response = self._send_request("GET", "/api/version", timeout=(4, 4))
        if not response or "ray_version" not in response:
            raise InputError(f"{self.address} is not Ray's Jobs API. Its usual port is 8265.")
        return response["ray_version"]

    def list_nodes(self) -> list[Node]:
        nodes = self._send_request("GET", "/api/v0/nodes?limit=10000")["data"]["result"]["result"]
        return [node["resources_total"] for node in nodes if node["state"] == "ALIVE"]

    def is_fixed_size(self) -> bool:
        """Whether the cluster provably has no autoscaler: each node then has its own node type."""
        status = self._send_request("GET", "/api/cluster_status")["data"].get("clusterStatus") or {}
        autoscaler = status.get("autoscalerReport") or {}
        node_types = [*(autoscaler.get("activeNodes") or ()), *(autoscaler.get("idleNodes") or ())]
        return bool(node_types) and all(
            re.fullmatch("(?i)node_?[0-9a-f]{56}", name) for name in node_types
        )

    def submit_job(self, job_id: str, arguments: Sequence[str], bundle: bytes) -> None:
        """Run Python with `arguments`, and the zip file `bundle` on every node's import path.

        `arguments` must contain no secrets: anyone who can list jobs can read them.
        """
        package = f"_ray_pkg_{hashlib.sha256(bundle).hexdigest()[:32]}.zip"
        self._send_request("PUT", f"/api/packages/gcs/{package}", data=bundle)
        command = f'{_FIND_PYTHON}; exec "${{ray_python:-python}}" {shlex.join(arguments)}'
        variables = {"PYTHONUNBUFFERED": "1", "RAY_JOB_STOP_WAIT_TIME_S": str(STOP_TIMEOUT_SECONDS)}
        # Not `working_dir`: each node re-extracts that, even while it is in use on a shared disk.
        environment = {"py_modules": [f"gcs://{package}"], "env_vars": variables}
        request = {"submission_id": job_id, "entrypoint": command, "runtime_env": environment}
        self._send_request("POST", "/api/jobs/", json=request)

    def get_job(self, job_id: str) -> dict[str, Any] | None:
        """Return `status`, `message` and `driver_exit_code`, or None if `job_id` is unknown."""
        return self._send_request("GET", f"/api/jobs/{job_id}")

    def is_active(self, job_id: str) -> bool:
        info = self.get_job(job_id)
        return info is not None and info["status"] not in TERMINAL_STATUSES

    def get_logs(self, job_id: str) -> str:
        return (self._send_request("GET", f"/api/jobs/{job_id}/logs") or {}).get("logs", "")

    def stop_job(self, job_id: str) -> None:
        self._send_request("POST", f"/api/jobs/{job_id}/stop")

    def _send_request(self, method: str, path: str, **options: Any) -> Any:
        token = _read_token()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        options.setdefault("timeout", _TIMEOUTS)
        try:
            response = requests.request(method, self.address + path, headers=headers, **options)
        except requests.RequestException as error:
            raise UnavailableError(
                f"Cannot reach the Ray cluster at {self.address} ({type(error).__name__}). "
                "Check the address, that the cluster is up, and any tunnel to it."
            ) from None
        if response.status_code in (401, 403):
            problem = "rejected the token" if token else "requires a token"
            raise InputError(
                f"The Ray cluster at {self.address} {problem}. Set RAY_AUTH_TOKEN to what "
                "`ray get-auth-token` prints on its head node."
            )
        if response.status_code >= 400 and response.status_code != 404:
            error_class = UnavailableError if response.status_code >= 500 else StorageError
            raise error_class(
                f"Ray at {self.address} returned {response.status_code}: {response.text[-300:]}"
            )
        is_json = response.ok and "json" in response.headers.get("Content-Type", "")
        return response.json() if is_json else None
