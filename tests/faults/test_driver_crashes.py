"""SIGKILL of a driver whose record is in S3. The drivers are forked, and run without Ray."""

import multiprocessing
import os
import random
import signal
import time
from contextlib import suppress

import pytest

from tests.runners import build_blob_config, resume_in_process, search_in_process
from tidetune.core.observer import Observer
from tidetune.core.rows import TERMINAL_STATES
from tidetune.storage.checkpoints import read_checkpoint
from tidetune.storage.record.repository import RecordRepository

pytestmark = pytest.mark.faults

KILL_COUNT = 20


class PipeObserver(Observer):
    """Sends every trial that `trial_ended` or the live table would show as finished."""

    def __init__(self, connection):
        self.connection = connection

    def searching(self, search, trials):
        self.trials, self.initial_count = trials, sum(row.is_finished for row in trials.values())

    def trial_ended(self, row):
        finished = [row, *(other for other in self.trials.values() if other.is_finished)]
        self.connection.send({other.number: (other.state, other.score) for other in finished})


def run_driver(environment, dataset, bucket, is_resumed, connection):
    os.environ.update(environment)
    options = {"slots": 3, "observer": PipeObserver(connection)}
    if is_resumed:
        resume_in_process("toy", dataset, bucket, **options)
        return
    content = build_blob_config(dataset, budget={"trials": 1000, "epochs": 3}, sampler="random")
    content["space"]["fault"] = ["none", "nan", "raise"]
    search_in_process(content, dataset, bucket, **options)


def test_sigkill_loses_no_reported_trial(blobs, bucket, minio):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [__name__, "tidetune.training.task_backend", "tidetune.storage.s3", "torch._dynamo"]
    )
    rng, reported = random.Random(0), {}
    for index in range(KILL_COUNT):
        reader, writer = context.Pipe(duplex=False)
        arguments = minio.get_environment(), blobs, bucket, index > 0, writer
        driver = context.Process(target=run_driver, args=arguments)
        driver.start()
        writer.close()
        try:
            for _ in range(rng.randint(1, 5)):
                reported |= reader.recv()
            time.sleep(rng.choice([0, rng.uniform(0, 0.3)]))
        finally:
            driver.kill()
            driver.join()
        assert driver.exitcode == -signal.SIGKILL
        with suppress(EOFError):
            while True:
                reported |= reader.recv()
        rows = RecordRepository(bucket).open("toy").get_trials()
        recorded = {row.number: (row.state, row.score) for row in rows}
        assert {number: recorded.get(number) for number in reported} == reported
        for uri in filter(None, (row.checkpoint for row in rows)):
            read_checkpoint(uri)
    assert {state for state, _ in reported.values()} == set(TERMINAL_STATES)
    print(f"{KILL_COUNT} kills, {len(reported)} trials reported finished, none lost")
