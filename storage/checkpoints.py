"""Checkpoint storage: weights of retained trials and resume state of unfinished trials.

A worker writes only under a unique prefix in `uploads/`, and the driver commits an upload by moving
it within the store. A worker that outlives its attempt therefore cannot change a committed blob.
"""

import hashlib
import json
import re
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

from tidetune.core.errors import InputError, StorageError
from tidetune.core.messages import Upload
from tidetune.core.utils.retry import call_with_retry
from tidetune.storage.checkpoint_files import MANIFEST, MAX_FILE_COUNT, check_name, is_valid_name
from tidetune.storage.stores import (
    SHARED_STORE_HINT,
    Store,
    delete_directory,
    get_search_directory,
    open_store,
)

FORMAT_VERSION, _TASK_FORMAT_VERSION = 2, 1
"""Version 2 has any `files`. Version 1 has only `WEIGHTS_BLOB`, and 0.2.0 can read it."""
WEIGHTS_BLOB = "weights.safetensors"
_STATE_BLOB = "state"
_STATE_HEADER, _UNBOUND_STATE_HEADER = b"tidetune state 2\n", b"tidetune state 1\n"
_DIGEST_BYTES = 32
_REPAIR_HINT = (
    "Restore it from a backup, or retrain it with `tidetune replay NAME TRIAL --restore`."
)


class CorruptCheckpointError(StorageError):
    pass


def open_checkpoint(
    uri: str, expected: Mapping[str, Any] | None = None
) -> tuple[dict[str, Any], Iterator[tuple[str, bytes]]]:
    """Return the manifest at `uri`, and an iterator of the files, which verifies their SHA-256.

    The manifest must name the search and the trial in `uri`, and match the values in `expected`.
    """
    store = open_store(uri)

    def raise_corrupt(problem: str) -> NoReturn:
        raise CorruptCheckpointError(
            f"The checkpoint at {uri} is corrupted: {problem}. {_REPAIR_HINT}"
        ) from None

    def read_blob(name: str) -> bytes:
        try:
            return call_with_retry(lambda: store.get(name))
        except FileNotFoundError:
            raise_corrupt(f"{name} is missing")

    def read_file(name: str) -> tuple[str, bytes]:
        if hashlib.sha256(content := read_blob(name)).hexdigest() != digests[name]:
            subject = "its weights do not match their" if name == WEIGHTS_BLOB else None
            raise_corrupt(f"{subject or f'{name} does not match its'} SHA-256")
        return name, content

    try:
        manifest = json.loads(read_blob(MANIFEST))
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(f"The checkpoint at {uri} has a newer format. Upgrade tidetune.")
        _check_identity(uri, manifest, expected or {})
        is_task = manifest["format_version"] == _TASK_FORMAT_VERSION
        digests = {WEIGHTS_BLOB: manifest["sha256"]} if is_task else dict(manifest["files"])
        if not all(map(is_valid_name, digests)) or not 0 < len(digests) <= MAX_FILE_COUNT:
            raise_corrupt(f"its {MANIFEST} lists invalid files")
    except ValueError, KeyError, TypeError, AttributeError:
        raise_corrupt(f"its {MANIFEST} cannot be read")
    return manifest, map(read_file, digests)


def read_checkpoint(
    uri: str, expected: Mapping[str, Any] | None = None
) -> tuple[dict[str, Any], bytes]:
    """Return the manifest and the verified safetensors bytes of a task's checkpoint."""
    manifest, files = open_checkpoint(uri, expected)
    return manifest, dict(files)[WEIGHTS_BLOB]


def _check_identity(uri: str, manifest: dict[str, Any], expected: Mapping[str, Any]) -> None:
    if location := re.search(r"([^/]+)/checkpoints/trial-(\d+)/?$", uri):
        expected = {"search": location[1], "trial": int(location[2]), **expected}
    if mismatches := _find_mismatches(manifest, expected):
        raise CorruptCheckpointError(
            f"The checkpoint at {uri} belongs to another trial or search: "
            f"{'; '.join(mismatches[:3])}. {_REPAIR_HINT}"
        )


