"""Reads the definitions of tools, and calls to them."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils import get_json_schema

from read_twice.data.cells import decoded, require_object
from read_twice.support.checks import require

Tool = dict[str, Any]  # its `name`, and perhaps a `description` and a JSON Schema as `parameters`
ToolCall = dict[str, Any]  # as OpenAI's, with an object as the function's `arguments`


def read_tools(value: Any, name: str) -> list[Tool]:
    return [read_tool(tool) for tool in _listed(value, name)]


def read_tool(given: Any) -> Tool:
    """OpenAI's, with or without the wrapper, xLAM's, Seal-Tools', or a Python function."""
    given = get_json_schema(given) if callable(given) else decoded(given, "A tool")
    require_object(given, "A tool")
    if given.get("api_name"):
        names = {"name": given["api_name"], "description": given.get("api_description") or ""}
        given = names | {key: given.get(key) for key in ("parameters", "required")}
    tool = {key: item for key, item in _unwrapped(given).items() if item is not None and key != "type"}
    require(isinstance(tool.get("name"), str) and tool["name"], "Each tool needs a `name`.")
    if "input_schema" in tool:
        tool.setdefault("parameters", tool.pop("input_schema"))
    if "parameters" in tool:
        tool["parameters"] = _schema(tool)
    return tool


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
    call = {"type": "function", "function": {"name": name, "arguments": dict(arguments or {})}}
    return call if given.get("id") is None else {"id": given["id"]} | call


def as_declared(call: ToolCall, tools: Sequence[Tool]) -> ToolCall:
    """Undoes what a trip through Arrow leaves in arguments: other tools' parameters as nulls, and 3.0 for 3."""
    function = call["function"]
    tool = next((tool for tool in tools if tool["name"] == function["name"]), None)
    if tool is None:
        return call
    declared, arguments = tool.get("parameters", {}).get("properties", {}), {}
    for name, value in function["arguments"].items():
        wants_integer = isinstance(declared.get(name), Mapping) and declared[name].get("type") in ("integer", "int")
        if value is not None or name in declared:
            arguments[name] = int(value) if wants_integer and isinstance(value, float) and value.is_integer() else value
    return call | {"function": function | {"arguments": arguments}}


def _listed(value: Any, name: str) -> Sequence[Any]:
    value = decoded(value, name)
    require(isinstance(value, list | tuple | Mapping | None), f"{name} must be a list.")
    return [value] if value and isinstance(value, Mapping) else value or []


def _unwrapped(given: Mapping[str, Any]) -> Mapping[str, Any]:
    return given["function"] if isinstance(given.get("function"), Mapping) else given
