"""Real MinIO and PostgreSQL servers on loopback, installed from conda-forge without root."""

import asyncio
import functools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

# PostgreSQL cannot run as root, and `nobody` may lack access to root's directories.
AS_ROOT = os.geteuid() == 0
UNPRIVILEGED = {"user": "nobody", "extra_groups": []} if AS_ROOT else {}


@functools.cache
def install_servers():
    from filelock import FileLock

    prefix = Path(tempfile.gettempdir(), f"tidetune-test-servers-{os.geteuid()}")
    with FileLock(f"{prefix}.lock"):
        if not (prefix / "complete").exists():
            import rattler

            async def install_packages():
                packages = await rattler.solve(
                    ["conda-forge"],
                    ["minio-server", "postgresql"],
                    virtual_packages=rattler.VirtualPackage.detect(),
                )
                await rattler.install(packages, prefix, show_progress=False)

            asyncio.run(install_packages())
            (prefix / "complete").touch()
    return prefix / "bin"


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, timeout=60, description="the condition"):
    """Poll `condition` for up to `timeout` seconds, and return its first truthy result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s waiting for {description}"
        time.sleep(0.1)
    return result


class Server:
    stop_signal = signal.SIGKILL

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self.process = self.spawn_process()
        wait_until(self._is_ready, description=type(self).__name__)

    def stop(self):
        self.process.send_signal(self.stop_signal)
        self.process.wait()

    def _is_ready(self):
        assert self.process.poll() is None, f"{type(self).__name__} exited"
        try:
            self.ping()
        except Exception:
            return False
        return True


class Minio(Server):
    def __init__(self, directory):
        self.directory, self.port = directory, find_free_port()
        self.key, self.secret = "tidetune-tests", secrets.token_hex(16)
        self.url = f"http://127.0.0.1:{self.port}"

    def spawn_process(self):
        variables = {
            "MINIO_ROOT_USER": self.key,
            "MINIO_ROOT_PASSWORD": self.secret,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        address = f"127.0.0.1:{self.port}"
        command = [
            install_servers() / "minio",
            "server",
            self.directory,
            "--address",
            address,
            "--quiet",
        ]
        return subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL)

    def ping(self):
        socket.create_connection(("127.0.0.1", self.port)).close()
        self.create_client().list_buckets()

    def get_environment(self):
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
        }

    def create_client(self):
        import boto3

        return boto3.client(
            "s3",
            endpoint_url=self.url,
            aws_access_key_id=self.key,
            aws_secret_access_key=self.secret,
            region_name="us-east-1",
        )


class Postgres(Server):
    stop_signal = signal.SIGINT  # fast shutdown: does not wait for clients

    def __init__(self):
        self.port, self.password = find_free_port(), secrets.token_hex(16)
        self.directory = Path(tempfile.mkdtemp(prefix="tidetune-postgres-"))
        (self.directory / "password").write_text(self.password)
        if AS_ROOT:
            shutil.chown(self.directory, "nobody")
        options = ["-U", "owner", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8", "-N"]
        subprocess.run(
            [install_servers() / "initdb", "-D", "data", *options],
            cwd=self.directory,
            check=True,
            stdout=subprocess.DEVNULL,
            **UNPRIVILEGED,
        )

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory)

    def spawn_process(self):
        listen_options = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        return subprocess.Popen(
            [install_servers() / "postgres", "-D", "data", "-F", *listen_options],
            cwd=self.directory,
            stderr=subprocess.DEVNULL,
            **UNPRIVILEGED,
        )

    def get_url(self, database="postgres"):
        return f"postgresql://owner:{self.password}@127.0.0.1:{self.port}/{database}"

    def ping(self):
        self.execute_sql("SELECT 1")

    def execute_sql(self, statement):
        import psycopg

        with psycopg.connect(self.get_url(), autocommit=True) as connection:
            connection.execute(statement)

    def create_database(self):
        name = f"test_{uuid.uuid4().hex[:12]}"
        self.execute_sql(f"CREATE DATABASE {name}")
        return self.get_url(name)
