"""Workers upload checkpoints and resume state, and the driver commits them. No test starts Ray."""

import json
import pickle
import threading
from dataclasses import replace

import pytest

from tests.runners import (
    SimulatedCrash,
    build_blob_config,
    commit_state,
    create_worker,
    resume_in_process,
    search_in_process,
)
from tidetune.core import messages
from tidetune.core.errors import InputError, StorageError
from tidetune.storage.checkpoints import WEIGHTS_BLOB, CheckpointStore, read_checkpoint
from tidetune.storage.record.repository import RecordRepository
from tidetune.storage.stores import LocalStore, open_store
from tidetune.training.checkpoint_writer import CheckpointWriter


class HookedStore(LocalStore):
    def __init__(self, root, before_put):
        super().__init__(root)
        self.before_put = before_put

    def put(self, key, content, **options):
        self.before_put(key, content)
        super().put(key, content, **options)


def use_worker_store(store):
    return lambda context: create_worker(replace(context, store=store))


def list_blobs(root):
    return sorted(key for key in open_store(root).list_sizes() if key.count("/") > 2)


@pytest.fixture(params=["local", "s3"])
def store(request, tmp_path):
    return open_store(tmp_path if request.param == "local" else request.getfixturevalue("bucket"))


def test_under_one_megabyte_per_trial_passes_through_the_driver(blobs, tmp_path):
    driver_sizes, worker_sizes = [], []

    def create_counted_worker(context):
        get_blob, put_blob = context.store.get, context.store.put
        context.store.get = lambda key: count_bytes(get_blob(key))
        context.store.put = lambda key, content: put_blob(key, count_bytes(content))
        store = HookedStore(tmp_path, lambda _, content: worker_sizes.append(len(content)))
        return use_worker_store(store)(context)

    def count_bytes(content):
        driver_sizes.append(len(content))
        return content

    def transfer_result(attempt, result):
        return pickle.loads(count_bytes(pickle.dumps((attempt.run, result))))[1]

    overrides = {"space": {"width": 20_000, "lr": [0.01]}, "baseline": {"width": 20_000}}
    content = build_blob_config(blobs, budget={"trials": 1, "epochs": 2}, save_every=0, **overrides)
    results = search_in_process(
        content, blobs, tmp_path, worker=create_counted_worker, intercept=transfer_result
    )
    assert len(read_checkpoint(results.best()["checkpoint"])[1]) > 10**6
    assert (len(worker_sizes), min(worker_sizes) > 10**6) == (2, True)
    assert 0 < sum(driver_sizes) < 10**5


def test_late_state_of_a_pruned_trial_is_deleted(blobs, tmp_path):
    """Each state arrives only after the driver has received the result that announces it."""
    announced = threading.Semaphore(0)

    def release_upload(attempt, result):
        if isinstance(result, messages.EpochResult):
            assert not result.state.is_stored
            announced.release()
        return result

    store = HookedStore(tmp_path, lambda key, _: key.endswith("/state") and announced.acquire())
    content = build_blob_config(blobs, save_every=0, keep=1, budget={"trials": 6, "epochs": 4})
    content["stopping"] = {"after": 1}
    trials = search_in_process(
        content, blobs, tmp_path, worker=use_worker_store(store), intercept=release_upload
    ).trials()
    assert "pruned" in {trial["state"] for trial in trials}
    (number,) = (trial["number"] for trial in trials if trial["checkpoint"])
    directory = f"searches/toy/checkpoints/trial-{number}"
    assert list_blobs(tmp_path) == [f"{directory}/manifest.json", f"{directory}/{WEIGHTS_BLOB}"]


