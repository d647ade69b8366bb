"""Test helpers that run searches and CLI commands."""

import io
import json
import os
import subprocess
import sys
import time
from collections.abc import Generator
from contextlib import closing, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from tidetune.api.config_loader import load_config, load_recorded_config
from tidetune.api.results import Results
from tidetune.cluster.scheduling.lease import acquire_lease
from tidetune.cluster.scheduling.search_controller import SearchController
from tidetune.core.observer import Observer
from tidetune.storage.record.repository import RecordRepository
from tidetune.training.run_context import RunContext
from tidetune.training.shard_cache import ShardCache

ROOT = Path(__file__).parents[1]
TIDETUNE = Path(sys.executable).with_name("tidetune")


class SimulatedCrash(BaseException):
    pass


def build_blob_config(dataset, **overrides):
    """Return the content of a search file for the `Blobs` task."""
    space = {"width": {"int": [2, 32]}, "lr": {"log": [1e-3, 1e-1]}}
    base = {"name": "toy", "model": "tests.toys:Blobs", "data": dataset.uri, "space": space}
    return base | {"budget": {"trials": 8}, "confirm": False} | overrides


def write_search_file(path, content):
    path.write_text(json.dumps(content))  # JSON is YAML
    return path


def create_worker(context):
    from tidetune.training.trial_runner import Worker

    if context.config.is_function:
        return Worker(context, None)
    return Worker(context, ShardCache(context.create_task(), context.dataset))


def commit_state(checkpoints, trial, state):
    upload = checkpoints.create_upload(trial)
    checkpoints.upload_state(upload, state)
    checkpoints.commit_state(upload)


def search_in_process(content, dataset, store, db=None, **options):
    """Run a complete search in this process, without Ray."""
    records = RecordRepository(store, db)
    config = load_config(content, records)
    records.create(config.to_row(records.store.uri))
    return run_recorded_config(config, dataset, records, **options)


def resume_in_process(name, dataset, store, db=None, trials=None, **options):
    records = RecordRepository(store, db)
    return run_recorded_config(
        load_recorded_config(records.open(name).get_search(), trials), dataset, records, **options
    )


def run_recorded_config(
    config,
    dataset,
    records,
    worker=create_worker,
    slots=1,
    intercept=lambda _, result: result,
    observer=None,
):
    """`intercept` receives each result before the controller, and may replace it or raise."""
    with acquire_lease(records, config.name, **config.get_resume_columns()) as lease:
        context = RunContext(config, dataset, records.store)
        lease.record.write(
            data=context.fingerprint and dataset.uri, fingerprint=context.fingerprint
        )
        with (
            closing(SearchController(context, lease.record, observer or Observer())) as controller,
            closing(worker(context)) as open_worker,
        ):
            run_controller(controller, open_worker, slots, intercept)
    return Results(records, config.name)


def run_controller(controller, worker, slots=1, intercept=lambda _, result: result):
    running = {}
    while not controller.finished:
        while len(running) < slots and (attempt := controller.get_next_attempt()):
            running[attempt] = worker.execute_run(attempt.run)
        for attempt, results in list(running.items()):
            if not controller.on_result(attempt, intercept(attempt, next(results))):
                del running[attempt]
                if isinstance(results, Generator):  # unwinds a pruned function
                    results.close()
        controller.raise_if_failed()
        time.sleep(0 if running else 0.001)


@dataclass
class CliResult:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def expect_error(self, code=2):
        assert self.code == code, self.out + self.err
        assert "Traceback" not in self.err
        return self.err


def invoke_cli(*arguments):
    """Invoke a CLI command that does not need Ray, in this process."""
    from tidetune.cli.main import app

    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            app(list(map(str, arguments)), prog_name="tidetune")
        except SystemExit as exit_error:
            return CliResult(exit_error.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("a command always exits")


def start_cli(*arguments, cwd=ROOT, environment=None, **options):
    return subprocess.Popen(
        [TIDETUNE, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (environment or {}),
        text=True,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
    )


def wait_for_cli(process):
    out, err = process.communicate()
    return CliResult(process.returncode, out, err)


def run_cli(*arguments, **options):
    """Run the installed `tidetune` executable in a subprocess."""
    return wait_for_cli(start_cli(*arguments, **options))
