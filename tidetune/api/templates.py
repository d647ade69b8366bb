"""Generate a search file template and its JSON Schema for editor completion."""

import json
import re
from pathlib import Path
from typing import Any

from tidetune.core.errors import InputError
from tidetune.core.registry import BUILTIN_TASKS
from tidetune.core.utils.atomic_write import write_file
from tidetune.core.utils.output_files import check_output_file
from tidetune.search_spaces.document import PRESET_DIRECTORY, Document, list_presets
from tidetune.search_spaces.errors import format_suggestion
from tidetune.search_spaces.hyperparameters import HyperparameterSpec, TaskSpec
from tidetune.search_spaces.json_schema import build_json_schema
from tidetune.search_spaces.task_spec import get_task_source, load_task_spec

SCHEMA_FILE = "tidetune.schema.json"
_SCHEMA_SIGNATURE = re.compile(rb'\{"\$schema": .*"title": "SearchFile".*\}\Z')

_HEADER = """\
# yaml-language-server: $schema={schema}
# A tidetune search. `tidetune check {file}` validates it and estimates the cost.
model: {model}
# data: path/to/dataset   # or s3://bucket/prefix. Without it, a dataset is generated:
generate: {generate}
objective: {objective}   # several give a Pareto front. Metrics: {metrics}
budget: {budget}   # add `time: 2h` for a limit. Trial 0 uses the paper's values.
seed: 0

# An entry is a value, a list to choose from, or a range: {{int: [1, 8]}}, {{float: [0, 0.5]}} or
# {{log: [1e-5, 3e-3]}}. A range may have a `step`, and any entry a condition:
#   warmup_epochs: {{int: [0, 5], when: "batch_size > 32"}}
# A list of such entries gives each branch its own range. The first that matches applies:
#   lr: [{{log: [1e-5, 1e-3], when: "batch_size < 32"}}, {{log: [1e-4, 1e-2], prior: 1e-3}}]
# An omitted hyperparameter keeps the paper's value, which the commented lines show.
space:
"""

_FOOTER = """
constraints: []   # such as "batch_size * lr < 0.5". Candidates that violate one are skipped.
# start_from: earlier-search   # try its best first; or list params, as in [{lr: 0.001}]
# warm_start: [earlier-search]   # the sampler learns from its trials
sampler: tpe   # or random, or grid for an exhaustive sweep
keep: 3   # checkpoints retained per search
confirm: {finalists: 3, seeds: 5}   # retrain the best to measure seed variance; false skips it
"""


def build_search_file_schema() -> dict[str, Any]:
    return build_json_schema(
        {model: load_task_spec(get_task_source(model)) for model in BUILTIN_TASKS}
    )


def write_search_template(preset: str, out: Path | None, overwrite: bool) -> Path:
    """Write `preset` as a commented search file, and SCHEMA_FILE in the same directory."""
    if preset not in list_presets():
        raise InputError(
            f"There is no model or preset {preset!r}. {format_suggestion(preset, list_presets())}"
        )
    path = out or Path(f"{preset}.yaml")
    schema_path = path.parent / SCHEMA_FILE
    if path == schema_path:
        raise InputError(f"{SCHEMA_FILE} is the name of the schema. Give --out a .yaml file.")
    check_output_file(path, overwrite)
    check_output_file(schema_path, overwrite, _SCHEMA_SIGNATURE.match)
    content = Document.open(PRESET_DIRECTORY / f"{preset}.yaml").content
    text = _render_template(content, load_task_spec(get_task_source(content["model"])), path.name)
    write_file(schema_path, json.dumps(build_search_file_schema()))
    return write_file(path, text)


def _render_template(preset: dict[str, Any], task: TaskSpec, file: str) -> str:
    values = {key: _to_yaml(preset[key]) for key in ("model", "generate", "objective", "budget")}
    header = _HEADER.format(
        schema=SCHEMA_FILE, file=file, metrics=", ".join(task.metrics), **values
    )
    lines = [
        _format_line(f"  {name}: {_to_yaml(entry)}", task.hyperparameters[name])
        for name, entry in preset["space"].items()
    ]
    lines += [
        _format_line(f"  # {name}: {_to_yaml(spec.default)}", spec)
        for name, spec in task.hyperparameters.items()
        if name not in preset["space"]
    ]
    return header + "".join(lines) + _FOOTER


def _format_line(entry: str, spec: HyperparameterSpec) -> str:
    choices = f" ({', '.join(map(str, spec.choices))})" if spec.choices else ""
    return f"{entry:<40} # {spec.help}{choices}\n"


def _to_yaml(value: Any) -> str:
    """Serialize `value` as JSON, a subset of YAML, and unquote plain identifiers."""
    return re.sub(r'"([a-z][a-z0-9_]*)"', r"\1", json.dumps(value))