def test_zombie_worker_changes_no_committed_blob(blobs, tmp_path):
    contexts = []

    def capture_context(context):
        contexts.append(context)
        return create_worker(context)

    def crash_driver(attempt, result):
        raise SimulatedCrash

    content = build_blob_config(blobs, budget={"trials": 1, "epochs": 2}, save_every=0)
    with pytest.raises(SimulatedCrash):
        search_in_process(content, blobs, tmp_path, worker=capture_context, intercept=crash_driver)
    uri = resume_in_process("toy", blobs, tmp_path).best()["checkpoint"]
    expected_checkpoint, expected_blobs = read_checkpoint(uri), list_blobs(tmp_path)
    zombie_run = messages.TrialSpec(0, contexts[0].config.baseline, seed=123)
    *_, result = create_worker(contexts[0]).execute_run(zombie_run)
    assert result.checkpoint.digests[WEIGHTS_BLOB] != expected_checkpoint[0]["sha256"]
    assert read_checkpoint(uri) == expected_checkpoint
    assert contexts[0].checkpoints.load_state(0) is None
    assert len(list_blobs(tmp_path)) == len(expected_blobs) + 2
    resume_in_process("toy", blobs, tmp_path)
    assert list_blobs(tmp_path) == expected_blobs


@pytest.mark.parametrize(
    ("fault", "message"), [("full", "No space left"), ("unshared", "every node mounts")]
)
def test_trial_is_not_completed_without_its_weights(blobs, tmp_path, fault, message):
    def fail_if_full(key, content):
        if fault == "full":
            raise StorageError("No space left on device.")

    worker = use_worker_store(HookedStore(tmp_path / "other-disk", fail_if_full))
    content = build_blob_config(blobs, budget={"trials": 1, "epochs": 1})
    with pytest.raises(StorageError, match=message):
        search_in_process(content, blobs, tmp_path / "store", worker=worker)
    (row,) = RecordRepository(tmp_path / "store").open("toy").get_trials()
    assert (row.state, row.checkpoint) == ("interrupted", None)
    assert resume_in_process("toy", blobs, tmp_path / "store").best()["checkpoint"]


def test_writer_holds_one_state_at_a_time(tmp_path):
    events, is_released = [], threading.Event()

    def put_slowly(key, content):
        is_released.wait()
        events.append("put")

    def dump_state():
        events.append("dump")
        return b"state"

    writer = CheckpointWriter(CheckpointStore(HookedStore(tmp_path, put_slowly), "s"))
    assert not writer.upload_state(1, dump_state, wait=False).is_stored
    assert writer.is_busy
    threading.Timer(0.05, is_released.set).start()
    assert writer.upload_state(1, dump_state, wait=True).is_stored
    assert events == ["dump", "put", "dump", "put"]


def test_named_blobs_are_committed_and_deleted(store):
    checkpoints, blobs = CheckpointStore(store, "s"), {"a.txt": b"a", "nested/b.bin": b""}
    checkpoints.commit_checkpoint(checkpoints.upload_blobs(1, blobs.items()), {})
    directory = "searches/s/checkpoints/trial-1"
    assert json.loads(store.get(f"{directory}/manifest.json"))["files"].keys() == blobs.keys()
    assert {name: store.get(f"{directory}/{name}") for name in blobs} == blobs
    assert len(store.list_sizes()) == 3
    checkpoints.delete(1)
    assert store.list_sizes() == {}


def test_replaced_driver_deletes_only_its_own_uploads(store):
    replaced, current = (CheckpointStore(store, "s", session_id=name) for name in ("old", "new"))
    commit_state(current, 1, b"state")
    replaced.upload_state(replaced.create_upload(1), b"stale")
    upload = current.upload_blobs(2, [(WEIGHTS_BLOB, b"weights")])
    replaced.delete_session_uploads()
    assert read_checkpoint(current.commit_checkpoint(upload, {}))[1] == b"weights"
    assert (current.load_state(1), len(store.list_sizes())) == (b"state", 3)


@pytest.mark.parametrize("name", ["../x", "/x", "a//b", "", "manifest.json"])
def test_invalid_blob_name_is_rejected(tmp_path, name):
    with pytest.raises(InputError, match="cannot contain"):
        CheckpointStore(open_store(tmp_path), "s").upload_blobs(1, [(name, b"")])
