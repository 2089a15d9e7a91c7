"""Finds the moments in conversations at which a model must choose its calls, and makes questions of them."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from read_twice.studies.tools.bfcl import Entry, Tool
from read_twice.studies.tools.checker import OPTIONAL, declared_type
from read_twice.support.checks import require
from read_twice.text.conversations import COLUMNS, Conversation, is_tool_record, read_conversation
from read_twice.text.messages import Message, own_keys, split_thought
from read_twice.text.records import Sources
from read_twice.text.tables import require_writable
from read_twice.text.tool_definitions import read_tool
from read_twice.tools.calls import Call, parse_calls, write_calls
from read_twice.training.tally import Tally


class Turn(NamedTuple):
    """A moment to make `calls`. `request` is the conversation so far, and `asked` what the user said in it.

    `messages` are that conversation and the reply, for a model's own template.
    """

    request: str
    asked: list[str]
    tools: list[Tool]
    calls: list[Call]
    messages: Sequence[Message] = ()


def usable_turns(sources: Sources, max_records: int | None, reports: bool) -> tuple[list[Turn], list[Tool]]:
    """As `read_turns`, but bad records are skipped, since huge files have some. With `reports`, it says which."""
    tally = Tally(skips=True)
    turns, listed = read_turns(itertools.islice(sources.records(COLUMNS, tally.refuse), max_records), tally)
    require(turns, " ".join(["The data holds no tool calls.", *tally.warnings()]))
    if reports:
        tally.report()
    return turns, listed


def read_turns(
    records: Iterable[tuple[str, dict[str, Any]]], tally: Tally | None = None
) -> tuple[list[Turn], list[Tool]]:
    """Every turn with calls, every first reply without one, and the tools that have records of their own.

    `tally` counts what is not used, and says whether a bad record is an error, as it is by default.
    """
    turns = list[Turn]()
    listed = list[Tool]()
    tally = tally or Tally()
    for place, record in records:
        with tally.reading(f"{place}: not a tool-calling record"):
            if is_tool_record(record):
                require_writable(tool := read_tool(record))
                listed.append(_in_bfcl_form(tool))
            else:
                conversation = read_conversation(record).with_tags_read()
                found, remarks = _turns(conversation)
                tally.count(place, remarks, conversation.unread)
                turns += found
    return turns, listed


def _in_bfcl_form(tool: Tool) -> Tool:
    schema = tool.get("parameters", {})
    lists_them = "properties" in schema or isinstance(schema.get("type"), str) or not schema
    require(lists_them, f"The `parameters` of {tool['name']} must be a JSON Schema with `properties`.")
    properties = {
        name: item if isinstance(item, Mapping) else {"type": item if isinstance(item, str) else "any"}
        for name, item in schema.get("properties", {}).items()
    }
    required = schema.get("required", tool.get("required"))
    required = required if isinstance(required, list) else []
    return {
        "name": tool["name"],
        "description": str(tool.get("description") or ""),
        "parameters": {"type": "dict", "properties": properties, "required": required},
    }


def _turns(conversation: Conversation) -> tuple[list[Turn], list[str]]:
    """The turns, and what the record has that they do not use."""
    tools = [_in_bfcl_form(tool) for tool in conversation.tools]
    turns = list[Turn]()
    said = list[tuple[str, str]]()
    messages = list[Message]()
    unused = [f"`{name}`" for name in conversation.options]
    remarks = []
    for message in conversation.messages:
        role = message["role"]
        text = message["content"].strip()
        calls = [Call(**call["function"]) for call in message.get("tool_calls", ())]
        asked = [words for speaker, words in said if speaker == "user"]
        has_replied = any(speaker == "assistant" for speaker, _ in said)
        if role == "assistant" and "weight" in message:
            remarks.append("an answer that is only context")
        elif role == "assistant" and not calls and _writes_a_call(text, tools):
            remarks.append("a call written as a reply's text, which is left out; move it to `tool_calls`")
        elif role == "assistant" and asked and (calls or (tools and not has_replied)):
            lines = (f"{speaker.title()}: {words}" if has_replied else words for speaker, words in said)
            turns.append(Turn("\n\n".join(lines), asked, tools, calls, [*messages, _bare(message)]))
        elif calls:
            remarks.append("a call before the user has spoken, which is only context")
        if calls or text:
            said.append((role, write_calls(calls) if calls else text))
            messages.append(_bare(message))
        unused += _unused(message)
    if not turns and not remarks:
        remarks.append("no call, and no reply to a user who was offered tools; they are left out")
    return turns, remarks + [f"{what}, which these prompts leave out" for what in unused if turns]


def _bare(message: Message) -> Message:
    """Without reasoning, and without text beside a call."""
    role = message["role"]
    text = message["content"]
    if "tool_calls" in message:
        return {"role": role, "content": "", "tool_calls": message["tool_calls"]}
    answers = {key: message[key] for key in ("name", "tool_call_id") if role == "tool" and key in message}
    return {"role": role, "content": (split_thought(text)[1] if role == "assistant" else text).strip()} | answers


def _writes_a_call(text: str, tools: list[Tool]) -> bool:
    """Such a reply must not be learned as "no call"."""
    text = split_thought(text)[1]
    names = {tool["name"] for tool in tools if tool["name"] in text}
    return bool(names) and any(call.name in names for call in parse_calls(text) or ())


def _unused(message: Message) -> list[str]:
    fields = {
        "text beside a call": "tool_calls" in message and message["content"].strip(),
        "reasoning": "reasoning_content" in message,
        "a speaker's `name`": message["role"] != "tool" and message.get("name"),
    }
    return [what for what, is_there in fields.items() if is_there] + [f"`{key}`" for key in own_keys(message)]


def held_out_entries(sources: Sources, reports: bool) -> list[Entry]:
    """One for each turn that `tools sft` would train on. With `reports`, it says which records were not used."""
    turns, listed = usable_turns(sources, None, reports)
    known = {tool["name"]: tool for tool in listed}
    entries = []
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
        is_given = name in call.arguments
        has_default = "default" in described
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
