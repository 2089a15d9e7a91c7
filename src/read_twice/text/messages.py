"""Reads a list of messages, as OpenAI or ShareGPT spell it, with any calls that Hermes or Glaive write inside them."""

import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

from read_twice.support.checks import require
from read_twice.text.tables import decoded, require_object, require_writable
from read_twice.text.tool_definitions import Tool, ToolCall, read_calls, read_tools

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
    said = [thought]
    calls = []
    position = 0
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
    values = []
    decoder = json.JSONDecoder(strict=False)
    gap = re.compile(r"\S|\Z")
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
        start = opening.start()
        listed, end = _enclosed(text, opening.end(), "tools")
    elif lead := GLAIVE_LEAD.search(text):
        start = lead.end()
        listed, end = _json_values(text, lead.end())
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


# A `role`, text as `content`, and perhaps `tool_calls`, `reasoning_content`, a `weight` of 0, and fields of its own.
Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "ipython"), "tool"),
}
KEYS = ("role", "content", "tool_calls", "tool_call_id", "reasoning_content", "weight", "name")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
WEIGHT_KEYS = ("weight", "loss", "train")  # OpenAI's, ms-swift's and Axolotl's
FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
REASONING_PARTS = ("thinking", "reasoning")
MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "file", "input_file")
GLAIVE_END = "<|endoftext|>"


def read_messages(value: Any, name: str) -> list[Message]:
    value = decoded(value, f"`{name}`")
    require(isinstance(value, list) and value, f"`{name}` must be a list of messages that is not empty.")
    messages = []
    for number, given in enumerate(value, 1):
        try:
            messages.append(_message(given))
        except ValueError as error:
            raise ValueError(f"Message {number} of `{name}`: {error}") from None
    return _with_results_in_order(messages)


def own_keys(message: Message) -> list[str]:
    """The fields that no format describes, which only a chat template can give a meaning."""
    return [key for key in message if key not in KEYS]


def _message(given: Any) -> Message:
    require_object(given, "It")
    fields = {str(key): item for key, item in given.items() if item is not None}
    is_sharegpt = "role" not in fields
    speaker = str(fields.pop("from" if is_sharegpt else "role", None)).strip().lower()
    role = OTHER_ROLES.get(speaker, speaker)
    require(role in ROLES, f"It needs a `role`, one of {', '.join(ROLES)}, not {speaker!r:.40}.")
    require("audio" not in fields, "It has `audio`, and these models read only text.")

    content = fields.pop("content" if "content" in fields else "value", None)
    calls = [call for key in ("tool_calls", "function_call") for call in read_calls(fields.pop(key, None), f"`{key}`")]
    require(role == "assistant" or not calls, "Only the assistant can make calls.")
    refusal = fields.pop("refusal", None)
    thoughts = [fields.pop(key) for key in REASONING_KEYS if isinstance(fields.get(key), str)]
    require(content is not None or calls or refusal, "It needs text as its `content`.")
    text, thought = _text_and_thought(content, role)
    if refusal and refusal != text:
        text = f"{text}\n{refusal}" if text else str(refusal)
    if is_sharegpt and role == "assistant" and text.rstrip().endswith(GLAIVE_END):
        text = text.rstrip().removesuffix(GLAIVE_END).rstrip()
    if speaker == "function_call":
        text, calls = _thought_and_calls(text)

    weights = {key: FLAGS.get(str(fields.pop(key)).lower()) for key in WEIGHT_KEYS if key in fields}
    for key, weight in weights.items():
        require(weight is not None, f"`{key}` must be 0 or 1, not {given[key]!r:.40}.")
    is_context = role == "assistant" and not all(weights.values())
    reasoning = "\n".join(dict.fromkeys(filter(None, [*thoughts, thought])))
    found = {"tool_calls": calls, "reasoning_content": reasoning}
    message = {"role": role, "content": text} | fields | {key: item for key, item in found.items() if item}
    return message | {"weight": 0} if is_context else message


def _thought_and_calls(text: str) -> tuple[str, list[ToolCall]]:
    """LLaMA-Factory's `function_call` holds JSON, perhaps in tags or after a reasoning block."""
    thought, rest = split_thought(text)
    if rest.lstrip().startswith("<"):
        thought, calls = split_calls(text)
    else:
        calls = read_calls(rest, "A `function_call`")
    require(calls, "A `function_call` holds no call.")
    return thought, calls


def _text_and_thought(content: Any, role: str) -> tuple[str, str]:
    """Parts are joined, as templates join them. Other values, such as a tool's result, are written as JSON."""
    if content is None or isinstance(content, str):
        return content or "", ""
    parts = content if isinstance(content, list) else [content]
    kinds = [part.get("type") if isinstance(part, Mapping) else None for part in parts]
    is_known = [kind in (*TEXT_PARTS, *MEDIA_PARTS) for kind in kinds]
    if role == "tool":  # a result is data, whose objects may well have a `type`
        are_parts = isinstance(content, list) and all(is_known) and any("text" in part for part in parts)
    else:
        are_parts = any(is_known) or (isinstance(content, list) and all(isinstance(kind, str) for kind in kinds))
    if not are_parts:
        require_writable(content)
        return json.dumps(content, ensure_ascii=False), ""
    texts = list[str]()
    thoughts = list[str]()
    for part, kind in zip(parts, kinds, strict=True):
        require(kind in (*TEXT_PARTS, *REASONING_PARTS), f"It has a part of type {kind!r:.40}, and only text is read.")
        text = part.get(kind) or part.get("text")
        require(isinstance(text, str), f"A part of type {kind!r} needs its `text`.")
        (texts if kind in TEXT_PARTS else thoughts).append(text)
    return "".join(texts), "".join(thoughts)


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """Most templates leave out the ids, so that only its place says which call a result answers."""
    ordered: list[Message] = []
    for are_results, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        calls = ordered[-1].get("tool_calls", ()) if are_results and ordered else ()
        places = {repr(call.get("id")): place for place, call in enumerate(calls)}
        if all(repr(message.get("tool_call_id", "")) in places for message in run):
            run.sort(key=lambda message: places[repr(message["tool_call_id"])])
        ordered += run
    return ordered
