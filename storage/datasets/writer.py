"""Write a dataset in bounded memory and publish it atomically."""

import hashlib
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tidetune.core.errors import ConflictError, InputError, StorageError
from tidetune.core.splits import SPLIT_BY_PART, SPLIT_PARTS, describe_part
from tidetune.core.utils.retry import call_with_retry
from tidetune.storage.datasets.reader import (
    MANIFEST,
    PROVENANCE_KEY,
    Dataset,
    Provenance,
    Shard,
    read_manifest,
)
from tidetune.storage.stores import Store, check_writable, delete_directory, open_store

SHARD_BYTES = 8 * 2**20


def write_dataset(
    location: str | Path,
    model: str,
    tables: Iterable[tuple[str, pa.Table]],
    info: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
    test_only: bool = False,
    shard_bytes: int = SHARD_BYTES,
) -> Dataset:
    """Write `tables`, which are `(split, rows)` pairs in any order, as the dataset at `location`.

    All tables have the same columns. Rows with the same `group` must be in the same split.
    An optional `label` column gives class counts and stratifies the two validation parts.
    To choose the validation half of a group, give `rank` or `confirm` as its split.
    `info` is JSON that is passed to the task. It is read after the last table, so a generator
    may still update it. On any exception, the existing dataset at `location` is unchanged.
    With `test_only`, the other splits may be empty, and the dataset can only be evaluated on.
    """
    store = open_store(location)
    check_writable(store)
    previous = _read_existing_dataset(store, overwrite)
    writer = _ShardWriter(
        store, shard_bytes, lambda: Provenance(model, dict({} if info is None else info))
    )
    try:
        for split, table in tables:
            writer.add_table(split, table)
        dataset = writer.finalize_dataset(["test"] if test_only else SPLIT_PARTS)
        manifest = dataset.serialize_manifest()
    except BaseException:
        writer.delete_shards()
        raise
    try:
        call_with_retry(lambda: store.put(MANIFEST, manifest, exclusive=previous is None))
    except ConflictError:
        writer.delete_shards()
        raise _build_exists_error(store) from None
    for shard in previous.shards if previous else ():
        store.delete(shard.key)
    return dataset


def _read_existing_dataset(store: Store, overwrite: bool) -> Dataset | None:
    if not store.exists(MANIFEST):
        return None
    if not overwrite:
        raise _build_exists_error(store)
    return read_manifest(store)


class DatasetExistsError(InputError):
    pass


def _build_exists_error(store: Store) -> InputError:
    return DatasetExistsError(
        f"There is already a dataset at {store.uri}. Choose another path, or pass --overwrite."
    )


