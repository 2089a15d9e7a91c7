"""Reads the definitions of tools and calls to them, and turns their parameters into JSON Schemas."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils.chat_template_utils import parse_google_format_docstring

from read_twice.support.checks import require
from read_twice.text.tables import Unfilled, decoded, require_object

Tool = dict[str, Any]  # its `name`, and perhaps a `description` and a JSON Schema as `parameters`
ToolCall = dict[str, Any]  # as OpenAI's, with an object as the function's `arguments`
CHOICES = re.compile(r"\s*\(choices:\s*(.*?)\)\s*$", re.IGNORECASE)  # as transformers reads them in a docstring


def read_tools(value: Any, name: str) -> list[Tool]:
    return [read_tool(tool) for tool in _listed(value, name)]


def read_tool(given: Any) -> Tool:
    """OpenAI's, with or without the wrapper, MCP's, Anthropic's, xLAM's, Seal-Tools', or a typed Python function."""
    if hasattr(given, "model_dump") and not callable(given):  # as MCP's and OpenAI's libraries hold them
        given = given.model_dump(by_alias=True)
    given = _from_function(given) if callable(given) else decoded(given, "A tool")
    require_object(given, "A tool")
    if given.get("api_name"):
        names = {"name": given["api_name"], "description": given.get("api_description") or ""}
        given = names | {key: given.get(key) for key in ("parameters", "required")}
    tool = {key: item for key, item in _unwrapped(given).items() if item is not None and key != "type"}
    require(isinstance(tool.get("name"), str) and tool["name"], "Each tool needs a `name`.")
    if given.get("annotations") is not None:  # MCP's, which may stand beside OpenAI's wrapper
        tool.setdefault("annotations", given["annotations"])
    for key in {"input_schema", "inputSchema"} & tool.keys():
        tool.setdefault("parameters", tool.pop(key))
    if "parameters" in tool:
        tool["parameters"] = _schema(tool)
    return tool


def _from_function(function: Any) -> dict[str, Any]:
    """pydantic gives the schema of its types, and its docstring may describe its arguments in Google's style."""
    from pydantic import PydanticUserError, TypeAdapter

    name = getattr(function, "__name__", repr(function))
    refusal = f"The function {name} cannot be a tool ({{}}). Give its JSON Schema."
    for parameter in inspect.signature(function).parameters.values():
        require(parameter.annotation is not parameter.empty, refusal.format(f"`{parameter.name}` has no type"))
    try:
        schema = TypeAdapter(function).json_schema()
    except (PydanticUserError, NameError) as error:
        raise ValueError(refusal.format(str(error).splitlines()[0])) from None
    require(schema.get("type") != "array", refusal.format("it takes arguments only by position"))
    summary, described, _ = parse_google_format_docstring(inspect.getdoc(function) or name)
    for key, item in schema.get("properties", {}).items():
        item.pop("title", None)
        about = described.get(key) or item.get("description") or key
        if choices := CHOICES.search(about):
            item["enum"] = decoded(choices[1], f"The choices of `{key}`")
        item["description"] = CHOICES.sub("", about)
    if schema.get("additionalProperties") is False:  # as is any object that lists its keys
        del schema["additionalProperties"]
    return {"name": name, "description": summary or name, "parameters": {"type": "object"} | schema}


def _schema(tool: Tool) -> dict[str, Any]:
    what = f"The `parameters` of {tool['name']}"
    schema = decoded(tool["parameters"], what) or {}
    require_object(schema, what)
    schema = {key: item for key, item in schema.items() if item is not None}
    if _is_bare_table(schema):
        needed = [
            name for name, item in schema.items() if "default" not in item and "optional" not in str(item.get("type"))
        ]
        required = decoded(tool.pop("required", None), f"`required` of {tool['name']}")
        schema = {"type": "object", "properties": schema, "required": needed if required is None else required}
    if "properties" in schema:
        require(isinstance(schema["properties"], Mapping), f"{what} must have an object as their `properties`.")
        schema["properties"] = {name: item for name, item in schema["properties"].items() if item is not None}
    return schema


def _is_bare_table(schema: dict[str, Any]) -> bool:
    """xLAM and Seal-Tools map each name straight to its description, and a parameter may be named "properties"."""
    if not schema or not all(isinstance(item, Mapping) for item in schema.values()):
        return False
    return "properties" not in schema or isinstance(schema["properties"].get("type"), str)


def read_calls(value: Any, name: str) -> list[ToolCall]:
    return [_call(decoded(call, "A call")) for call in _listed(value, name)]


