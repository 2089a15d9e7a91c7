"""BFCL's rules for whether calls answer a question. Each check gives the name of the first fault, or None."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from read_twice.studies.tools.bfcl import Entry
from read_twice.text.tool_definitions import type_name
from read_twice.tools.calls import Call, parse_as_bfcl, parse_calls

TYPES = {
    "string": str, "any": str, "integer": int, "float": float, "boolean": bool, "array": list, "tuple": list,
    "dict": dict,
}  # fmt: skip
OPTIONAL = ""  # among a parameter's acceptable values, it means that the parameter may be left out


def score(
    entry: Entry, output: str, pool: Collection[str], underscore_names: bool = False, strict: bool = False
) -> dict[str, Any]:
    """The verdict on an output, given the names of the tools that the model was shown.

    With `underscore_names`, the model saw each dot in a name as an underscore. With `strict`, only what BFCL's own
    decoder reads is a call.
    """

    def shown(name: str) -> str:
        return name.replace(".", "_") if underscore_names else name

    schemas = {shown(tool["name"]): tool["parameters"] for tool in entry.tools}
    calls = parse_as_bfcl(output) if strict else parse_calls(output, _text_parameters(schemas))
    if not entry.expected:
        reason = "unwanted_call" if calls else None
    elif calls is None:
        reason = "malformed"
    else:
        reason = _match(calls, [Call(shown(name), key) for name, key in entry.expected], schemas)
    names, offered = sorted(call.name for call in calls or ()), set(map(shown, pool))
    return {
        "correct": reason is None,
        "reason": reason or "correct",
        "names_correct": reason != "malformed" and names == sorted(shown(call.name) for call in entry.expected),
        "hallucinated": not offered.issuperset(names),
        "malformed": reason == "malformed",
    }


def declared_type(described: Any) -> type | None:
    return TYPES.get(type_name(described["type"])) if isinstance(described, dict) and "type" in described else None


def _text_parameters(schemas: dict[str, Any]) -> set[tuple[str, str]]:
    return {
        (function, name)
        for function, schema in schemas.items()
        for name, described in schema.get("properties", {}).items()
        if declared_type(described) is str
    }


def _match(calls: list[Call], expected: list[Call], schemas: dict[str, Any]) -> str | None:
    """Each expected call in turn takes the first unused one that passes. Like BFCL's, this can miss a valid pairing."""
    if len(calls) != len(expected):
        return "wrong_count"
    unused = list(calls)
    for wanted in expected:
        faults = [_check_call(call, wanted, schemas[wanted.name]) for call in unused]
        if None not in faults:
            return faults[0] if len(expected) == 1 else "cannot_find_match"
        del unused[faults.index(None)]
    return None


def _check_call(call: Call, wanted: Call, schema: dict[str, Any]) -> str | None:
    key = wanted.arguments
    properties = schema["properties"]
    if call.name != wanted.name:
        return "wrong_func_name"
    if not call.arguments.keys() >= set(schema.get("required", ())):
        return "missing_required"
    for name, value in call.arguments.items():
        if name not in properties or name not in key:
            return "unexpected_param"
        if fault := _check_argument(value, properties[name], key[name]):
            return fault
    return "missing_optional" if _lacks_needed(call.arguments, key) else None


def _lacks_needed(given: dict[Any, Any], key: dict[str, Any]) -> bool:
    return any(name not in given and OPTIONAL not in acceptable for name, acceptable in key.items())


def _own_type(acceptable: Sequence[Any]) -> type | None:
    return next((type(value) for value in acceptable if value != OPTIONAL), None)


def _check_argument(value: Any, described: dict[str, Any], acceptable: list[Any]) -> str | None:
    declared = declared_type(described) or str
    own = _own_type(acceptable)
    item_type = declared_type(described.get("items"))
    if described.get("type") == "tuple" and type(value) is tuple:
        value = list(value)
    if declared is float and type(value) is int and value.bit_length() < 1024:
        value = float(value)
    if type(value) not in (declared, own):
        return "type_error:simple"
    if type(value) is declared is list and item_type and not any(_fits(value, item_type, one) for one in acceptable):
        return "type_error:nested"

    if own in (None, declared):  # otherwise the key disagrees with its schema, and only equality counts
        if declared is dict:
            return _best([_check_dict(value, one) for one in acceptable if one != OPTIONAL], "value_error:dict_key")
        if declared is list and item_type is dict:
            return _best([_check_dicts(value, one) for one in acceptable], "value_error:list_dict_count")
        if declared is list:
            lists = [list(map(_plain, one)) for one in acceptable if isinstance(one, list | str)]
            return None if list(map(_plain, value)) in lists else "value_error:list/tuple"
        if declared is str:
            return None if _plain(value) in map(_plain, acceptable) else "value_error:string"
    return None if value in acceptable else "value_error:others"


def _fits(items: list[Any], item_type: type, acceptable: Any) -> bool:
    return not isinstance(acceptable, list) or all(type(item) in (item_type, _own_type(acceptable)) for item in items)


def _plain(value: Any) -> Any:
    return re.sub(r"[ ,./\-_*^]", "", value).lower().replace("'", '"') if isinstance(value, str) else value


def _best(faults: list[str | None], otherwise: str) -> str | None:
    return None if None in faults else faults[-1] if faults else otherwise


def _check_dict(value: Any, key: dict[str, Any]) -> str | None:
    if not isinstance(value, dict):
        return "type_error:nested"
    for name, item in value.items():
        if name not in key:
            return "value_error:dict_key"
        if _plain(item) not in map(_plain, key[name]):
            return "value_error:dict_value"
    return "value_error:dict_key" if _lacks_needed(value, key) else None


def _check_dicts(values: list[Any], keys: Any) -> str | None:
    if len(values) != len(keys):
        return "value_error:list_dict_count"
    return next(filter(None, map(_check_dict, values, keys)), None)
