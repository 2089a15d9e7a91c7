"""Turns a tool's parameters, as data sets and programs write them, into a JSON Schema that a grammar can enforce."""

import functools
import json
import warnings
from collections.abc import Mapping
from typing import Any

from read_twice.chat.tools import Tool
from read_twice.support.checks import require

Schema = dict[str, Any]

TYPE_NAMES = {  # other data sets' names for BFCL's types
    "str": "string", "int": "integer", "number": "float", "bool": "boolean", "list": "array", "object": "dict",
}  # fmt: skip
SCHEMA_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}  # JSON Schema's, for BFCL's
JSON_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
DEFINITIONS = ("$defs", "definitions")
MAX_SCHEMA = 2**20  # characters


def type_name(given: Any) -> str:
    """BFCL's name for a type of JSON Schema, or for one in Python's words, such as `List[int], optional`."""
    name = str(given[0] if isinstance(given, list) and given else given or "any").lower().split("[")[0].split(",")[0]
    return TYPE_NAMES.get(name, name)


def with_type_names(schema: Any, renamed: Mapping[str, str]) -> Any:
    """With BFCL's names for types, or what `renamed` has for those."""
    if not isinstance(schema, dict):
        return schema
    changed = {"type": renamed.get(kind := type_name(schema["type"]), kind)} if "type" in schema else {}
    inner: dict[str, Any] = {"items": with_type_names(schema["items"], renamed)} if "items" in schema else {}
    if isinstance(schema.get("properties"), dict):
        inner["properties"] = {name: with_type_names(item, renamed) for name, item in schema["properties"].items()}
    return schema | changed | inner


def standard_schema(schema: Any, closes_objects: bool = False) -> Any:
    """With JSON Schema's names for types. With `closes_objects`, one that lists its keys may have no others.

    Only keywords that hold schemas are followed, so a default value or an example stays as it is.
    """
    if not isinstance(schema, Mapping):
        return schema
    result, inner = dict(schema), functools.partial(standard_schema, closes_objects=closes_objects)
    if isinstance(result.get("type"), str) and result["type"] not in JSON_TYPES:
        kind = type_name(result["type"])
        result["type"] = SCHEMA_TYPES.get(kind, kind)
    for keyword, value in schema.items():
        if keyword in ("properties", *DEFINITIONS) and isinstance(value, Mapping):
            result[keyword] = {name: inner(item) for name, item in value.items()}
        elif keyword in ("anyOf", "oneOf", "prefixItems") and isinstance(value, list):
            result[keyword] = list(map(inner, value))
        elif keyword in ("items", "additionalProperties"):
            result[keyword] = inner(value)
    is_extended = any(keyword in schema for keyword in ("allOf", "anyOf", "oneOf", "$ref", "patternProperties"))
    if closes_objects and schema.get("properties") and not is_extended:
        result.setdefault("additionalProperties", False)
    return result


def in_json_schema(tool: Tool) -> Tool:
    """As chat templates take it."""
    parameters = standard_schema(tool.get("parameters") or {"type": "object", "properties": {}})
    return {"name": tool["name"], "description": tool.get("description", ""), "parameters": parameters}


def obstacle_in(schema: Any) -> str | None:
    """Why llguidance cannot enforce all of a schema, if it cannot."""
    text = json.dumps(schema)
    require(len(text) <= MAX_SCHEMA, f"A schema may have at most {MAX_SCHEMA:,} characters. Shorten it.")
    return _obstacle_in(text)


@functools.lru_cache(maxsize=4096)
def _obstacle_in(text: str) -> str | None:
    from llguidance import LLMatcher

    _, remarks = LLMatcher.validate_grammar_with_warnings(f"start: %json {text}")
    return " ".join(remarks[0].split("\n")[0].split(": ", 1)[-1].split())[:200] if remarks else None


def arguments_schema(tool: Tool) -> Schema:
    """What a call's arguments are held to. What cannot be enforced is left free, with a warning that names it.

    In a tool that is `strict`, it is refused instead.
    """
    given = tool.get("parameters") or {}
    schema = {"type": "object"} | standard_schema(given, closes_objects=True)
    require(schema["type"] == "object", f"The `parameters` of {tool['name']} must describe an object.")
    if not given or given.get("properties") == {}:
        schema.setdefault("additionalProperties", False)
    schema.pop("x-guidance", None)
    properties, definitions = dict(schema.get("properties") or {}), definitions_of(schema)
    for name, parameter in properties.items():
        if obstacle := obstacle_in(parameter | definitions if isinstance(parameter, dict) else parameter):
            give_up(tool, f"its parameter `{name}`", obstacle)
            kind = {"type": parameter.get("type")} if isinstance(parameter, dict) else {}
            properties[name] = {} if obstacle_in(kind) else kind
    schema |= {"properties": properties}
    if obstacle := obstacle_in(schema):
        give_up(tool, "its `parameters` as a whole", obstacle)
        required = [name for name in properties if name in (given.get("required") or ())]
        schema = {"type": "object", "properties": properties, "required": required} | definitions
        schema |= {"additionalProperties": not properties}
    return {"type": "object"} if obstacle_in(schema) else schema


def definitions_of(schema: Schema) -> Schema:
    """What a parameter's own schema needs beside it, to stand alone."""
    return {keyword: schema[keyword] for keyword in DEFINITIONS if keyword in schema}


def give_up(tool: Tool, part: str, obstacle: str) -> None:
    message = f"A call to {tool['name']} cannot be held to {part} ({obstacle})."
    require(not tool.get("strict"), f"{message} Change that, or set the tool's `strict` to false.")
    warnings.warn(f"{message} Check that yourself.", stacklevel=2)
