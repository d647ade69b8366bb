import json
from itertools import count

import pytest
import sqlalchemy as sa

from tests.dashboards.factories import make_search
from tests.runners import SimulatedCrash
from tidetune.core.errors import InputError
from tidetune.storage.deletion import apply_deletions, plan_deletions
from tidetune.storage.record import tables
from tidetune.storage.record.repository import RecordRepository
from tidetune.storage.record.transfer import copy_search
from tidetune.storage.stores import LocalStore

GENERATED, IMPORTED = "datasets/maft-v2-groups-20", "datasets/parquet-v2-0123456789abcdef"


def create_search(repository, name, dataset=GENERATED, source=None, **options):
    """`dataset` is the recorded dataset's key in the store, and `source` the file's `data`."""
    (search, rows), store = make_search(name, 5, 1, **options), repository.store
    search.store, search.data, search.spec["data"] = store.uri, f"{store.uri}/{dataset}", source
    search.origin["id"] = name
    repository.create(search, rows)
    manifest = json.dumps({"search_id": name}).encode()
    for key in (
        "checkpoints/trial-0/manifest.json",
        "resume/1.state",
        "uploads/0/x",
        "report.html",
    ):
        store.put(f"searches/{name}/{key}", manifest)
    for key in ("manifest.json", "shards-0123abcd/train-000000.parquet"):
        store.put(f"{dataset}/{key}", b"data")


def delete(repository, *names, **options):
    apply_deletions(repository, plans := plan_deletions(repository, names, **options))
    return plans


def list_keys(repository):
    return {key for key in repository.store.list_sizes() if not key.endswith(".db")}


def test_dataset_is_deleted_with_its_last_search(open_repository):
    repository = open_repository()
    create_search(repository, "ab")
    expected_keys = list_keys(repository)
    create_search(repository, "a")
    (plan,) = delete(repository, "a")
    assert list(plan.kept.values()) == ["ab uses it"]
    assert (list_keys(repository), repository.list_names()) == (expected_keys, ["ab"])
    create_search(repository, "a")
    plans = delete(repository, "a", "ab", "a")
    assert [plan.dataset for plan in plans] == [GENERATED, None]
    assert (list_keys(repository), repository.list_names()) == (set(), [])
    repository.check_name_available("a")
    if repository.shared_database:
        with repository.shared_database.begin_transaction() as connection:
            for table in tables.CHILD_TABLES.values():
                assert connection.scalar(sa.select(sa.func.count()).select_from(table)) == 0


def test_one_running_search_prevents_all_deletions(open_repository):
    repository = open_repository()
    create_search(repository, "a")
    create_search(repository, "busy", running_count=1)
    expected_keys = list_keys(repository)
    with pytest.raises(InputError, match="tidetune stop busy"):
        delete(repository, "a", "busy")
    plans = plan_deletions(repository, ["a"])
    repository.acquire_writer("a", state="running")  # resumed during the confirmation prompt
    with pytest.raises(InputError, match="already running"):
        apply_deletions(repository, plans)
    assert list_keys(repository) == expected_keys


@pytest.mark.parametrize(
    ("dataset", "is_named", "is_deleted"),
    [
        ("datasets/mine", True, False),
        ("mine-v2", True, False),
        (GENERATED, True, False),
        (IMPORTED, True, False),
        (IMPORTED, False, True),
        ("searches/a/mine", True, False),
    ],
)
def test_only_a_cached_dataset_is_deleted(tmp_path, dataset, is_named, is_deleted):
    repository = RecordRepository(tmp_path)
    create_search(repository, "a", dataset, f"{tmp_path}/{dataset if is_named else 'x.parquet'}")
    user_keys = {"x.parquet", "searches/a/notes.txt", f"{dataset}/README"}
    for key in user_keys:
        repository.store.put(key, b"mine")
    dataset_keys = repository.store.list_sizes(dataset).keys()
    delete(repository, "a")
    assert list_keys(repository) == user_keys.union(() if is_deleted else dataset_keys)


