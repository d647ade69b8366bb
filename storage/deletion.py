"""Deletes searches: their files, the cached datasets that only they use, and last their records."""

import json
import re
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial

from tidetune.core.errors import InputError, StorageError
from tidetune.core.rows import SearchRow
from tidetune.core.utils.retry import call_with_retry
from tidetune.storage.record.repository import DELETING_STATE, RecordRepository, get_record_key
from tidetune.storage.stores import LocalStore, Store, get_search_directory

# Anything else in a search's directory was put there by the user. A dot starts a temporary file.
_OWN_FILE = re.compile(
    r"(?s)(checkpoints|resume|uploads)/.+|record\.sqlite(-journal|-wal|-shm)?|report\.html"
    r"|\.(record\.sqlite|report\.html)\.[0-9a-f]{8}(-journal)?"
)
_CACHED_DATASET = re.compile(r"datasets/(parquet(-v\d+)?-[0-9a-f]{16}|\w+-v\d+(-[^/]+)?)")
_OWN_DATASET_FILE = re.compile(r"manifest\.json|shards-[0-9a-f]{8}/.+")
_MANIFEST = "manifest.json"
_DELETE_CONCURRENCY = 8


@dataclass
class DeletionPlan:
    name: str
    trial_count: int
    store: Store
    files: dict[str, int] = field(default_factory=dict)
    """The size of each file of the search to delete, by key."""
    dataset: str | None = None
    """The key prefix of the dataset to delete."""
    dataset_files: dict[str, int] = field(default_factory=dict)
    kept: dict[str, str] = field(default_factory=dict)
    """The reason that each related location is not deleted."""


def plan_deletions(
    repository: RecordRepository, names: Sequence[str], keep_data: bool = False
) -> list[DeletionPlan]:
    """Return what deleting the searches `names` removes. Raise InputError if one has not ended."""
    plans, stores = list[DeletionPlan](), dict[str, Store]()
    file_owners: dict[str, tuple[DeletionPlan, SearchRow]] = {}
    for name in dict.fromkeys(names):
        record = repository.open(name)
        search = record.get_search()
        if search.has_active_driver or search.state == "pending":
            activity = "being ablated" if search.ablating else search.state
            raise InputError(
                f"The search {name} is {activity}, so nothing was deleted. "
                f"Wait for it, or end it with `tidetune stop {name}`."
            )
        store = repository.with_search_store(name).store
        store = stores.setdefault(store.uri, store)
        plan = DeletionPlan(name, sum(record.count_trials_by_state().values()), store)
        plans.append(plan)
        if _plan_files(plan, search, is_record_in_store=repository.shared_database is None):
            file_owners[name] = plan, search
    # A search whose files belong to another record still uses its dataset after the deletion.
    read_searches = cache(lambda uri: _read_other_searches(repository, file_owners, stores[uri]))
    for plan, search in file_owners.values():
        store = plan.store
        if search.spec.get("data"):
            plan.kept[search.spec["data"]] = "it is the search's input"
        key = _get_cached_dataset_key(search, store)
        if key is None or any((store, key) == (other.store, other.dataset) for other in plans):
            continue
        reason = "as requested" if keep_data else _explain_use(key, read_searches(store.uri))
        if files := _list_own_files(store, key, _OWN_DATASET_FILE):
            if reason:
                plan.kept[f"{store.uri}/{key}"] = reason
            else:
                plan.dataset, plan.dataset_files = key, files
    return plans


def apply_deletions(repository: RecordRepository, plans: Sequence[DeletionPlan]) -> None:
    """Delete what `plans` list. After an interruption, new plans list the remainder."""
    for plan in plans:  # fence all first, since they may share a dataset
        repository.acquire_writer(plan.name, state=DELETING_STATE)
    for plan in plans:
        keys = (plan.files.keys() | plan.dataset_files.keys()) - {get_record_key(plan.name)}
        # Without its manifest, a partly deleted dataset is absent rather than corrupt.
        manifests = keys & {f"{plan.dataset}/{_MANIFEST}"}
        for batch in (manifests, keys - manifests):
            _delete_keys(plan.store, batch)
        call_with_retry(partial(repository.delete_search, plan.name))


