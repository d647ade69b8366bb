"""Dataset reader: Parquet shards, and the manifest that lists them with their checksums."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tidetune.core.errors import InputError
from tidetune.core.splits import SPLIT_PARTS
from tidetune.core.utils.retry import call_with_retry
from tidetune.storage.stores import LocalStore, Store, check_format_version, open_store

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
PROVENANCE_KEY = b"tidetune"


class MissingManifestError(InputError):
    pass


class Provenance(NamedTuple):
    """The `model` and `info` in a shard's metadata, for when it is used without its manifest."""

    model: str
    info: dict[str, Any]

    def serialize(self) -> bytes:
        # `notes` is prose about one dataset, which importers complete after the last shard.
        info = {key: value for key, value in self.info.items() if key != "notes"}
        return json.dumps({"model": self.model, "info": info}).encode()


def read_provenance(schema: pa.Schema) -> Provenance | None:
    try:
        content = json.loads((schema.metadata or {})[PROVENANCE_KEY])
        return Provenance(content["model"], content["info"])
    except KeyError, TypeError, ValueError:
        return None


@dataclass(frozen=True)
class Shard:
    """One Parquet file with a single row group."""

    key: str
    part: str
    rows: int
    size: int
    sha256: str
    labels: dict[str, int] = field(hash=False)


@dataclass(frozen=True)
class Dataset:
    store: Store
    model: str
    info: dict[str, Any]
    columns: dict[str, str]
    groups: dict[str, int]
    shards: tuple[Shard, ...]

    @property
    def uri(self) -> str:
        return self.store.uri

    @property
    def fingerprint(self) -> str:
        """SHA-256 of the content and split assignment, independent of location and write time."""
        content = [self.model, self.info, [(shard.part, shard.sha256) for shard in self.shards]]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    def get_shards(self, parts: Iterable[str]) -> list[Shard]:
        return [shard for part in parts for shard in self.shards if shard.part == part]

    def get_profiling_subset(self) -> Dataset:
        """Return a subset with one `train` shard and one `rank` shard, for profiling a model."""
        return replace(self, shards=tuple(self.get_shards([part])[0] for part in ("train", "rank")))

    def count_rows(self, split: str) -> int:
        return sum(shard.rows for shard in self.get_shards(SPLIT_PARTS[split]))

    def count_classes(self, split: str) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for shard in self.get_shards(SPLIT_PARTS[split]):
            counts.update(shard.labels)
        return dict(sorted(counts.items()))

    def read_shard(self, shard: Shard, columns: Sequence[str] | None = None) -> pa.Table:
        try:
            content = call_with_retry(lambda: self.store.get(shard.key))
        except FileNotFoundError:
            raise self._build_corruption_error(shard, "is missing") from None
        if hashlib.sha256(content).hexdigest() != shard.sha256:
            raise self._build_corruption_error(
                shard, "is modified or corrupt: its SHA-256 does not match"
            )
        return pq.ParquetFile(pa.BufferReader(content)).read(columns, use_threads=False)

    def iter_tables(self, split: str, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        for shard in self.get_shards(SPLIT_PARTS[split]):
            yield self.read_shard(shard, columns)

    def check_files(self) -> None:
        """Detect missing and truncated shards from one listing of sizes, without reading them."""
        sizes = self.store.list_sizes()
        for shard in self.shards:
            if shard.key not in sizes:
                raise self._build_corruption_error(shard, "is missing")
            if sizes[shard.key] != shard.size:
                mismatch = f"has {sizes[shard.key]:,} bytes, not {shard.size:,}"
                raise self._build_corruption_error(shard, f"is truncated or changed: it {mismatch}")

    def serialize_manifest(self) -> bytes:
        content = {
            "format_version": FORMAT_VERSION,
            "model": self.model,
            "fingerprint": self.fingerprint,
            "info": self.info,
            "columns": self.columns,
            "groups": self.groups,
            "shards": [asdict(shard) for shard in self.shards],
        }
        return json.dumps(content, indent=1).encode()

    def _build_corruption_error(self, shard: Shard, problem: str) -> InputError:
        return InputError(
            f"The Parquet file {self.uri}/{shard.key} {problem}. "
            "Restore it, or write the dataset again."
        )


NO_DATASET = Dataset(LocalStore(Path()), "", {}, {}, {}, ())
"""The dataset of a training function that loads its own data."""


def open_dataset(location: str | Path) -> Dataset:
    """Read the manifest at `location` and check that every listed shard exists."""
    dataset = read_manifest(open_store(location))
    dataset.check_files()
    return dataset


def read_manifest(store: Store) -> Dataset:
    try:
        manifest = json.loads(store.get(MANIFEST))
        check_format_version(manifest, FORMAT_VERSION, f"The dataset at {store.uri}")
        shards = tuple(Shard(**shard) for shard in manifest["shards"])
        metadata = (manifest[key] for key in ("model", "info", "columns", "groups"))
        model, info, columns, groups = metadata
    except FileNotFoundError:
        raise MissingManifestError(
            f"There is no dataset at {store.uri}: it has no {MANIFEST}. "
            "Check the path, or make one with `tidetune data generate`."
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{store.uri}/{MANIFEST} is corrupt, or is not a tidetune manifest ({error!r}). "
            "Restore it, or write the dataset again."
        ) from error
    return Dataset(store, model, info, columns, groups, shards)
