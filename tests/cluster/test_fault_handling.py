"""Stall detection, durable reporting, and hostile text from a task. No test starts Ray."""

import io
import json
import pickle
import signal
import threading
import time
from typing import ClassVar

import pytest

from tests.runners import build_blob_config, invoke_cli, resume_in_process, search_in_process
from tests.toys import Blobs
from tidetune.cli.rendering.console import log_line, progress_console
from tidetune.cluster.scheduling.stall_detector import StallDetector
from tidetune.core import messages
from tidetune.core.observer import Observer
from tidetune.core.utils.signals import handle_stop_signals
from tidetune.storage.record.group_commit import GroupCommitter
from tidetune.storage.record.repository import RecordRepository

HOSTILE_TEXT = "mar\udce9e \0 [/bold] \x1b]0;title\x07 \x9b2J"


class UnprintableError(Exception):
    def __str__(self):
        raise SystemExit


ERRORS = [
    ValueError(HOSTILE_TEXT),
    ValueError("x" * 10**7),
    UnprintableError(),
    ValueError(threading.Lock()),
    KeyboardInterrupt(),
    GeneratorExit(),
    BaseExceptionGroup(HOSTILE_TEXT, [SystemExit(HOSTILE_TEXT)]),
]


class HostileBlobs(Blobs):
    settings: ClassVar = Blobs.settings | {"error": {"default": -1, "min": -1}}

    def fit(self, outputs, rows, settings):
        if settings["error"] == len(ERRORS):
            return {"lock": threading.Lock()}
        if settings["error"] >= 0:
            raise ERRORS[settings["error"]]
        return {HOSTILE_TEXT: HOSTILE_TEXT}

    def details(self, outputs, rows, fitted):
        return {HOSTILE_TEXT: [HOSTILE_TEXT, b"\xff"]}


@pytest.mark.parametrize("index", range(len(ERRORS) + 1))
def test_task_text_fails_only_its_trial(blobs, tmp_path, index):
    def transfer_result(attempt, result):
        return pickle.loads(pickle.dumps(result))

    overrides = {"space": {"error": [-1, index]}, "sampler": "grid", "budget": {"epochs": 1}}
    content = build_blob_config(blobs, model=f"{__name__}:HostileBlobs", **overrides)
    baseline, failed = search_in_process(
        content, blobs, tmp_path, intercept=transfer_result
    ).trials()
    assert (baseline["state"], failed["state"]) == ("completed", "failed")
    assert failed["error"].isprintable()
    assert len(failed["error"]) < 2100
    for command in (["trials"], ["trials", "--csv"], ["trials", "--json"], ["best", "--json"]):
        result = invoke_cli(*command, "toy", "--store", tmp_path)
        assert result.code == 0
        assert b"\x1b" not in result.out.encode()
    json.dumps(result.json, ensure_ascii=False).encode()


def test_console_escapes_control_characters(monkeypatch):
    monkeypatch.setattr(progress_console, "_file", io.StringIO())
    log_line(HOSTILE_TEXT)
    assert (
        progress_console.file.getvalue()
        == r"mar\udce9e \x00 [/bold] \x1b]0;title\x07 \x9b2J" + "\n"
    )


def simulate_run(detector, run, step_seconds, duration=100_000):
    """Return the time and cause of the failure of a run that progresses every `step_seconds`."""
    for second in range(duration):
        heartbeat = messages.Heartbeat(second // step_seconds, "")
        if failure := detector.check_run("run", run, heartbeat, 1, second):
            return second, failure.cause
    return None


@pytest.mark.parametrize(
    ("timeout", "run", "step_seconds", "expected"),
    [
        (None, messages.TrialSpec(1, {}, 0), 1700, None),
        (None, messages.TrialSpec(1, {}, 0), 10**6, (1800, "timeout")),
        (60, messages.HoldoutSpec((0,)), 10**6, (60, "timeout")),
        (60, messages.ConfirmationSpec(1, {}, 0, 0), 59, None),
        (None, messages.TrialSpec(1, {}, 0, deadline=100), 10, None),
        (None, messages.TrialSpec(1, {}, 0, deadline=100), 10**6, (110, "deadline")),
        (None, messages.TrialSpec(0, {}, 0, deadline=100, is_baseline=True), 600, None),
    ],
)
def test_only_a_stall_ends_a_run(timeout, run, step_seconds, expected):
    assert simulate_run(StallDetector(timeout), run, step_seconds) == expected


def test_default_timeout_grows_with_measured_steps():
    detector, run = StallDetector(None), messages.TrialSpec(1, {}, 0)
    assert simulate_run(detector, run, 1000, duration=1001) is None
    assert simulate_run(detector, run, 9000) is None


def test_trial_killed_at_the_deadline_is_resumable(blobs, tmp_path):
    def kill_trial(attempt, result):
        is_killed = isinstance(result, messages.TrialResult) and attempt.run.number == 1
        return messages.Failure("deadline", "") if is_killed else result

    content = build_blob_config(blobs, budget={"trials": 2, "epochs": 2}, save_every=0)
    trials = search_in_process(content, blobs, tmp_path, intercept=kill_trial).trials()
    assert (trials[1]["state"], trials[1]["epochs"]) == ("interrupted", 1)
    assert resume_in_process("toy", blobs, tmp_path).trials()[1]["state"] == "completed"


def test_trial_is_recorded_before_it_is_reported(blobs, tmp_path):
    reported = []

    class ReadingObserver(Observer):
        def trial_ended(self, row):
            recorded = RecordRepository(tmp_path).open("toy").get_trials()[row.number]
            reported.append((recorded.state, bool(recorded.checkpoint), threading.get_ident()))

    content = build_blob_config(blobs, budget={"trials": 3, "epochs": 1})
    search_in_process(content, blobs, tmp_path, observer=ReadingObserver())
    assert reported == [("completed", True, threading.get_ident())] * 3


def test_commits_are_grouped():
    events = []

    def publish():
        time.sleep(0.05)
        events.append("published")

    committer = GroupCommitter(publish)
    for _ in range(100):
        committer.request_commit(lambda: events.append("durable"))
    committer.close()
    while committer.is_busy:
        time.sleep(0.01)
    assert (events[0], events.count("durable")) == ("published", 100)
    assert events.count("published") <= 3


def test_only_a_repeated_sigint_interrupts_a_stop():
    requests = []
    with handle_stop_signals(lambda: requests.append(None)):
        for signum in (signal.SIGTERM, signal.SIGTERM, signal.SIGHUP):
            signal.raise_signal(signum)
        assert len(requests) == 1
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
