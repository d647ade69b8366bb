"""Tags, notes and summaries, on every backend and beside a running driver."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import tidetune
from tests.dashboards.factories import INJECTION_TEXT, make_search
from tests.runners import build_blob_config, resume_in_process, search_in_process
from tests.storage.test_migration import create_legacy_record
from tidetune.core.errors import ConflictError, InputError
from tidetune.core.rows import TrialRow
from tidetune.storage.record.annotations import MAX_TAG_COUNT, update_annotations
from tidetune.storage.record.repository import RecordRepository
from tidetune.storage.record.transfer import copy_search
from tidetune.storage.s3 import S3Store


def read_annotations(repository):
    search, (summary,) = repository.open("a").get_search(), repository.list_summaries()
    assert (summary.tags, summary.note) == (search.tags, search.note)
    return search.tags, search.note


def test_annotations_survive_driver_writes_resume_and_copy(open_repository, tmp_path):
    open_repository().create(*make_search("a", 0))
    writer = open_repository().acquire_writer("a", state="running")
    writer.write(TrialRow(0, {}, 1))
    update_annotations(open_repository(), "a", [INJECTION_TEXT, " old "], note=INJECTION_TEXT)
    writer.publish()
    update_annotations(open_repository(), "a", ["new"], ["old"])
    writer.write(TrialRow(1, {}, 1), state="stopped")
    writer.publish()
    open_repository().acquire_writer("a", state="succeeded")
    expected = [INJECTION_TEXT, "new"], INJECTION_TEXT
    assert read_annotations(open_repository()) == expected
    assert len(open_repository().open("a").get_trials()) == 2
    copy_search(open_repository().open("a"), url := f"sqlite:///{tmp_path}/copy.db")
    assert read_annotations(RecordRepository(db=url)) == expected
    update_annotations(open_repository(), "a", note="")
    assert read_annotations(open_repository()) == (expected[0], None)


def test_concurrent_annotations_and_driver_writes_are_all_kept(open_repository):
    open_repository().create(*make_search("a", 0))
    writer, tags = open_repository().acquire_writer("a", state="running"), list("uvwxyz")
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(update_annotations, open_repository(), "a", [tag]) for tag in tags]
        for number in range(10):
            writer.write(TrialRow(number, {}, 1))
            writer.publish()
    assert [future.result() for future in futures] == [None] * len(tags)
    assert read_annotations(open_repository()) == (tags, None)
    assert open_repository().list_summaries()[0].trials == {"running": 10}


def test_annotation_neither_revives_nor_unfences_a_driver(open_repository):
    open_repository().create(*make_search("a", 0))
    stale_writer = open_repository().acquire_writer("a", state="running")
    stale_writer.write(TrialRow(0, {}, 1), driver="far:1:1", heartbeat_at=0)
    stale_writer._driver = "far:1:1"
    stale_writer.publish()
    update_annotations(open_repository(), "a", ["x"])
    (summary,) = open_repository().list_summaries()
    assert (summary.state, summary.trials) == ("interrupted", {"interrupted": 1})
    open_repository().acquire_writer("a", state="running")
    update_annotations(open_repository(), "a", ["y"])
    with pytest.raises(ConflictError):
        stale_writer.write(state="succeeded")
        stale_writer.publish()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"added_tags": [" "]}, "as a tag"),
        ({"added_tags": ["a\x1b[2J"]}, "as a tag"),
        ({"added_tags": ["x" * 129]}, "as a tag"),
        ({"added_tags": list(map(str, range(MAX_TAG_COUNT + 1))), "note": "x"}, "limit is 50"),
        ({"note": "x" * 4001}, "limit is 4,000"),
    ],
)
def test_invalid_annotation_changes_nothing(tmp_path, changes, message):
    repository = RecordRepository(tmp_path)
    repository.create(*make_search("a", 0))
    with pytest.raises(InputError, match=message):
        update_annotations(repository, "a", **changes)
    assert read_annotations(repository) == ([], None)


def test_earlier_revision_is_migrated_unless_its_driver_runs(tmp_path):
    repository = RecordRepository(tmp_path, f"sqlite:///{tmp_path}/running.db")
    create_legacy_record(repository.shared_database, "0004", *make_search("a", running_count=1))
    with pytest.raises(InputError, match="earlier release"):
        update_annotations(repository, "a", ["x"])
    repository = RecordRepository(tmp_path, f"sqlite:///{tmp_path}/finished.db")
    create_legacy_record(repository.shared_database, "0004", *make_search("a"))
    update_annotations(repository, "a", ["x"])
    assert read_annotations(repository) == (["x"], None)


def test_bucket_listing_downloads_only_records_without_a_summary(bucket, monkeypatch):
    repository, downloaded_keys, download = RecordRepository(bucket), [], S3Store.get_with_etag
    for name in ("a", "b"):
        repository.create(*make_search(name))
    long_note = "".join(chr(0x4E00 + index * 7919 % 20000) for index in range(2000))
    update_annotations(repository, "b", note=long_note)
    expected = [repository.open(name).get_summary() for name in ("a", "b")]
    monkeypatch.setattr(
        S3Store,
        "get_with_etag",
        lambda store, key: downloaded_keys.append(key) or download(store, key),
    )
    assert repository.list_summaries() == expected
    assert downloaded_keys == ["searches/b/record.sqlite"]


def test_search_in_a_bucket_is_tagged_while_it_trains_and_then_deleted(blobs, bucket):
    repository, tags = RecordRepository(bucket), []

    def add_tag(_, result):
        tags.append(f"{len(tags):02}")
        update_annotations(repository, "a", tags[-1:])
        return result

    content = build_blob_config(blobs, name="a", budget={"trials": 2, "epochs": 2})
    search_in_process(content, blobs, bucket, intercept=add_tag)
    summary = resume_in_process("a", blobs, bucket, trials=3).summary()
    assert len(tags) > 2
    assert (summary["state"], summary["tags"]) == ("succeeded", tags)
    tidetune.delete_searches("a", store=bucket)
    assert repository.store.list_sizes() == {}
    blobs.check_files()