def _delete_keys(store: Store, keys: Collection[str]) -> None:
    with ThreadPoolExecutor(_DELETE_CONCURRENCY) as pool:
        list(pool.map(lambda key: call_with_retry(partial(store.delete, key)), keys))


def _list_own_files(store: Store, directory: str, pattern: re.Pattern[str]) -> dict[str, int]:
    sizes = store.list_sizes(directory)
    return {key: size for key, size in sizes.items() if pattern.fullmatch(key, len(directory) + 1)}


def _plan_files(plan: DeletionPlan, search: SearchRow, is_record_in_store: bool) -> bool:
    """Add the search's files to `plan`. Return False if they belong to another record."""
    store, directory = plan.store, get_search_directory(search.name)
    files = _list_own_files(store, directory, _OWN_FILE)
    if not is_record_in_store and (
        get_record_key(search.name) in files or _has_foreign_checkpoint(store, files, search)
    ):
        plan.kept[f"{store.uri}/{directory}"] = "its files belong to another record of that name"
        return False
    plan.files = files
    for key in sorted(store.list_sizes(directory).keys() - files.keys()):
        entry = key.removeprefix(f"{directory}/").partition("/")[0]
        plan.kept[f"{store.uri}/{directory}/{entry}"] = "tidetune did not write it"
    return True


def _has_foreign_checkpoint(store: Store, keys: Collection[str], search: SearchRow) -> bool:
    """Whether the name was reused in `store` after `search` was copied to its database."""
    for key in keys:
        if re.search(rf"^searches/[^/]+/checkpoints/[^/]+/{_MANIFEST}$", key):
            with suppress(ValueError):
                search_id = json.loads(store.get(key)).get("search_id")
                return search_id not in (None, search.origin.get("id"))
    return False


def _get_cached_dataset_key(search: SearchRow, store: Store) -> str | None:
    """Return the key prefix of the search's dataset, if tidetune generated or copied it."""
    # A moved store's location replaces the original one in `data` when the search is resumed.
    key = (search.data or "").removeprefix(f"{search.store}/").removeprefix(f"{store.uri}/")
    if not _CACHED_DATASET.fullmatch(key) or _refers_to(search.spec.get("data"), key):
        return None
    is_copy, has_input = key.startswith("datasets/parquet-"), bool(search.spec.get("data"))
    is_link = isinstance(store, LocalStore) and (store.root / key).is_symlink()
    return key if is_copy == has_input and not is_link else None


def _refers_to(location: str | None, key: str) -> bool:
    """Ignores the store's own location, which changes when it is moved or mounted elsewhere."""
    return f"/{key}/" in f"/{location}/"


def _read_other_searches(
    repository: RecordRepository, excluded_names: Collection[str], store: Store
) -> dict[str, SearchRow | None]:
    """Return the other searches of `repository` and `store`, with None for an unreadable one."""
    sources = dict.fromkeys(
        store.list_directories("searches"), repository.with_store_records(store)
    )
    sources |= dict.fromkeys(repository.list_names(), repository)
    searches: dict[str, SearchRow | None] = {}
    for name in sorted(sources.keys() - set(excluded_names)):
        try:
            searches[name] = sources[name].open(name).get_search()
        except InputError, StorageError:
            if _list_own_files(store, get_search_directory(name), _OWN_FILE):
                searches[name] = None
    return searches


def _explain_use(key: str, searches: dict[str, SearchRow | None]) -> str | None:
    """Return why the dataset at `key` must be kept for one of `searches`, or None."""
    for name, search in searches.items():
        if search and any(_refers_to(uri, key) for uri in (search.data, search.spec.get("data"))):
            return f"{name} uses it"
    for name, search in searches.items():
        if search is None:
            return f"{name} may use it, and its record is unreadable or in another database"
        if search.data is None and search.state in ("pending", "running"):
            return f"{name} may use it, and has not recorded a dataset yet"
    return None
