"""Exports a recorded search as TensorBoard event files."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tidetune.analysis.trial_text import to_scalar
from tidetune.core.errors import InputError
from tidetune.core.utils.optional_imports import import_optional
from tidetune.integrations.tracked_runs import TrackedRun, build_tracked_runs, to_markdown_literal
from tidetune.storage.record.reader import Record
from tidetune.storage.stores import check_writable, open_store

# A fixed name, so that an export replaces the previous one and no other file.
_EVENT_FILE = "events.out.tfevents.0.tidetune"


def export_to_tensorboard(record: Record, log_directory: str | Path) -> dict[str, Any]:
    """Write the runs `NAME/search` and `NAME/trial-N` under `log_directory`."""
    import_optional("tensorboard", "tensorboard", "Exporting to TensorBoard")
    from tensorboard.summary.writer.record_writer import RecordWriter

    if not str(log_directory):
        raise InputError("The TensorBoard log directory is empty. Give a path.")
    search, runs = build_tracked_runs(record)
    store, directory = open_store(log_directory), quote(search.name, safe="")
    check_writable(store)
    stale_keys = {key for key in store.list_sizes(directory) if key.endswith(f"/{_EVENT_FILE}")}
    for run in runs:
        run_name = f"{directory}/{'search' if run.trial is None else f'trial-{run.trial}'}"
        writer = RecordWriter(content := io.BytesIO())
        for event in _iter_events(run, run_name):
            writer.write(event.SerializeToString())
        store.put(key := f"{run_name}/{_EVENT_FILE}", content.getvalue())
        stale_keys.discard(key)
    for key in stale_keys:
        store.delete(key)
    return {"directory": f"{store.uri}/{directory}", "trial_count": len(runs) - 1}


def _iter_events(run: TrackedRun, run_name: str) -> Iterator[Any]:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb
    from tensorboard.plugins.text.summary_v2 import text_pb

    yield Event(wall_time=run.started_at, file_version="brain.Event:2")
    if run.params:
        params = {
            name: "null" if value is None else to_scalar(value)
            for name, value in run.params.items()
        }
        yield Event(wall_time=run.started_at, summary=hparams_pb(params, run_name, run.started_at))
    for name, text in run.properties.items():
        if text:
            yield Event(wall_time=run.started_at, summary=text_pb(name, to_markdown_literal(text)))
    for step, timestamp, values in run.points:
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        yield Event(wall_time=timestamp, step=step, summary=Summary(value=scalars))
