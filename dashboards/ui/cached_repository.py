"""A repository that lists a local store without opening every SQLite file on each poll."""

import time
from pathlib import Path

from tidetune.storage.record.repository import RecordRepository, get_record_key
from tidetune.storage.record.summaries import SearchSummary
from tidetune.storage.stores import LocalStore

_MTIME_RESOLUTION_SECONDS = 2
"""A file that was modified this recently could change again and keep its modification time."""

type _FileVersion = tuple[int, int, float]


class CachedRepository(RecordRepository):
    def __init__(self, store: str | Path | None = None, db: str | None = None) -> None:
        super().__init__(store, db)
        self._cache: dict[str, tuple[_FileVersion, list[SearchSummary]]] = {}

    def _read_stored_summaries(self, name: str) -> list[SearchSummary]:
        version = self._get_file_version(name)
        if (entry := self._cache.get(name)) and entry[0] == version:
            return entry[1]
        summaries = super()._read_stored_summaries(name)
        # The caller marks the summary of a dead driver as interrupted, which must not persist.
        if version and not any(summary.has_active_driver for summary in summaries):
            self._cache[name] = version, summaries
        return summaries

    def _get_file_version(self, name: str) -> _FileVersion | None:
        """Return None unless the record is a local file whose next change will be detected."""
        if not isinstance(self.store, LocalStore):
            return None
        try:
            status = (self.store.root / get_record_key(name)).stat()
        except OSError:
            return None
        is_settled = time.time() - status.st_mtime > _MTIME_RESOLUTION_SECONDS
        return (status.st_ino, status.st_size, status.st_mtime) if is_settled else None
