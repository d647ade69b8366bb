"""Open a search's dataset: user-supplied, or generated once and cached in the store."""

import re
from contextlib import suppress

from tidetune.core.errors import InputError
from tidetune.core.observer import Observer
from tidetune.core.registry import BUILTIN_TASKS, import_builtin_module
from tidetune.core.rows import SearchRow
from tidetune.core.splits import SPLIT_BY_PART
from tidetune.search_spaces.schema import SearchFile
from tidetune.storage.datasets.plain_parquet import open_or_import_dataset
from tidetune.storage.datasets.reader import NO_DATASET, Dataset, MissingManifestError, open_dataset
from tidetune.storage.datasets.stratification import MAX_CLASS_COUNT, describe_missing_classes
from tidetune.storage.datasets.writer import DatasetExistsError
from tidetune.storage.stores import Store

_LEGACY_COPY = r"/datasets/parquet-[0-9a-f]{16}$"


def get_generated_dataset_uri(spec: SearchFile, store: Store) -> str:
    version = import_builtin_module(spec.model, "generate").GENERATOR_VERSION
    options = "".join(f"-{name}-{value}" for name, value in sorted(spec.generate.items()))
    return f"{store.uri}/datasets/{spec.model}-v{version}{options}"


def prepare_dataset(spec: SearchFile, store: Store, observer: Observer) -> Dataset:
    if spec.data:
        dataset = open_or_import_dataset(spec.data, store)
        _report_missing_classes(dataset, observer)
        return dataset
    if spec.model not in BUILTIN_TASKS:
        return NO_DATASET
    location = get_generated_dataset_uri(spec, store)
    with suppress(MissingManifestError):
        return open_dataset(location)
    progress = [0, 0]

    def on_progress(completed: int, total: int) -> None:
        progress[:] = completed, total

    observer.stage(
        f"Generating the dataset, once, in {location}", lambda: (progress[0], progress[1])
    )
    with suppress(DatasetExistsError):  # a concurrent search generated the same dataset
        generate = import_builtin_module(spec.model, "generate").generate_dataset
        generate(location, **spec.generate, on_progress=on_progress)
    return open_dataset(location)


def _report_missing_classes(dataset: Dataset, observer: Observer) -> None:
    classes_by_part = {
        part: {name for shard in shards for name in shard.labels}
        for part in SPLIT_BY_PART
        if (shards := dataset.get_shards([part]))
    }
    if len(set().union(*classes_by_part.values())) <= MAX_CLASS_COUNT:
        for message in describe_missing_classes(classes_by_part).values():
            observer.say(f"{message} Add groups of that class.")


def open_recorded_dataset(
    row: SearchRow, spec: SearchFile, store: Store, observer: Observer
) -> Dataset:
    """Open the dataset of the search `row`. Raise InputError if its fingerprint has changed."""
    if row.data and not spec.data:
        with suppress(MissingManifestError):  # prefer row.data: GENERATOR_VERSION may have changed
            return _verify_fingerprint(row, open_dataset(row.data))
    if row.data and re.search(_LEGACY_COPY, row.data):
        return _verify_fingerprint(row, _open_legacy_copy(row.name, row.data, store))
    return _verify_fingerprint(row, prepare_dataset(spec, store, observer))


def _open_legacy_copy(name: str, uri: str, store: Store) -> Dataset:
    """Importing the files again would split them differently, so only the copy is usable."""
    for location in (f"{store.uri}/datasets/{uri.rpartition('/')[2]}", uri):  # the store may move
        with suppress(MissingManifestError):
            return open_dataset(location)
    raise InputError(
        f"{name} ran on the copy {uri}, which is missing and has splits from tidetune 0.2.0. "
        "Restore it, or start a new search."
    )


def _verify_fingerprint(row: SearchRow, dataset: Dataset) -> Dataset:
    if row.fingerprint and dataset.fingerprint != row.fingerprint:
        raise InputError(
            f"The data of {row.name} has changed: {row.spec['data'] or dataset.uri} has the "
            f"fingerprint {dataset.fingerprint[:12]}, and the search ran on "
            f"{row.fingerprint[:12]}. Restore the data, or start a new search."
        )
    return dataset
