"""Reads the definitions of tools, and calls to them."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from read_twice.data.cells import Unfilled, decoded, require_object
from read_twice.support.checks import require

Tool = dict[str, Any]  # its `name`, and perhaps a `description` and a JSON Schema as `parameters`
ToolCall = dict[str, Any]  # as OpenAI's, with an object as the function's `arguments`


def read_tools(value: Any, name: str) -> list[Tool]:
    return [read_tool(tool) for tool in _listed(value, name)]


def read_tool(given: Any) -> Tool:
    """OpenAI's, with or without the wrapper, MCP's, Anthropic's, xLAM's, Seal-Tools', or a typed Python function."""
    if hasattr(given, "model_dump"):  # as MCP's and OpenAI's libraries hold them
        given = given.model_dump(by_alias=True)
    given = _from_function(given) if callable(given) else decoded(given, "A tool")
    require_object(given, "A tool")
    if given.get("api_name"):
        names = {"name": given["api_name"], "description": given.get("api_description") or ""}
        given = names | {key: given.get(key) for key in ("parameters", "required")}
    tool = {key: item for key, item in _unwrapped(given).items() if item is not None and key != "type"}
    require(isinstance(tool.get("name"), str) and tool["name"], "Each tool needs a `name`.")
    for key in {"input_schema", "inputSchema"} & tool.keys():
        tool.setdefault("parameters", tool.pop(key))
    if "parameters" in tool:
        tool["parameters"] = _schema(tool)
    return tool


def _from_function(function: Callable[..., Any]) -> dict[str, Any]:
    """transformers wants a docstring that describes every argument, and here types alone will do."""
    try:
        with suppress(DocstringParsingException):
            return get_json_schema(function)
        described = functools.wraps(function)(lambda: None)
        listed = "".join(f"\n    {name}: {name}" for name in inspect.signature(function).parameters)
        summary = (inspect.getdoc(function) or function.__name__).partition("\nArgs:")[0]
        described.__doc__ = f"{summary}\n\nArgs:{listed}"
        return get_json_schema(described)
    except (TypeHintParsingException, DocstringParsingException) as error:
        raise ValueError(
            f"The function {function.__name__} cannot be a tool ({error}). Give its JSON Schema."
        ) from None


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
    declared, required, kept = schema.get("properties"), schema.get("required"), {}
    declared, required = (
        declared if isinstance(declared, Mapping) else {},
        required if isinstance(required, list) else [],
    )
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
