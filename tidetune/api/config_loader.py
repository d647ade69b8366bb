"""Load a search's configuration from a search file or from its record."""

import copy
import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tidetune.core.errors import InputError
from tidetune.core.registry import BUILTIN_TASKS, get_generator_defaults
from tidetune.core.rows import SearchRow, TrialRow
from tidetune.core.task_loader import Model, TaskSource, get_model_name
from tidetune.core.utils.code_fingerprint import compute_code_fingerprints
from tidetune.search_spaces import edits
from tidetune.search_spaces.config import SearchConfig, parse_spec, resolve_config
from tidetune.search_spaces.document import PRESET_DIRECTORY, Document, ErrorCollector
from tidetune.search_spaces.errors import ConfigValidationError, SearchFileError, format_suggestion
from tidetune.search_spaces.python_objects import convert_python_objects
from tidetune.search_spaces.schema import SearchFile
from tidetune.search_spaces.space import MAX_GRID, Params, get_params_key
from tidetune.search_spaces.space_parser import parse_space
from tidetune.search_spaces.task_spec import get_task_source, load_task_spec
from tidetune.search_spaces.values import is_same_value
from tidetune.search_spaces.widening import find_narrowed_names
from tidetune.storage.record.epoch_extension import request_epoch_extension
from tidetune.storage.record.reader import Record
from tidetune.storage.record.repository import RecordRepository, UnknownSearchError
from tidetune.storage.record.writer import to_json_value
from tidetune.storage.stores import Store
from tidetune.tuning.warm_start import summarize_source

SearchSource = str | Path | Mapping[str, Any]
DataSource = str | Path | object
"""A location, a DataFrame or an Arrow table."""


@contextmanager
def _wrap_search_file_errors() -> Iterator[None]:
    try:
        yield
    except SearchFileError as error:
        raise InputError(str(error)) from None


def to_absolute_location(location: str, base: Path = Path()) -> str:
    return location if "://" in location else os.path.abspath(base / Path(location).expanduser())


def resolve_data_location(data: DataSource, store: Store) -> str:
    """Return the location of `data`. An in-memory table is first written to `store`."""
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    from tidetune.storage.datasets.plain_parquet import import_table  # deferred: imports pyarrow

    return import_table(data, store)


def _load_document(source: SearchSource) -> Document:
    if isinstance(source, Mapping):
        document = Document("search", dict(source))
        document.normalize_keys((), SearchFile.model_fields)
        try:
            document.content = copy.deepcopy(convert_python_objects(document.content))
        except ConfigValidationError as error:
            raise document.build_error([error]) from None
    else:
        document = Document.open(source)
    document.normalize_keys((), SearchFile.model_fields)
    # A `data` path in a file is relative to that file, and an override to the working directory.
    if isinstance(data := document.content.get("data"), str) and document.path:
        document.content["data"] = to_absolute_location(data, document.path.parent)
    return document


def _apply_overrides(document: Document, overrides: Sequence[str]) -> Document:
    for assignment in overrides:
        document.apply_override(assignment)
    return document


@_wrap_search_file_errors()
def load_config(
    source: SearchSource,
    repository: RecordRepository,
    *,
    name: str | None = None,
    data: DataSource | None = None,
    trials: int | None = None,
    overrides: Sequence[str] = (),
) -> SearchConfig:
    if data is not None:
        data = resolve_data_location(data, repository.store)
    if isinstance(source, Mapping) and source.get("data") is not None:
        source = {**source, "data": data or resolve_data_location(source["data"], repository.store)}
    model = None
    if isinstance(source, Mapping) and callable(source.get("model")):
        model, source = source["model"], {**source, "model": get_model_name(source["model"])}
    document = _load_document(source)
    file_content = to_json_value(document.content)
    _apply_overrides(document, overrides)
    if name is not None:
        document.set_value(("name",), name, "--name")
    if trials is not None:
        document.set_value(("budget", "trials"), trials, "--trials")
    if data is not None:
        document.set_value(("data",), str(data), "--data")
    if isinstance(document.content.get("data"), str | Path):
        document.content["data"] = to_absolute_location(str(document.content["data"]))
    user_file = (
        document.path if document.path and document.path.parent != PRESET_DIRECTORY else None
    )
    paths = list(dict.fromkeys(map(str, [*([user_file.parent] if user_file else []), Path.cwd()])))
    spec = parse_spec(document)
    try:
        is_passed = model is not None and spec.model == get_model_name(model)
        task = TaskSource(model) if model and is_passed else get_task_source(spec.model, paths)
        task_spec = load_task_spec(task, spec)
        _check_generator(spec, task_spec.is_function)
    except ConfigValidationError as invalid:
        raise document.build_error([invalid]) from None
    except InputError as error:
        raise document.build_error([ConfigValidationError(("model",), str(error))]) from None
    origin = {
        "file": str(user_file) if user_file else None,
        "overrides": list(overrides),
        "folders": paths,
        "defaults": task_spec.defaults,
        "content": file_content if user_file else None,
        "code": _compute_fingerprints(spec.model, task),
        "id": uuid.uuid4().hex,
    }
    if task_spec.is_function:
        has_evaluator = task.load_evaluator() is not None
        origin["function"] = {"has_evaluator": has_evaluator, "directory": str(Path.cwd())}
    config = resolve_config(
        document, task_spec, task, origin, partial(_get_best_params, repository)
    )
    # Not in resolve_config, so that a search recorded with such a space still resumes.
    varied = [name for name, entry in config.space.distributions.items() if entry.size > 1]
    if errors := task_spec.find_ineffective_hyperparameters(varied, config.spec.objective):
        raise document.build_error(errors)
    try:
        load_warm_start(config, repository)
    except InputError as error:
        raise document.build_error([ConfigValidationError(("warm_start",), str(error))]) from None
    return config


