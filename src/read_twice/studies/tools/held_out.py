"""Turns a user's own conversations into questions with answer keys, for BFCL's rules to judge."""

from typing import Any

from read_twice.chat.calls import Call
from read_twice.data.records import Sources
from read_twice.studies.tools.bfcl import Entry, Tool
from read_twice.studies.tools.checker import OPTIONAL, declared_type
from read_twice.studies.tools.conversations import usable_turns
from read_twice.support.checks import require


def held_out_entries(sources: Sources, reports: bool) -> list[Entry]:
    """One for each turn that `tools sft` would train on. With `reports`, it says which records were not used."""
    turns, listed = usable_turns(sources, None, reports)
    known, entries = {tool["name"]: tool for tool in listed}, []
    for number, turn in enumerate(turns, 1):
        tools = {tool["name"]: tool for tool in turn.tools}
        for name, _ in turn.calls:
            require(name in tools or name in known, f"Turn {number} calls {name}, which has no definition. Add one.")
            tools[name] = tools.get(name) or known[name]
        expected = [_answer_key(call, tools[call.name]) for call in turn.calls]
        entries.append(Entry(str(number), turn.request, list(tools.values()), expected, turn.messages[:-1]))
    return entries


def _answer_key(call: Call, tool: Tool) -> Call:
    """A parameter at its default may be written or left out."""
    key = {}
    for name, described in tool["parameters"]["properties"].items():
        is_given, has_default = name in call.arguments, "default" in described
        if is_given or has_default:
            value = call.arguments[name] if is_given else described["default"]
            is_default = has_default and value == described["default"]
            key[name] = [_acceptable(value, described), *[OPTIONAL] * is_default]
    return Call(call.name, key)


def _acceptable(value: Any, described: Any) -> Any:
    """BFCL's keys list the acceptable values inside an object too, and inside a list of objects."""
    if isinstance(value, dict) and declared_type(described) is dict:
        return {name: [item] for name, item in value.items()}
    if isinstance(value, list) and declared_type(described) is list and declared_type(described.get("items")) is dict:
        return [_acceptable(item, described["items"]) for item in value]
    return float(value) if type(value) is int and declared_type(described) is float else value
