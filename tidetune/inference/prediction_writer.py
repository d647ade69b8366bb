"""Write predictions to a file, one shard at a time."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from tidetune.core.errors import InputError
from tidetune.core.utils.progress import ProgressCallback, ignore_progress
from tidetune.inference.model import Model
from tidetune.storage.datasets.plain_parquet import has_provenance, list_data_files
from tidetune.storage.exports import resolve_local_path
from tidetune.storage.table_writer import check_table_file, write_tables


def write_predictions(
    model: Model,
    data: str,
    out: str | Path,
    *,
    split: str | None = None,
    force: bool = False,
    overwrite: bool = False,
    on_progress: ProgressCallback = ignore_progress,
) -> dict[str, Any]:
    """Return the `file`, its `rows`, `predictions` per class, the `unanswered` (null) row count,
    and `unchecked`, which is true if the data's `info` was not compared with the model's."""
    path = resolve_local_path(out)
    if (
        "://" not in data
        and path.suffix != ".csv"
        and path.is_relative_to(resolve_local_path(data))
    ):
        raise InputError(f"{path} is, or would become part of, the data. Write it elsewhere.")
    store, keys = list_data_files(data)
    # List each file, since a symlink in the `data` directory can point outside it.
    check_table_file(path, overwrite, (f"{store.uri}/{key}" for key in keys))
    totals: Counter[str] = Counter()
    class_counts: Counter[str] = Counter()

    def iter_and_count() -> Iterator[pa.Table]:
        for table in model.answers(data, split, force=force, on_progress=on_progress):
            last_column = table.column(-1)
            totals.update(rows=len(table), unanswered=last_column.null_count)
            if "confidence" in table.column_names:
                class_counts.update(table["prediction"].drop_null().to_pylist())
            yield table

    write_tables(path, iter_and_count())
    unchecked = bool(model.info) and (force or not has_provenance(data))
    summary = {"file": str(path), **totals, "unchecked": unchecked}
    return summary | {"predictions": dict(class_counts.most_common())}