def load_warm_start(config: SearchConfig, repository: RecordRepository) -> None:
    """Add each search in `warm_start` to `config.origin`, unless it is already there."""
    if not config.spec.warm_start:
        return
    if config.spec.sampler != "gp":
        raise InputError(f"`sampler: {config.spec.sampler}` cannot use it. Remove one of the two.")
    sources = config.origin.setdefault("warm_start", {})
    for name in config.spec.warm_start:
        if name not in sources:
            record = repository.open(name)
            sources[name] = summarize_source(
                config, record.get_trials(), record.get_search().direction
            )
            if not sources[name]:
                raise InputError(f"The search {name} has no scored trial. Resume it first.")


@_wrap_search_file_errors()
def load_recorded_config(
    row: SearchRow,
    trials: int | None = None,
    data: str | Path | None = None,
    model: Model | None = None,
) -> SearchConfig:
    """Rebuild the configuration from `row`. `model` is needed if it is not importable by name."""
    document = Document(f"The recorded search {row.name}", copy.deepcopy(row.spec))
    if trials is not None:
        document.set_value(("budget", "trials"), trials, "--trials")
    if data is not None and "function" in row.origin and not row.spec["data"]:
        raise InputError(f"{row.name} ran without `data`, so --data cannot relocate it. Omit it.")
    if data is not None:
        document.set_value(("data",), to_absolute_location(str(data)), "--data")
    task = _get_recorded_task(row, model)
    task_spec = load_task_spec(task, parse_spec(document))
    function = row.origin.get("function")
    if task_spec.is_function != bool(function) or (
        function and function["has_evaluator"] != (task.load_evaluator() is not None)
    ):
        raise InputError(
            f"{row.model} has changed between a task, a function and a function with an "
            f"evaluator, since {row.name} started. Restore it, or start a new search."
        )
    # Hyperparameters added after the search was recorded use their defaults and are not compared.
    changed = [
        n
        for n, old in row.origin["defaults"].items()
        if not is_same_value(task_spec.defaults.get(n, ...), old)
    ]
    if changed:
        raise InputError(
            f"The space of {row.name} has changed: the model's default for {', '.join(changed)} "
            "is not what was recorded. Restore the model, or start a new search."
        )
    if changed := find_code_changes(row, model)[1]:
        raise InputError(
            f"The code of {row.name} has changed: {', '.join(changed)} is not what its trials ran. "
            "Restore the code, or start a new search. If the edit cannot affect any recorded "
            f"score, accept it with `tidetune resume {row.name} --accept-code-change`."
        )
    return resolve_config(document, task_spec, task, row.origin)


def _get_recorded_task(row: SearchRow, model: Model | None) -> TaskSource:
    paths = [*row.origin["folders"], str(Path.cwd())]
    return TaskSource(model) if model else get_task_source(row.model, paths)


def _compute_fingerprints(model: str, task: TaskSource) -> dict[str, str]:
    if model in BUILTIN_TASKS:
        return {}
    loaded = task.load_model()
    return compute_code_fingerprints(model, None if isinstance(task.reference, str) else loaded)


def find_code_changes(row: SearchRow, model: Model | None) -> tuple[dict[str, str], list[str]]:
    """Return the current code fingerprints, and the names of those that differ from the record."""
    current = _compute_fingerprints(row.model, _get_recorded_task(row, model))
    # A module that only one side has is an installed library on the other, as on a cluster.
    recorded = row.origin.get("code", {})
    return current, [name for name in current if recorded.get(name, current[name]) != current[name]]


