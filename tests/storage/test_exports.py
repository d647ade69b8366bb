import os
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidetune.core.errors import InputError, StorageError
from tidetune.storage.exports import (
    MANIFEST,
    MODEL_CARD,
    WEIGHTS,
    ExportMetadata,
    read_export,
    write_export,
)
from tidetune.storage.stores import LocalStore

EXPORT = replace(
    ExportMetadata(*({} for _ in fields(ExportMetadata))), model="maft", temperature=1.25
)
FILES = {WEIGHTS: b"weights", MODEL_CARD: b"card"}
NEW_EXPORT = replace(EXPORT, temperature=2.0)


def test_byte_flip_is_detected_or_has_no_effect(tmp_path):
    directory = write_export(tmp_path / "model", EXPORT, FILES)

    @given(st.sampled_from([MANIFEST, WEIGHTS]), st.floats(0, 0.9999), st.integers(1, 255))
    def check_byte_flip(name, position, xor_mask):
        original = (directory / name).read_bytes()
        corrupt = bytearray(original)
        corrupt[int(position * len(original))] ^= xor_mask
        (directory / name).write_bytes(corrupt)
        try:
            with suppress(InputError):
                assert read_export(directory) == (EXPORT, {WEIGHTS: b"weights"})
        finally:
            (directory / name).write_bytes(original)

    check_byte_flip()
    assert read_export(directory)[0] == EXPORT


def test_newer_format_and_missing_weights_are_reported(tmp_path):
    directory = write_export(tmp_path / "model", EXPORT, FILES)
    (directory / WEIGHTS).unlink()
    with pytest.raises(InputError, match=f"{WEIGHTS} is missing"):
        read_export(directory)
    (directory / MANIFEST).write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="Upgrade tidetune"):
        read_export(directory)


def test_overwrite_replaces_only_exports(tmp_path, monkeypatch):
    directory = tmp_path / "model"
    directory.mkdir()
    write_export(directory, EXPORT, FILES | {"model.onnx": b""})
    write_export(directory, NEW_EXPORT, FILES, overwrite=True)
    assert read_export(directory)[0] == NEW_EXPORT and len(os.listdir(directory)) == 3
    (directory / "notes.txt").write_text("mine")
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / MODEL_CARD).write_text("mine")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    for destination, cause in [
        (directory, "contains notes.txt"),
        (tmp_path / "project", f"contains {MODEL_CARD}"),
        (directory / "notes.txt", "is a file"),
        (directory / "notes.txt/below", "Cannot write"),
        (".", "new directory inside"),
        ("s3://bucket/model", "local path"),
    ]:
        with pytest.raises(InputError, match=cause):
            write_export(destination, EXPORT, FILES, overwrite=True)
    assert (
        (directory / "notes.txt").read_text()
        == (tmp_path / "project" / MODEL_CARD).read_text()
        == "mine"
    )


@pytest.mark.parametrize("failure", [OSError(28, "No space left"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("step", range(5))
def test_failed_write_preserves_existing_export(tmp_path, monkeypatch, failure, step):
    directory, steps = write_export(tmp_path / "model", EXPORT, FILES), []

    def inject_failure(method):
        def call_or_raise(self, target, *args):
            if not str(target).startswith(".probe"):
                steps.append(target)
                if len(steps) == step + 1:
                    raise failure
            return method(self, target, *args)

        return call_or_raise

    monkeypatch.setattr(LocalStore, "put", inject_failure(LocalStore.put))
    monkeypatch.setattr(Path, "rename", inject_failure(Path.rename))
    with pytest.raises((StorageError, KeyboardInterrupt)):
        write_export(directory, NEW_EXPORT, FILES, overwrite=True)
    assert read_export(directory)[0] == EXPORT
    assert os.listdir(tmp_path) == ["model"]
