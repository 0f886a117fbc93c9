"""Turns a model into the structural schema that the API server wants.

A field marks a null that means something with `json_schema_extra={"nullable": True}`.
"""

import re
from functools import cache

from pydantic import BaseModel

from guildry.spec.base import JsonObject

OPEN = "x-kubernetes-preserve-unknown-fields"
_KEPT = (
    *("description", "type", "enum", "pattern", "required", "nullable"),
    *(
        "minimum",
        "maximum",
        "minLength",
        "maxLength",
        "minItems",
        "maxItems",
        "minProperties",
        "maxProperties",
    ),
)


@cache
def structural_schema(model: type[BaseModel]) -> JsonObject:
    """Without defaults: a default filled in by the API server would override a class's attribute."""
    schema = model.model_json_schema()
    return _convert(schema, schema.get("$defs", {}), ())


def _convert(node: JsonObject, definitions: JsonObject, within: tuple[str, ...]) -> JsonObject:
    if reference := node.get("$ref"):
        if reference in within:  # a structural schema can't recurse
            return {**_own_keys(node), "type": "object", OPEN: True}
        target = definitions[reference.rpartition("/")[2]]
        return {**_convert(target, definitions, (*within, reference)), **_own_keys(node)}
    if union := node.get("anyOf") or node.get("oneOf"):
        choices = [_convert(each, definitions, within) for each in union if each.get("type") != "null"]
        return _admitting_null({**_one_of(choices), **_own_keys(node)})
    result = _own_keys(node)
    values = node.get("additionalProperties")
    if node.get("properties"):
        fields = node["properties"].items()
        result["properties"] = {name: _convert(field, definitions, within) for name, field in fields}
        if values:
            result[OPEN] = True
    elif isinstance(values, dict) and values:
        result["additionalProperties"] = _convert(values, definitions, within)
    elif node.get("type") == "array":
        result["items"] = _convert(node.get("items", {}), definitions, within)
    elif node.get("type", "object") == "object" and "x-kubernetes-int-or-string" not in node:
        result[OPEN] = True
    return result


def _admitting_null(schema: JsonObject) -> JsonObject:
    """The API server holds a null against `enum` even in a nullable field, but not against `pattern`."""
    if schema.get("nullable") and "enum" in schema:
        schema["pattern"] = f"^({'|'.join(map(re.escape, schema.pop('enum')))})$"
    return schema


def _one_of(choices: list[JsonObject]) -> JsonObject:
    """Several shapes can't be told apart structurally, so such a field is left to the models."""
    if len(choices) == 1:
        return choices[0]
    kinds = {choice.get("type") for choice in choices}
    if kinds == {"integer", "string"}:
        return {"x-kubernetes-int-or-string": True}
    return {"type": "object", OPEN: True} if kinds == {"object"} else {OPEN: True}


def _own_keys(node: JsonObject) -> JsonObject:
    result = {key: node[key] for key in _KEPT if key in node}
    result |= {key: value for key, value in node.items() if key.startswith("x-kubernetes-")}
    if "const" in node:
        result["enum"] = [node["const"]]
    for bound in ("Minimum", "Maximum"):
        if f"exclusive{bound}" in node:
            result |= {bound.lower(): node[f"exclusive{bound}"], f"exclusive{bound}": True}
    return result