def _call(given: Any) -> ToolCall:
    require_object(given, "A call")
    function = _unwrapped(given)
    name = function.get("name") or function.get("api")
    require(isinstance(name, str) and name, "Each call needs the `name` of its function.")
    keys = [key for key in ("arguments", "parameters", "args", "input") if function.get(key) is not None]
    others = {key for key, item in function.items() if item is not None} - {"name", "api", "id", "type", "responses"}
    require(keys or not others, f"The call to {name} must have its {', '.join(sorted(others))} inside `arguments`.")
    what = f"The `arguments` of the call to {name}"
    arguments = decoded(decoded(function[keys[0]], what), what) if keys else None  # some files encode them twice
    require_object({} if arguments is None else arguments, what)
    call = {
        "type": "function",
        "function": {
            "name": name,
            "arguments": arguments if isinstance(arguments, Unfilled) else dict(arguments or {}),
        },
    }
    return call if given.get("id") is None else {"id": given["id"]} | call


def as_declared(call: ToolCall, tools: Sequence[Tool]) -> ToolCall:
    """Undoes what a trip through Arrow does to arguments, which is to add other calls' as nulls, and turn 3 to 3.0."""
    function = call["function"]
    tool = next((tool for tool in tools if tool["name"] == function["name"]), None)
    if tool is None:
        return call
    return call | {"function": function | {"arguments": _as_declared(function["arguments"], tool.get("parameters"))}}


def _as_declared(value: Any, schema: Any, is_from_arrow: bool = False) -> Any:
    schema = schema if isinstance(schema, Mapping) else {}
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        is_whole = schema.get("type") in ("integer", "int") or (is_from_arrow and schema.get("type") != "float")
        return int(value) if is_whole else value
    if isinstance(value, list):
        return [_as_declared(item, schema.get("items"), is_from_arrow) for item in value]
    if not isinstance(value, Mapping):
        return value
    declared = schema.get("properties")
    required = schema.get("required")
    kept = {}
    declared = declared if isinstance(declared, Mapping) else {}
    required = required if isinstance(required, list) else []
    for name in value.keys_before if isinstance(value, Unfilled) else value:
        if value.get(name) is not None:
            kept[name] = _as_declared(value[name], declared.get(name), isinstance(value, Unfilled))
        elif (
            (name in value and name in declared)
            or name in required
            or _may_be_null(declared.get(name))
            or (name in value and "properties" not in schema)
        ):
            kept[name] = None
    return kept


def _may_be_null(schema: Any) -> bool:
    if not isinstance(schema, Mapping):
        return False
    return (
        bool(schema.get("nullable"))
        or "null" in str(schema.get("type"))
        or any(map(_may_be_null, schema.get("anyOf") or ()))
    )


def _listed(value: Any, name: str) -> Sequence[Any]:
    value = decoded(value, name)
    require(isinstance(value, list | tuple | Mapping | None), f"{name} must be a list.")
    return [value] if value and isinstance(value, Mapping) else value or []


def _unwrapped(given: Mapping[str, Any]) -> Mapping[str, Any]:
    return given["function"] if isinstance(given.get("function"), Mapping) else given


Schema = dict[str, Any]

TYPE_NAMES = {  # other data sets' names for BFCL's types
    "str": "string", "int": "integer", "number": "float", "bool": "boolean", "list": "array", "object": "dict",
}  # fmt: skip
SCHEMA_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}  # JSON Schema's, for BFCL's
JSON_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")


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


def standard_schema(schema: Any) -> Any:
    """With JSON Schema's names for types.

    Only keywords that hold schemas are followed, so a default value or an example stays as it is.
    """
    if not isinstance(schema, Mapping):
        return schema
    result = dict(schema)
    if isinstance(result.get("type"), str) and result["type"] not in JSON_TYPES:
        kind = type_name(result["type"])
        result["type"] = SCHEMA_TYPES.get(kind, kind)
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs", "definitions") and isinstance(value, Mapping):
            result[keyword] = {name: standard_schema(item) for name, item in value.items()}
        elif keyword in ("anyOf", "oneOf", "prefixItems") and isinstance(value, list):
            result[keyword] = list(map(standard_schema, value))
        elif keyword in ("items", "additionalProperties"):
            result[keyword] = standard_schema(value)
    return result


def in_json_schema(tool: Tool) -> Tool:
    """As chat templates take it."""
    parameters = standard_schema(tool.get("parameters") or {"type": "object", "properties": {}})
    return {"name": tool["name"], "description": tool.get("description", ""), "parameters": parameters}
