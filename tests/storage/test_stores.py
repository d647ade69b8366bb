import pickle
from pathlib import Path

import pytest

from tests.runners import commit_state
from tidetune.core.errors import ConflictError, InputError
from tidetune.storage.checkpoints import CheckpointStore, CorruptCheckpointError, read_checkpoint
from tidetune.storage.stores import check_writable, open_store
from tidetune.storage.table_writer import escape_formula


@pytest.fixture(params=["directory", "bucket"])
def store(request, tmp_path):
    return open_store(
        tmp_path / "new"
        if request.param == "directory"
        else request.getfixturevalue("bucket") + "/a"
    )


def test_local_and_s3_stores_satisfy_protocol(store):
    assert store.list_sizes() == {}
    store.put("one/x", b"12")
    store.put("one-more/y", b"345")
    assert store.get("one/x") == b"12"
    assert (store.exists("one/x"), store.exists("one"), store.exists("one/")) == (
        True,
        False,
        False,
    )
    assert store.list_sizes("one") == {"one/x": 2}
    with pytest.raises(ConflictError):
        store.put("one/x", b"other", exclusive=True)
    store.delete("one/x")
    store.delete("one/x")
    with pytest.raises(FileNotFoundError):
        store.get("one/x")
    check_writable(store)
    assert store.list_sizes() == {"one-more/y": 3}


@pytest.mark.parametrize("function_name", ["mkdir", "open"])
def test_local_put_survives_concurrent_delete_of_its_directory(
    tmp_path, monkeypatch, function_name
):
    store = open_store(tmp_path)
    store.put("resume/first", b"old")
    original = getattr(Path, function_name)

    def call_during_delete(path, *arguments, **options):
        monkeypatch.undo()
        store.delete("resume/first")
        if function_name == "mkdir":  # the directory existed at `os.mkdir`, but not at `is_dir`
            raise FileExistsError(path)
        return original(path, *arguments, **options)

    monkeypatch.setattr(Path, function_name, call_during_delete)
    store.put("resume/second", b"new")
    assert store.list_sizes() == {"resume/second": 3}


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "secret key is wrong"),
        ({"AWS_ACCESS_KEY_ID": "stranger"}, "access key is not known"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "No credentials"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, "Cannot reach"),
    ],
)
def test_s3_errors_state_cause(bucket, monkeypatch, environment, cause):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=cause):
        check_writable(open_store(bucket))


def test_missing_bucket_is_reported(bucket):
    with pytest.raises(InputError, match="does not exist"):
        check_writable(open_store(f"{bucket}-not"))


def test_pickled_store_omits_credentials(bucket, minio):
    assert minio.secret.encode() not in pickle.dumps(open_store(bucket))


@pytest.mark.parametrize("file", ["weights.safetensors", "manifest.json"])
@pytest.mark.parametrize("content", [None, b"", b"{}"])
def test_corrupt_checkpoint_is_rejected(store, file, content):
    uri = CheckpointStore(store, "s").save(3, b"weights", {"epoch": 2})
    manifest, weights = read_checkpoint(uri)
    assert (manifest["epoch"], manifest["format_version"], weights) == (2, 1, b"weights")
    key = f"searches/s/checkpoints/trial-3/{file}"
    store.delete(key) if content is None else store.put(key, content)
    with pytest.raises(CorruptCheckpointError, match="corrupted"):
        read_checkpoint(uri)


def test_corrupt_resume_state_loads_as_none(store):
    checkpoints = CheckpointStore(store, "s")
    commit_state(checkpoints, 1, b"state")
    assert checkpoints.load_state(1) == b"state"
    store.put("searches/s/resume/trial-1.state", store.get("searches/s/resume/trial-1.state")[:-1])
    assert checkpoints.load_state(1) is None


def test_delete_orphans_preserves_listed_files(store):
    checkpoints = CheckpointStore(store, "s")
    for trial in (1, 10):
        checkpoints.save(trial, b"w", {})
        commit_state(checkpoints, trial, b"s")
    store.put("searches/s/report.html", b"")
    checkpoints.delete_orphans(retained=[1], unfinished=[10])
    assert sorted(store.list_sizes()) == [
        "searches/s/checkpoints/trial-1/manifest.json",
        "searches/s/checkpoints/trial-1/weights.safetensors",
        "searches/s/report.html",
        "searches/s/resume/trial-10.state",
    ]


@pytest.mark.parametrize(
    ("value", "cell"),
    [("=1+1", "'=1+1"), (" @x", "' @x"), ("a;-2", "a;'-2"), ("a-b", "a-b"), (-0.5, -0.5)],
)
def test_formula_cells_are_escaped(value, cell):
    assert escape_formula(value) == cell