class _ShardWriter:
    def __init__(
        self, store: Store, shard_bytes: int, get_provenance: Callable[[], Provenance]
    ) -> None:
        self._get_provenance = get_provenance
        self._store = store
        self._shard_bytes = shard_bytes
        # A unique directory separates these shards from those of the dataset being replaced.
        self._directory = f"shards-{uuid.uuid4().hex[:8]}"
        self._schema: pa.Schema | None = None
        self._part_by_group: dict[str, str] = {}
        self._counts_by_labels: dict[frozenset[Any], Counter[str]] = defaultdict(Counter)
        self._group_counts: Counter[str] = Counter()
        self._buffers: dict[str, list[pa.Table]] = defaultdict(list)
        self._buffer_bytes: Counter[str] = Counter()
        self._shards: list[Shard] = []
        self._provenance_digests: list[bytes] = []

    def add_table(self, split: str, table: pa.Table) -> None:
        if split not in SPLIT_PARTS and split not in SPLIT_BY_PART:
            raise InputError(f"There is no split named {split!r}. Use {', '.join(SPLIT_PARTS)}.")
        if "group" not in table.column_names or table["group"].null_count:
            raise InputError(
                "Every row needs a `group`, the key that keeps related rows in one split."
            )
        table = table.set_column(
            table.column_names.index("group"), "group", table["group"].cast(pa.string())
        )
        if not table.num_rows:
            return
        self._schema = self._schema or table.schema
        table = table.cast(self._schema)
        if split in SPLIT_BY_PART:
            for group in table["group"].unique().to_pylist():
                self._assign_group(group, split)
            self._buffer_rows(split, table)
        else:
            self._add_validation_table(table)

    def _add_validation_table(self, table: pa.Table) -> None:
        groups = table["group"].to_pylist()
        labels: dict[str, set[Any]] = {group: set() for group in groups}
        if "label" in table.column_names:
            for group, label in zip(groups, _get_class_labels(table), strict=False):
                labels[group].add(label)
        for group, group_labels in labels.items():
            self._assign_group(group, self._choose_half(group, frozenset(group_labels)))
        for part in SPLIT_PARTS["validation"]:
            self._buffer_rows(
                part, table.filter([self._part_by_group[group] == part for group in groups])
            )

    def finalize_dataset(self, required_splits: Iterable[str]) -> Dataset:
        for part in list(self._buffers):
            self._flush_shard(part)
        groups = self._group_counts
        for split in required_splits:
            if not groups[SPLIT_PARTS[split][0]]:
                raise InputError(
                    f"The {split} split would be empty: the data has {groups.total()} groups. "
                    "Give more data, or more groups."
                )
        model, info = provenance = self._get_provenance()
        self._rewrite_stale_shards(provenance.serialize())
        columns = {field.name: str(field.type) for field in self._schema or ()}
        shards = tuple(sorted(self._shards, key=lambda shard: shard.key))
        return Dataset(self._store, model, info, columns, dict(sorted(groups.items())), shards)

    def delete_shards(self) -> None:
        with suppress(StorageError):  # do not mask the original exception
            delete_directory(self._store, self._directory)

    def _choose_half(self, group: str, labels: frozenset[Any]) -> str:
        """Stratify: groups with equal `labels` alternate, so a rare class is in both halves."""
        halves, counts = SPLIT_PARTS["validation"], self._counts_by_labels[labels]
        if self._part_by_group.get(group) in halves:
            return self._part_by_group[group]
        half = min(halves, key=lambda part: (counts[part], self._group_counts[part]))
        counts[half] += 1
        return half

    def _assign_group(self, group: str, part: str) -> None:
        if (previous := self._part_by_group.get(group)) is None:
            self._part_by_group[group] = part
            self._group_counts[part] += 1
        elif previous != part:
            raise InputError(
                f"The group {group!r} is in {describe_part(previous)} and in "
                f"{describe_part(part)}, which would leak. Keep each group within one split."
            )

    def _buffer_rows(self, part: str, table: pa.Table) -> None:
        chunk_rows = max(1, table.num_rows * self._shard_bytes // max(1, 2 * table.nbytes))
        for start in range(0, table.num_rows, chunk_rows):
            rows = table.slice(start, chunk_rows)
            self._buffers[part].append(rows)
            self._buffer_bytes[part] += rows.nbytes
            if self._buffer_bytes[part] >= self._shard_bytes:
                self._flush_shard(part)

    def _flush_shard(self, part: str) -> None:
        table = pa.concat_tables(self._buffers.pop(part)).combine_chunks()
        del self._buffer_bytes[part]
        provenance = self._get_provenance().serialize()
        key = f"{self._directory}/{part}-{len(self._shards):06d}.parquet"
        self._shards.append(self._write_shard(key, part, table, provenance))
        self._provenance_digests.append(hashlib.sha256(provenance).digest())

    def _rewrite_stale_shards(self, provenance: bytes) -> None:
        """Update the shards that were written before the generator of tables changed `info`."""
        digest = hashlib.sha256(provenance).digest()
        for index, shard in enumerate(self._shards):
            if self._provenance_digests[index] != digest:
                content = call_with_retry(partial(self._store.get, shard.key))
                table = pq.ParquetFile(pa.BufferReader(content)).read()
                self._shards[index] = self._write_shard(shard.key, shard.part, table, provenance)

    def _write_shard(self, key: str, part: str, table: pa.Table, provenance: bytes) -> Shard:
        metadata = (table.schema.metadata or {}) | {PROVENANCE_KEY: provenance}
        table, sink = table.replace_schema_metadata(metadata), pa.BufferOutputStream()
        pq.write_table(table, sink, row_group_size=table.num_rows, compression="zstd")
        content = sink.getvalue().to_pybytes()
        call_with_retry(lambda: self._store.put(key, content))
        labels = dict(Counter(filter(None, _get_class_labels(table))))
        digest = hashlib.sha256(content).hexdigest()
        return Shard(key, part, table.num_rows, len(content), digest, labels)


def _get_class_labels(table: pa.Table) -> list[str]:
    """Return each row's class name ("" if null), or [] without a categorical `label` column."""
    if "label" not in table.column_names:
        return []
    label_type = table["label"].type
    if pa.types.is_floating(label_type) or pa.types.is_nested(label_type):
        return []
    return ["" if label is None else str(label) for label in table["label"].to_pylist()]
