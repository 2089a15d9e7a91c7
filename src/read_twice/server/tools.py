"""Honours `tools` and `tool_choice` where the model's calls can be read, and otherwise refuses them."""

import json
import re
from types import SimpleNamespace
from typing import Any, NamedTuple

from transformers.cli.serving.utils import get_response_template

from read_twice.chat.renderer import ASK, MARKER, Renderer
from read_twice.chat.tools import Tool, read_tools
from read_twice.server.fields import Fields
from read_twice.support.checks import require

# A call as Hermes, Qwen and `--chat-template with-tools` write it, up to its arguments and after them.
CALL_START = r'<tool_call>\s*\{\s*"name"\s*:\s*"(?P<name>[^"]+)"\s*,\s*"arguments"\s*:'
CALL_END = "</tool_call>"


class ToolChoice(NamedTuple):
    """The tools of a request.

    Attributes:
        tools: those to show the model.
        must_call: if there are any, the answer starts with a call to one of these names.
        is_single: whether the answer ends with its first call.
    """

    tools: list[Tool]
    must_call: list[str]
    is_single: bool


def read_tool_choice(fields: Fields) -> ToolChoice:
    given, choice = fields.take("tools", []), fields.take("tool_choice", "auto")
    is_single = not fields.flag("parallel_tool_calls", True)
    require(
        isinstance(given, list) and all(isinstance(tool, dict) and tool.get("type") == "function" for tool in given),
        '`tools` must be a list of objects whose `type` is "function". This server runs no tool itself.',
    )
    tools = read_tools(given, "`tools`")
    names = [tool["name"] for tool in tools]
    require(
        not any(tool.get("strict") for tool in tools),
        "This server cannot hold a call's arguments to their schema. Set the tool's `strict` to false.",
    )
    if choice in ("none", "auto"):
        return ToolChoice(tools, [], is_single) if tools and choice == "auto" else ToolChoice([], [], False)
    require(tools, "`tool_choice` asks for a call, but there are no `tools`.")
    if choice == "required":
        return ToolChoice(tools, names, is_single)
    function = choice.get("function", choice) if isinstance(choice, dict) and choice.get("type") == "function" else None
    name = function.get("name") if isinstance(function, dict) else None
    require(name in names, '`tool_choice` must be "none", "auto", "required", or a function that is among `tools`.')
    return ToolChoice(tools, [str(name)], is_single=True)


class CallFormat:
    """How a model writes calls.

    Attributes:
        is_known: whether transformers can find them in an answer by itself.
        opening: if the chat template writes them as CALL_START has it, that text, with MARKER for the name.
    """

    def __init__(self, renderer: Renderer, model_type: str) -> None:
        self.renderer, config = renderer, SimpleNamespace(model_type=model_type)
        config_or_model = SimpleNamespace(model_type=model_type, config=config)  # the releases differ
        template = get_response_template(renderer.tokenizer, config_or_model)
        self.is_known = "tool_calls" in (template or {}).get("fields", {})
        self.opening = self._find_opening()

    def _find_opening(self) -> str | None:
        call = {"id": "123456789", "type": "function", "function": {"name": MARKER, "arguments": {}}}
        try:
            text = self.renderer.render([ASK, {"role": "assistant", "content": "", "tool_calls": [call]}], [], {})
        except ValueError:
            return None
        return next((found[0] for found in re.finditer(CALL_START, text) if found["name"] == MARKER), None)

    def require_support(self, tool_choice: ToolChoice) -> None:
        cure = "Start the server with --chat-template with-tools"
        require(self.is_known or self.opening, f"This server cannot read calls in this model's format. {cure}.")
        require(
            self.opening or not (tool_choice.must_call or tool_choice.is_single),
            "This server can neither force nor count calls in this model's format. Leave out `tool_choice` and "
            "`parallel_tool_calls`.",
        )

    def opening_of(self, name: str) -> str:
        return str(self.opening).replace(f'"{MARKER}"', json.dumps(name, ensure_ascii=False))

    def response_template(self) -> dict[str, Any] | None:
        """For transformers' parser, unless it has its own. Arguments stay text, so a malformed call is no error."""
        if self.is_known:
            return None
        special = self.renderer.tokenizer.convert_ids_to_tokens(sorted(self.renderer.special_ids))
        calls = {
            "open_pattern": rf"\s*{CALL_START}",
            "close_pattern": rf"\}}\s*{CALL_END}",
            "content": "text",
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        }
        ends = [token for token in special if "tool_call" not in token]
        text = {"content": "text", "repeats": True, "join": "\n"} | ({"close": ends} if ends else {})
        return {
            "defaults": {"role": "assistant"},
            "start_anchor_pattern": r"\Z",
            "fields": {"tool_calls": calls, "content": text},
        }