def test_linked_dataset_is_kept(tmp_path):
    repository = RecordRepository(tmp_path / "store")
    create_search(repository, "a")
    (tmp_path / "store" / GENERATED).rename(tmp_path / "mine")
    (tmp_path / "store" / GENERATED).symlink_to(tmp_path / "mine")
    delete(repository, "a")
    assert len(LocalStore(tmp_path / "mine").list_sizes()) == 2


def test_dataset_is_kept_for_a_search_in_another_database(tmp_path):
    first, second = (
        RecordRepository(tmp_path),
        RecordRepository(tmp_path, f"sqlite:///{tmp_path}/a.db"),
    )
    create_search(first, "a")
    create_search(second, "b")
    assert list(plan_deletions(second, ["b"])[0].kept.values()) == ["a uses it"]
    assert "another database" in str(plan_deletions(first, ["a"])[0].kept)


@pytest.mark.parametrize("recorded_store", ["old", "new"])
def test_moved_store_deletes_its_own_dataset(tmp_path, recorded_store):
    create_search(RecordRepository(tmp_path / "old"), "a")
    (tmp_path / "old").copy(tmp_path / "new")
    expected_keys = list_keys(RecordRepository(tmp_path / "old"))
    data = f"{tmp_path}/{recorded_store}/{GENERATED}"
    RecordRepository(tmp_path / "new").acquire_writer("a", data=data)
    delete(RecordRepository(tmp_path / "new"), "a")
    assert list_keys(RecordRepository(tmp_path / "new")) == set()
    assert list_keys(RecordRepository(tmp_path / "old")) == expected_keys


def test_deleting_a_copy_keeps_the_files_of_another_record(tmp_path):
    original, url = RecordRepository(tmp_path), f"sqlite:///{tmp_path}/copy.db"
    create_search(original, "a")
    record, expected_keys = original.open("a"), list_keys(original)
    copy_search(record, url)
    delete(RecordRepository(db=url), "a")
    assert (list_keys(original), RecordRepository(db=url).list_names()) == (expected_keys, [])
    copy_search(record, url)
    original.delete_search("a")
    original.store.put("searches/a/checkpoints/trial-0/manifest.json", b'{"search_id": "other"}')
    delete(RecordRepository(db=url), "a")
    assert list_keys(original) == expected_keys - {"searches/a/record.sqlite"}


@pytest.mark.parametrize("deleted_count", range(7))
def test_interrupted_deletion_can_be_rerun(tmp_path, monkeypatch, deleted_count):
    repository, calls, delete_key = RecordRepository(tmp_path), count(), LocalStore.delete
    create_search(repository, "a")

    def delete_or_crash(store, key):
        if next(calls) >= deleted_count:
            raise SimulatedCrash
        delete_key(store, key)

    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        patch.setattr(LocalStore, "delete", delete_or_crash)
        delete(repository, "a")
    assert repository.store.exists(f"{GENERATED}/manifest.json") == (deleted_count == 0)
    assert repository.list_summaries()[0].state == "deleting"
    with pytest.raises(InputError, match="partly deleted"):
        repository.acquire_writer("a", state="running")
    delete(repository, "a")
    assert list(tmp_path.iterdir()) == []


def test_backups_of_the_record_and_the_report_are_kept(tmp_path):
    repository = RecordRepository(tmp_path)
    create_search(repository, "a")
    backup_names = ("record.sqlite.bak", "record.sqlite-old/x", "report.html.20260131")
    temporary_names = (".report.html.0123abcd", ".record.sqlite.0123abcd", "record.sqlite-shm")
    for name in (*backup_names, *temporary_names):
        repository.store.put(f"searches/a/{name}", b"content")
    delete(repository, "a")
    assert list_keys(repository) == {f"searches/a/{name}" for name in backup_names}


def test_dataset_is_kept_for_the_original_of_a_deleted_copy(tmp_path):
    original, url = RecordRepository(tmp_path), f"sqlite:///{tmp_path}/copy.db"
    create_search(original, "a")
    expected_keys = list_keys(original)
    copy_search(original.open("a"), url)
    create_search(shared := RecordRepository(tmp_path, url), "b")
    delete(shared, "b", "a")
    assert (list_keys(original), shared.list_names()) == (expected_keys, [])
