"""Finds the tools, calls and results that Hermes and Glaive write inside the text of messages."""

import json
import re
from typing import Any

from read_twice.chat.tools import Tool, ToolCall, read_calls, read_tools
from read_twice.data.cells import decoded
from read_twice.support.checks import require

OPENING = re.compile(r"<(tool_call|functioncall|function_call)>\s*")
GLAIVE_QUOTES = re.compile(r"""\A(\{[^']*"arguments":\s*)'(\{.*\})'(\s*\})\s*\Z""", re.DOTALL)
GLAIVE_LEAD = re.compile(r"access to the following functions\. Use them if required -\s*(?=\{)")
TOOLS_OPENING = re.compile(r"<tools>\s*(?=[\[{])")


def split_thought(text: str) -> tuple[str, str]:
    """A reply's opening reasoning block, whose tags are only talk, and the rest."""
    thought, end, rest = text.partition("</think>")
    return (thought + end, rest) if end and thought.lstrip().startswith("<think>") else ("", text)


def split_calls(text: str) -> tuple[str, list[ToolCall]]:
    """A reply's text without its calls, and the calls."""
    thought, rest = split_thought(text)
    said, calls, position = [thought], [], 0
    while opening := OPENING.search(rest, position):
        said.append(rest[position : opening.start()])
        value, position = _enclosed(rest, opening.end(), opening[1])
        found = read_calls(value, f"The text in <{opening[1]}>")
        require(found, f"A <{opening[1]}> holds no call.")
        calls += found
    return ("".join([*said, rest[position:]]).strip(), calls) if calls else (text, [])


def _enclosed(text: str, start: int, tag: str) -> tuple[Any, int]:
    """The value at `start`, and the end of its closing tag. JSON is tried first, since a string may hold that tag."""
    closing = f"</{tag}>"
    values, end = _json_values(text, start)
    if values:
        listed = [item for value in values for item in (value if isinstance(value, list) else [value])]
        return listed, end + len(closing) * text.startswith(closing, end)
    end = found if (found := text.find(closing, start)) >= 0 else len(text)
    written = text[start:end]
    # Glaive puts the arguments' JSON between single quotes, and escapes nothing.
    unquoted, _ = _json_values(GLAIVE_QUOTES.sub(r"\1\2\3", written), 0)
    return unquoted or decoded(written, f"The text in <{tag}>"), end + len(closing)


def _json_values(text: str, position: int) -> tuple[list[Any], int]:
    """The objects and lists that follow one another from `position` on, and where they end."""
    values, decoder, gap = [], json.JSONDecoder(strict=False), re.compile(r"\S|\Z")
    while text.startswith(("{", "["), position):
        try:
            value, end = decoder.raw_decode(text, position)
        except (ValueError, RecursionError):
            break
        values.append(value)
        position = next(gap.finditer(text, end)).start()
    return values, position


def lists_tools(text: str) -> bool:
    return bool(TOOLS_OPENING.search(text) or GLAIVE_LEAD.search(text))


def split_tools(text: str) -> tuple[str, list[Tool]]:
    """A system message without the definitions that it lists, and those."""
    if opening := TOOLS_OPENING.search(text):
        start, (listed, end) = opening.start(), _enclosed(text, opening.end(), "tools")
    elif lead := GLAIVE_LEAD.search(text):
        start, (listed, end) = lead.end(), _json_values(text, lead.end())
        require(not text.startswith("{", end), "A function in the system message is not valid JSON.")
    else:
        return text, []
    return (text[:start] + text[end:]).strip(), read_tools(listed, "The tools in the system message")


def split_results(text: str) -> list[str]:
    """The results in a tool's message, without their tags."""
    inner = text.strip()
    if not (inner.startswith("<tool_response>") and inner.endswith("</tool_response>")):
        return [text]
    inner = inner.removeprefix("<tool_response>").removesuffix("</tool_response>")
    return [result.strip() for result in re.split(r"</tool_response>\s*<tool_response>", inner)]
