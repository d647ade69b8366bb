"""An SQLite record in S3: an in-memory copy, and conditional uploads of all of it."""

import base64
import json
import zlib
from contextlib import suppress

from botocore.exceptions import ClientError

from tidetune.core.errors import ConflictError
from tidetune.core.utils.retry import call_with_retry
from tidetune.storage.record import tables
from tidetune.storage.record.database import Database
from tidetune.storage.record.summaries import SearchSummary, select_summaries
from tidetune.storage.s3 import S3Store

# The summary is object metadata, so it changes atomically with the record, and a listing needs no
# download. It is a cache: without this key, the record itself is read.
_SUMMARY_KEY = f"tidetune-summary-{tables.REVISION}"
_MAX_SUMMARY_BYTES = 1900  # S3 allows 2 KB of user metadata


class _MetadataStore(S3Store):
    """A view of `store`, on the same client, whose writes carry `metadata`."""

    def __init__(self, store: S3Store, metadata: dict[str, str] | None = None) -> None:
        vars(self).update(vars(store))
        self._metadata = metadata or {}

    def get_metadata(self, key: str) -> dict[str, str]:
        """Return nothing on an error response, which for HEAD has no error code to translate."""
        with self._translate_errors(key), suppress(ClientError):
            response = self._client.head_object(Bucket=self._bucket, Key=self._prefix + key)
            return {name.lower(): value for name, value in response["Metadata"].items()}
        return {}

    def _put_object(self, key: str, content: bytes, **condition: str) -> str:
        options: dict = {"Metadata": self._metadata, **condition}
        return super()._put_object(key, content, **options)


def fetch_summary(store: S3Store, key: str) -> SearchSummary | None:
    """Return the summary that was uploaded with the record at `key`, if there is one."""
    text = _MetadataStore(store).get_metadata(key).get(_SUMMARY_KEY)
    return SearchSummary(**json.loads(zlib.decompress(base64.b64decode(text)))) if text else None


def download_record(store: S3Store, key: str) -> tuple[Database, str]:
    """Return an in-memory copy of the record at `key`, and its ETag."""
    content, etag = call_with_retry(lambda: store.get_with_etag(key), timeout=3)
    return Database.create_in_memory(f"{store.uri}/{key}", content), etag


class RecordMirror:
    def __init__(self, store: S3Store, key: str, database: Database, etag: str | None) -> None:
        """`database` is a copy of the object with `etag`, or new if that is None."""
        self.database = database
        self._store, self._key, self._etag = store, key, etag
        self._own_leases = {_get_lease(_read_summary(database))} if etag else set()
        """The leases that the stored record can have unless another driver has written it."""

    def upload(self) -> None:
        """Replace the stored record. Raise ConflictError if it has changed in any way."""
        content = self.database.serialize()
        # Other threads may write to `database` meanwhile, so summarize the snapshot.
        summary = _read_summary(Database.create_in_memory(self.database.label, content))
        text = base64.b64encode(zlib.compress(json.dumps(vars(summary)).encode())).decode()
        store = _MetadataStore(
            self._store, {_SUMMARY_KEY: text} if len(text) <= _MAX_SUMMARY_BYTES else {}
        )
        self._own_leases.add(_get_lease(summary))  # the write may succeed and lose its response
        try:
            self._etag = call_with_retry(
                lambda: store.compare_and_swap(self._key, content, self._etag)
            )
        except FileNotFoundError:
            raise ConflictError(f"{self.database.label} has been deleted.") from None
        self._own_leases = {_get_lease(summary)}

    def publish(self) -> None:
        """Upload as the lease holder, keeping the tags and the note that others have stored."""
        while True:
            try:
                return self.upload()
            except ConflictError:
                if not call_with_retry(self._merge_annotations):
                    raise

    def _merge_annotations(self) -> bool:
        """Adopt the stored tags and note. Return False if another writer has changed the lease."""
        try:
            database, etag = download_record(self._store, self._key)
        except FileNotFoundError:
            return False
        stored = _read_summary(database)
        if etag == self._etag or _get_lease(stored) not in self._own_leases:
            return False
        with self.database.begin_transaction() as connection:
            connection.execute(tables.searches.update().values(tags=stored.tags, note=stored.note))
        self._etag = etag
        return True


def _read_summary(database: Database) -> SearchSummary:
    (summary,) = select_summaries(database)
    return summary


def _get_lease(summary: SearchSummary) -> tuple[str | None, float]:
    """Every write of a lease holder changes this value, and an annotation never does."""
    return summary.driver, summary.heartbeat_at
