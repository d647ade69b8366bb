"""A user's working directory, bucket and database, with assertions on search invariants."""

import http.client
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.runners import ROOT, build_blob_config, invoke_cli, run_cli, start_cli, write_search_file
from tests.servers import wait_until
from tests.toys import write_blobs
from tidetune.core.rows import TERMINAL_STATES
from tidetune.storage.checkpoints import open_checkpoint
from tidetune.storage.stores import open_store


class UserEnvironment:
    def __init__(self, directory, bucket, database):
        self.directory, self.bucket = directory, bucket
        self.dataset = write_blobs(f"{bucket}/data", groups=400)
        self.store = f"{bucket}/runs"
        self.storage_args = ("--store", self.store, "--db", database)
        self.environment = {}
        # A custom task module, which the cluster can import only from the uploaded code bundle.
        (directory / "own_toys.py").write_text((ROOT / "tests/toys.py").read_text())
        (directory / "own_task.py").write_text("from own_toys import Blobs, CountedBlobs, Wide\n")

    def use_cluster(self, cluster):
        self.address, self.environment = cluster.address, {"RAY_AUTH_TOKEN": cluster.token}

    def write_config(self, pause=0.0, **overrides):
        content = build_blob_config(self.dataset, model="own_task:Blobs") | overrides
        content["space"] = content["space"] | {"pause": pause}
        return write_search_file(self.directory / "search.yaml", content)

    def start_cli(self, *arguments, **options):
        return start_cli(
            *arguments,
            *self.storage_args,
            cwd=self.directory,
            environment=self.environment,
            **options,
        )

    def run_cli(self, *arguments):
        return run_cli(
            *arguments, *self.storage_args, cwd=self.directory, environment=self.environment
        )

    def submit_search(self, *options, **overrides):
        return self.run_cli(
            "submit", self.write_config(**overrides), "--address", self.address, *options
        )

    def get_trials(self, name="toy"):
        result = invoke_cli("trials", name, "--json", *self.storage_args)
        return result.json if result.code == 0 else []

    def get_finished_trials(self):
        return [trial for trial in self.get_trials() if trial["state"] in TERMINAL_STATES]

    def get_state(self):
        return invoke_cli("status", "toy", "--json", *self.storage_args).json["state"]

    def wait_for_trials(self, count):
        wait_until(
            lambda: len(self.get_finished_trials()) >= count, 180, f"{count} finished trials"
        )

    def wait_for_search(self):
        wait_until(lambda: self.get_state() not in ("pending", "running"), 300, "search completion")

    def check_listed_checkpoints(self):
        uris = [trial["checkpoint"] for trial in self.get_trials() if trial["checkpoint"]]
        assert all(dict(open_checkpoint(uri)[1]) for uri in uris)
        return uris

    def assert_complete(self, budget):
        """Assert exactly `budget` unique trials, no failures, and no orphaned checkpoints."""
        trials = self.get_trials()
        assert self.get_state() == "succeeded"
        assert [trial["number"] for trial in trials] == list(range(budget))
        assert {trial["state"] for trial in trials} <= {"completed", "pruned"}
        assert len({str(trial["params"]) for trial in trials}) == budget
        blobs = [key for key in open_store(self.store).list_sizes() if key.count("/") != 2]
        assert len(blobs) == 2 * len(self.check_listed_checkpoints()) > 0


class FlakyProxy(ThreadingHTTPServer):
    """An S3 proxy that injects 503s. Half of them occur after the request has taken effect."""

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.upstream_port, self.url = port, f"http://127.0.0.1:{self.server_port}"
        self.failure_rate, self.failure_count, self.rng = 0.0, 0, random.Random(0)
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def forward_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        draw = self.server.rng.random()
        if draw >= self.server.failure_rate / 2:
            connection = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            status, headers, body = response.status, response.getheaders(), response.read()
            connection.close()
        if draw < self.server.failure_rate:
            self.server.failure_count += 1
            status, headers, body = 503, [], b""
        self.send_response(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_DELETE = forward_request

    def log_message(self, *_):
        pass
