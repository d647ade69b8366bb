"""A search's tags and note, which anyone may change while its driver writes the results."""

from collections.abc import Sequence

import sqlalchemy as sa
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_random

from tidetune.core.errors import ConflictError, InputError
from tidetune.storage.record import tables
from tidetune.storage.record.reader import Record
from tidetune.storage.record.repository import RecordRepository
from tidetune.storage.record.writer import to_json_value

MAX_TAG_COUNT, MAX_TAG_LENGTH, MAX_NOTE_LENGTH = 50, 128, 4000
_CONFLICT_TIMEOUT_SECONDS = 60


def update_annotations(
    repository: RecordRepository,
    name: str,
    added_tags: Sequence[str] = (),
    removed_tags: Sequence[str] = (),
    note: str | None = None,
) -> None:
    """Add and remove tags, and replace the note unless `note` is None. An empty one clears it."""
    added_tags, removed_tags = (
        [*map(normalize_tag, added_tags)],
        [*map(normalize_tag, removed_tags)],
    )
    if note is not None and len(note) > MAX_NOTE_LENGTH:
        raise InputError(
            f"The note has {len(note):,} characters. The limit is {MAX_NOTE_LENGTH:,}."
        )

    def apply_update() -> None:
        database, mirror = repository.open_for_update(name)
        is_current = database.get_revision() == tables.REVISION
        if not is_current and Record(database, name).get_search().has_active_driver:
            raise InputError(
                f"The search {name} is running under an earlier release of tidetune, which has no "
                "tags or notes. Wait for it to end."
            )
        database.migrate()
        table = tables.searches
        update = table.update().where(table.c.name == name)
        with database.begin_transaction() as connection:
            # Write first, which locks the row until the commit. `heartbeat_at` is the lease's.
            new_note = table.c.note if note is None else to_json_value(note.strip()) or None
            connection.execute(update.values(note=new_note))
            stored_tags = connection.scalar(sa.select(table.c.tags).where(table.c.name == name))
            tags = sorted({*(stored_tags or ()), *added_tags}.difference(removed_tags))
            if len(tags) > MAX_TAG_COUNT:
                raise InputError(
                    f"The search {name} would have {len(tags)} tags. The limit is {MAX_TAG_COUNT}."
                )
            connection.execute(update.values(tags=tags))
        if mirror:
            mirror.upload()

    Retrying(
        retry=retry_if_exception_type(ConflictError),
        stop=stop_after_delay(_CONFLICT_TIMEOUT_SECONDS),
        wait=wait_random(0, 0.3),
        reraise=True,
    )(apply_update)


def normalize_tag(tag: str) -> str:
    """Return `tag` without surrounding whitespace. Raise InputError if it is not a valid tag."""
    text = tag.strip() if isinstance(tag, str) else ""
    if not 0 < len(text) <= MAX_TAG_LENGTH or not text.isprintable():
        raise InputError(
            f"Cannot use {tag!r:.60} as a tag. Give 1 to {MAX_TAG_LENGTH} printable characters."
        )
    return text
