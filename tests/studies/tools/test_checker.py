"""BFCL's rules."""

import json
from types import SimpleNamespace

from helpers import shared_file
from tool_helpers import tool

from read_twice.studies.tools import bfcl
from read_twice.studies.tools.checker import score
from read_twice.tools.calls import Call, write_calls


def first_values(key):
    def first(acceptable):
        value = next(value for value in acceptable if value != "")
        if isinstance(value, list):
            return [first_values(item) if isinstance(item, dict) else item for item in value]
        return first_values(value) if isinstance(value, dict) else value

    return {name: first(acceptable) for name, acceptable in key.items() if any(value != "" for value in acceptable)}


def test_the_schema_says_what_a_value_in_xml_is():
    entry = SimpleNamespace(tools=[tool("f", a="string", b="integer")], expected=[Call("f", {"a": ["5"], "b": [5]})])
    output = "<function=f><parameter=a>5</parameter><parameter=b>5</parameter></function>"
    assert score(entry, output, ["f"])["correct"]
    assert score(entry, output, ["f"], strict=True)["malformed"]


def test_every_sound_key_passes_in_both_forms():
    folder, failed = str(shared_file("bfcl")), set()
    for entry in (entry for category in bfcl.CATEGORIES for entry in bfcl.read_entries(category, folder)):
        calls = [Call(name, first_values(key)) for name, key in entry.expected]
        for output in (write_calls(calls), json.dumps([call._asdict() for call in calls])):
            failed |= set() if score(entry, output, ())["correct"] else {entry.id}
    assert failed == {"live_simple_106-63-0", "live_simple_112-68-0"}
