"""Validation against Grafana's JSON Schemas and API specification, in ../shared/grafana."""

import functools
import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft4Validator, Draft7Validator

CONTRACT_DIRECTORY = Path(__file__).parents[4] / "shared" / "grafana"

requires_contracts = pytest.mark.skipif(
    not CONTRACT_DIRECTORY.is_dir(), reason="Grafana's schemas are not in ../shared/grafana"
)


def _relax_any_type(node):
    """Relax `node`: the schemas encode "any" as type object, which rejects strings and arrays."""
    if {} in node.get("oneOf", ()):
        return {
            "oneOf": [{"type": "object"} if variant == {} else variant for variant in node["oneOf"]]
        }
    is_any = node.get("type") == "object" and node.get("additionalProperties") == {}
    return {} if is_any and "properties" not in node else node


@functools.cache
def load_definitions(schema):
    text = (
        CONTRACT_DIRECTORY / "schemas" / f"{schema.replace('-', '')}.jsonschema.json"
    ).read_text()
    definitions_by_name = json.loads(text, object_hook=_relax_any_type)["definitions"]
    # Pin each cell variant's `type`: otherwise several variants match and oneOf fails.
    for variant in definitions_by_name.get("TableCellOptions", {}).get("oneOf", ()):
        type_schema = definitions_by_name[variant["$ref"].rpartition("/")[2]]["properties"]["type"]
        type_schema["const"] = type_schema["default"]
    return definitions_by_name


def validate_schema(value, schema, definition):
    root = {"$ref": f"#/definitions/{definition}", "definitions": load_definitions(schema)}
    Draft7Validator(root).validate(value)


def validate_request(method, path, body):
    """Validate `body` against the specification, additionally rejecting unknown fields."""
    spec = json.loads((CONTRACT_DIRECTORY / "http-api.swagger.json").read_text())
    (operations,) = [
        operations
        for pattern, operations in spec["paths"].items()
        if re.fullmatch(spec["basePath"] + re.sub(r"\{\w+\}", "[a-zA-Z0-9-]{1,40}", pattern), path)
    ]
    parameters = operations[method.lower()].get("parameters", [])
    schemas = [parameter["schema"] for parameter in parameters if parameter["in"] == "body"]
    assert bool(schemas) == (body is not None)
    for schema in schemas:
        command = spec["definitions"][schema["$ref"].rpartition("/")[2]]
        strict_schema = command | {
            "additionalProperties": False,
            "definitions": spec["definitions"],
        }
        Draft4Validator(strict_schema).validate(body)
