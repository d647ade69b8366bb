"""Select the row to explain, using the manifest to skip shards that cannot contain it."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from tidetune.core.errors import InputError
from tidetune.core.splits import SPLIT_PARTS
from tidetune.inference.batching import Chunk, iter_chunks, iter_dataset_chunks
from tidetune.maritime.mfgcn.data.segments import NORMAL
from tidetune.storage.datasets.plain_parquet import list_data_files
from tidetune.storage.datasets.reader import MANIFEST, Dataset, Shard, open_dataset

if TYPE_CHECKING:
    from tidetune.inference.model import Model

LabelPredicate = Callable[[str | None], bool]

_ID_COLUMNS = ("group", "given_group", "vessel", "label")
_MAX_LISTED_LABELS = 20


@dataclass(frozen=True)
class RowFilter:
    """Selects the first row that matches every field that is not None."""

    split: str | None = None
    row: int | None = None
    group: str | None = None
    vessel: str | None = None
    label: str | None = None

    @property
    def splits(self) -> list[str]:
        """`group` and `vessel` search all splits, since users rarely know which contains them."""
        if self.split is not None:
            return [self.split]
        has_identifier = self.row is None and (self.group is not None or self.vessel is not None)
        return list(reversed(SPLIT_PARTS)) if has_identifier else ["test"]


def select_row(
    model: Model, data: str, query: RowFilter, force: bool
) -> tuple[pa.Table, dict[str, Any]]:
    """Return a one-row table, and that row's index and identifier columns."""
    read_chunks = partial(iter_chunks, model.export, model.adapter, data, query.split, force)
    read_chunks()  # validates as `predict` does; reads no rows
    dataset = open_dataset(data) if list_data_files(data)[1] == [MANIFEST] else None
    predicates: list[LabelPredicate] = [lambda label: query.label in (None, label)]
    if model.kind == "mfgcn" and query == RowFilter(query.split):
        # Prefer an abnormal segment: most are normal and exercise no warning.
        predicates.insert(0, lambda label: label not in (NORMAL, None))
    for predicate in predicates:
        for chunk in (
            _iter_candidate_chunks(dataset, query, predicate) if dataset else read_chunks()
        ):
            for index, identity in enumerate(_get_identities(chunk.rows, chunk.indices)):
                if predicate(identity.get("label")) and _matches_filter(identity, query):
                    return chunk.rows.take([index]), identity
    raise _build_not_found_error(data, dataset, query)


def _iter_candidate_chunks(
    dataset: Dataset, query: RowFilter, predicate: LabelPredicate
) -> Iterator[Chunk]:
    def may_match(shard: Shard, indices: range) -> bool:
        has_row = query.row is None or query.row in indices
        return has_row and any(map(predicate, shard.labels or [None]))

    return iter_dataset_chunks(dataset, query.splits, may_match)


def _get_identities(rows: pa.Table, indices: pa.Table) -> list[dict[str, Any]]:
    for name in _ID_COLUMNS:
        if name in rows.column_names:
            indices = indices.append_column(name, rows[name].cast(pa.string()))
    return indices.to_pylist()


def _matches_filter(identity: dict[str, Any], query: RowFilter) -> bool:
    return (
        query.row in (None, identity["row"])
        and query.vessel in (None, identity.get("vessel"))
        # The importer renames merged groups and stores the original name in "given_group".
        and query.group in (None, identity.get("group"), identity.get("given_group"))
    )


def _build_not_found_error(data: str, dataset: Dataset | None, query: RowFilter) -> InputError:
    options = [f"--{name} {value}" for name, value in asdict(query).items() if value is not None]
    if not options:
        return InputError(f"{data} has no rows. Give other data.")
    hint = "`tidetune predict` lists each row with its index and identifiers."
    if dataset and len(query.splits) == 1:
        (split,) = query.splits
        labels = list(dataset.count_classes(split))
        if query.row is not None and query.row not in range(dataset.count_rows(split)):
            hint = f"The rows of the {split} split are 0 to {dataset.count_rows(split) - 1}."
        elif query.label not in (None, *labels) and 0 < len(labels) <= _MAX_LISTED_LABELS:
            hint = f"The labels of the {split} split are {', '.join(labels)}."
    return InputError(f"No row of {data} matches {' '.join(options)}. {hint}")
