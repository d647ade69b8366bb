"""A JSON Schema of the search file, for completion in editors."""

from collections.abc import Mapping
from typing import Any

from tidetune.search_spaces.branches import MAX_BRANCHES
from tidetune.search_spaces.hyperparameters import HyperparameterSpec, TaskSpec
from tidetune.search_spaces.schema import MAX_WARM_START_SOURCES, SearchFile

_TYPES = {
    "bool": "boolean",
    "int": "integer",
    "float": "number",
    "str": "string",
    "list": "array",
    "dict": "object",
}
_LIMITS = {
    "min": "minimum",
    "max": "maximum",
    "above": "exclusiveMinimum",
    "below": "exclusiveMaximum",
}


def build_json_schema(models: Mapping[str, TaskSpec]) -> dict[str, Any]:
    """Return the schema, including the hyperparameters and metrics of each entry in `models`."""
    schema = SearchFile.model_json_schema()
    keys = schema["properties"]
    for name in ("stopping", "screen", "confirm"):
        keys[name]["anyOf"].append({"type": "boolean"})
    keys["start_from"]["type"] = ["array", "object", "string"]
    keys["constraints"]["type"] = ["array", "string"]
    keys["warm_start"] |= {"type": ["array", "string"], "maxItems": MAX_WARM_START_SOURCES}
    keys["model"]["examples"] = list(models)
    schema["allOf"] = [
        {"if": {"properties": {"model": {"const": name}}}, "then": _build_task_schema(task_spec)}
        for name, task_spec in models.items()
    ]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _build_task_schema(task_spec: TaskSpec) -> dict[str, Any]:
    def build_closed_object(properties: dict[str, Any]) -> dict[str, Any]:
        return {"properties": properties, "additionalProperties": False}

    return {
        "properties": {
            "space": build_closed_object(
                {
                    name: _build_entry_schema(spec)
                    for name, spec in task_spec.hyperparameters.items()
                }
            ),
            "baseline": build_closed_object(
                {
                    name: _build_value_schema(spec)
                    for name, spec in task_spec.hyperparameters.items()
                }
            ),
            "objective": build_closed_object(
                {name: {"default": direction} for name, direction in task_spec.metrics.items()}
            ),
        }
    }


def _build_value_schema(spec: HyperparameterSpec) -> dict[str, Any]:
    if spec.choices:
        return {"enum": list(spec.choices)}
    if not spec.is_typed:
        return {}
    limits = {key: getattr(spec, name) for name, key in _LIMITS.items()}
    types = [_TYPES[spec.type_name], *(["null"] if spec.accepts_null else [])]
    return {"type": types} | {key: limit for key, limit in limits.items() if limit is not None}


def _build_entry_schema(spec: HyperparameterSpec) -> dict[str, Any]:
    value = _build_value_schema(spec)
    values = {"type": "array", "items": value, "minItems": 1}
    bounds = values | {"minItems": 2, "maxItems": 2}
    log = {"anyOf": [bounds, {"type": "boolean"}]}
    forms = {"int": bounds, "float": bounds, "log": log, "choice": values, "value": value}
    options = {"step": {"type": "number"}, "when": {"type": "string"}, "prior": value}
    long_form = {"type": "object", "properties": forms | options, "additionalProperties": False}
    branch = {"anyOf": [value, values, long_form]}
    branches = {"type": "array", "items": branch, "maxItems": MAX_BRANCHES}
    branches["contains"] = {"type": "object", "required": ["when"]}
    return {
        "description": spec.help,
        "default": spec.default,
        "anyOf": [*branch["anyOf"], branches],
    }