@_wrap_search_file_errors()
def apply_file_edits(
    row: SearchRow,
    record: Record,
    model: Model | None,
    options: Mapping[str, str],
    log: Callable[[str], None],
) -> None:
    """Apply later edits of the search file to `row`, or raise InputError.

    `options` maps a key to the command-line option that takes precedence over the file.
    """
    source, overrides = row.origin["file"], row.origin["overrides"]
    if not source:
        return
    if not Path(source).is_file():
        log(f"{source} no longer exists. Resuming {row.name} as recorded.")
        return
    document, old_content = _load_document(source), row.origin.get("content")
    content = to_json_value(document.content)
    if is_same_value(content, old_content):
        return
    task = _get_recorded_task(row, model)
    epochs = load_task_spec(task, SearchFile.model_validate(row.spec)).epochs
    spec = parse_spec(_apply_overrides(document, overrides))
    new_values = to_json_value(edits.get_written_values(spec, epochs))
    if old_content is None:
        old_values = edits.infer_written_values(row, spec, new_values, log)
    else:
        old_document = _apply_overrides(Document(source, copy.deepcopy(old_content)), overrides)
        old_values = edits.get_written_values(parse_spec(old_document), epochs)
    changes = edits.find_edits(to_json_value(old_values), new_values)
    trials = record.get_trials()
    is_space_edited = any(key.startswith("space.") for key in changes)
    narrowed_names = _apply_space(row, document, task, trials) if is_space_edited else []
    edits.check_edits(row, changes, trials, bool(record.get_confirmations()), narrowed_names)
    options = {text.partition("=")[0].strip(): f"--set {text}" for text in overrides} | dict(
        options
    )
    for key in edits.find_edits(*map(edits.flatten_keys, (old_content or content, content))):
        if option := options.get(key) or options.get(key.partition(".")[0]):
            log(f"{key} was edited in {source}, but {option} takes precedence.")
            changes.pop(key, None)
    if changes.get("budget.epochs", 0) > row.spec["budget"]["epochs"]:
        request_epoch_extension(row)
    recorded = Document(source, row.spec)
    for key, value in changes.items():
        section = key.partition(".")[0]
        if section == "space":
            pass  # `_apply_space` has replaced the whole section
        elif key == section:
            recorded.set_value((key,), spec.model_dump(mode="json")[key], source)
        elif section not in changes:
            recorded.set_value(tuple(key.split(".")), value, source)
        else:
            continue
        log(f"Applying {key}: {json.dumps(value)} from {source}.")
    row.origin["content"] = content
    if (
        is_space_edited
        and "budget.trials" not in options
        and row.spec["budget"]["trials"] <= len(trials)
    ):
        log(
            "The trial budget is spent. Raise budget.trials, or pass --trials, to sample the space."
        )


def _apply_space(
    row: SearchRow, document: Document, task: TaskSource, trials: Sequence[TrialRow]
) -> list[str]:
    """Copy the `space` of `document` to `row`, or return the hyperparameters that it narrows."""
    all_names = {"space": row.spec["space"] | parse_spec(document).space}
    task_spec = load_task_spec(task, SearchFile.model_validate(row.spec | all_names))
    old = resolve_config(Document(document.label, copy.deepcopy(row.spec)), task_spec, task, {})
    document.normalize_keys(("space",), task_spec.hyperparameters)
    spec = parse_spec(document)
    space = parse_space(spec, task_spec, ErrorCollector(document))
    recorded = [*old.initial_params, *(old.space.restore_params(trial.params) for trial in trials)]
    if narrowed_names := find_narrowed_names(old.space, space, recorded):
        return narrowed_names
    row.spec["space"] = to_json_value(spec.space)
    # The baseline takes the value of a shared hyperparameter only while that is fixed.
    if old.baseline is not None:
        row.spec["baseline"] |= {
            name: old.baseline[name]
            for name in (*old.space.distributions, *space.distributions)
            if task_spec.hyperparameters[name].shared
        }
    if spec.sampler == "grid" and not spec.budget.trials and space.combination_count <= MAX_GRID:
        known_keys = set(map(get_params_key, (old.baseline or {}, *old.space.iter_grid())))
        row.spec["budget"]["trials"] += len(
            set(map(get_params_key, space.iter_grid())) - known_keys
        )
    return []


def _check_generator(spec: SearchFile, is_function: bool) -> None:
    if is_function and spec.generate:
        raise ConfigValidationError(("generate",), "only built-in models have one. Remove it.")
    if spec.data or is_function:
        return
    if spec.model not in BUILTIN_TASKS:
        raise ConfigValidationError(
            ("data",), "a custom task needs data. Add `data:`, or pass --data."
        )
    defaults = get_generator_defaults(spec.model) if spec.generate else {}
    for key, value in spec.generate.items():
        if key not in defaults:
            raise ConfigValidationError(
                ("generate", key), f"unknown key. {format_suggestion(key, defaults)}"
            )
        if type(defaults[key]) is int and type(value) is not int:
            raise ConfigValidationError(("generate", key), "expected an integer.")


def _get_best_params(repository: RecordRepository, name: str) -> Params:
    try:
        record = repository.open(name)
    except UnknownSearchError as error:
        raise LookupError(str(error)) from None
    number = record.get_search().best
    best = None if number is None else record.get_trial(number)
    if best is None:
        raise LookupError(f"the search {name} has no completed trial. Resume it first.")
    return best.params