def _find_mismatches(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> list[str]:
    """Skip values that either side lacks: earlier releases stored fewer."""
    mismatches = []
    for key, value in expected.items():
        if value is None or key not in actual:
            continue
        if isinstance(value, Mapping):
            mismatches += _find_mismatches(actual[key], value)
        elif actual[key] != value:
            mismatches.append(f"its {key} is {actual[key]!r}, not {value!r}")
    return mismatches


class CheckpointStore:
    """Checkpoints under one key prefix. Every store operation retries during an outage."""

    def __init__(
        self, store: Store, search_name: str, search_id: str | None = None, session_id: str = ""
    ) -> None:
        """`search_id` distinguishes searches that have the same name in different stores.

        `session_id` distinguishes this driver's uploads from those of a driver that replaces it.
        """
        self._search_name, self._search_id = search_name, search_id
        self._store, self._directory = store, get_search_directory(search_name)
        self._upload_directory = f"{self._directory}/uploads/{session_id or uuid.uuid4().hex}"

    def get_uri(self, trial: int) -> str:
        return f"{self._store.uri}/{self._get_checkpoint_key(trial)}"

    def create_upload(self, trial: int) -> Upload:
        return Upload(trial, f"{self._upload_directory}/trial-{trial}-{uuid.uuid4().hex[:12]}")

    def upload_blobs(self, trial: int, blobs: Iterable[tuple[str, bytes]]) -> Upload:
        """Write each `(name, content)`. A name is a relative path. `blobs` may be a generator."""
        upload, digests = self.create_upload(trial), {}
        for name, content in blobs:
            check_name(name)
            digests[name] = hashlib.sha256(content).hexdigest()
            self._put_blob(f"{upload.directory}/{name}", content)
        return replace(upload, digests=digests, is_stored=True)

    def commit_checkpoint(self, upload: Upload, metadata: Mapping[str, Any]) -> str:
        """Return the checkpoint's URI. The manifest is written last, as the commit marker."""
        key = self._get_checkpoint_key(upload.trial)
        manifest = {**metadata, "format_version": FORMAT_VERSION, "files": upload.digests}
        manifest |= {"search": self._search_name, "trial": upload.trial}
        if list(upload.digests) == [WEIGHTS_BLOB]:
            manifest["format_version"] = _TASK_FORMAT_VERSION
            manifest["sha256"] = upload.digests[WEIGHTS_BLOB]
        if self._search_id:
            manifest["search_id"] = self._search_id
        for name in upload.digests:
            self._move_blob(upload, name, f"{key}/{name}")
        self._put_blob(f"{key}/{MANIFEST}", json.dumps(manifest, indent=1).encode())
        return self.get_uri(upload.trial)

    def save(self, trial: int, weights: bytes, metadata: Mapping[str, Any]) -> str:
        return self.commit_checkpoint(self.upload_blobs(trial, [(WEIGHTS_BLOB, weights)]), metadata)

    def copy_checkpoint(self, source: int, destination: int) -> str:
        manifest, files = open_checkpoint(self.get_uri(source))
        return self.commit_checkpoint(self.upload_blobs(destination, files), manifest)

    def delete(self, trial: int) -> None:
        self._delete_blob(f"{self._get_checkpoint_key(trial)}/{MANIFEST}")
        self._delete_directory(self._get_checkpoint_key(trial))

    def upload_state(self, upload: Upload, state: bytes) -> None:
        """Write `state` and its digest as one blob, so that the commit is atomic."""
        content = self._build_state_prefix(upload.trial, state) + state
        self._put_blob(f"{upload.directory}/{_STATE_BLOB}", content)

    def is_state_uploaded(self, upload: Upload) -> bool:
        key = f"{upload.directory}/{_STATE_BLOB}"
        return upload.is_stored or call_with_retry(lambda: self._store.exists(key))

    def commit_state(self, upload: Upload) -> None:
        self._move_blob(upload, _STATE_BLOB, self._get_state_key(upload.trial))

    def delete_upload(self, upload: Upload) -> None:
        self._delete_directory(upload.directory)

    def delete_session_uploads(self) -> None:
        self._delete_directory(self._upload_directory)

    def load_state(self, trial: int) -> bytes | None:
        """Return None if the state is missing, corrupt or another trial's. The trial restarts."""
        try:
            blob = call_with_retry(lambda: self._store.get(self._get_state_key(trial)))
        except FileNotFoundError:
            return None
        start = len(_STATE_HEADER) + _DIGEST_BYTES
        state = blob[start:]
        if blob.startswith(_UNBOUND_STATE_HEADER):
            prefix = _UNBOUND_STATE_HEADER + hashlib.sha256(state).digest()
        else:
            prefix = self._build_state_prefix(trial, state)
        return state if blob[:start] == prefix else None

    def delete_state(self, trial: int) -> None:
        self._delete_blob(self._get_state_key(trial))

    def delete_orphans(self, retained: Collection[int], unfinished: Collection[int]) -> None:
        """Delete checkpoints not in `retained`, state not in `unfinished`, and other drivers'
        uploads."""
        kept_prefixes = (
            *(f"{self._get_checkpoint_key(number)}/" for number in retained),
            f"{self._upload_directory}/",
        )
        state_keys = set(map(self._get_state_key, unfinished))
        managed_prefixes = tuple(
            f"{self._directory}/{name}/" for name in ("checkpoints", "resume", "uploads")
        )
        for key in sorted(call_with_retry(lambda: self._store.list_sizes(self._directory))):
            is_kept = key.startswith(kept_prefixes) or key in state_keys
            if key.startswith(managed_prefixes) and not is_kept:
                self._delete_blob(key)

    def _build_state_prefix(self, trial: int, state: bytes) -> bytes:
        digest = hashlib.sha256(json.dumps([self._search_name, self._search_id, trial]).encode())
        digest.update(state)
        return _STATE_HEADER + digest.digest()

    def _get_checkpoint_key(self, trial: int) -> str:
        return f"{self._directory}/checkpoints/trial-{trial}"

    def _get_state_key(self, trial: int) -> str:
        return f"{self._directory}/resume/trial-{trial}.state"

    def _put_blob(self, key: str, content: bytes) -> None:
        call_with_retry(lambda: self._store.put(key, content))

    def _move_blob(self, upload: Upload, name: str, key: str) -> None:
        try:
            call_with_retry(lambda: self._store.move(f"{upload.directory}/{name}", key))
        except FileNotFoundError:
            raise StorageError(
                f"The worker of trial {upload.trial} wrote {name} to {self._store.uri}, but the "
                f"driver cannot find it there. {SHARED_STORE_HINT}"
            ) from None

    def _delete_directory(self, directory: str) -> None:
        call_with_retry(lambda: delete_directory(self._store, directory))

    def _delete_blob(self, key: str) -> None:
        call_with_retry(lambda: self._store.delete(key))
