"""Shows tools and writes calls as a model's own chat template does, with reasoning off by default."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from read_twice.support.checks import require
from read_twice.text.encoding import TextGuard, shared_start
from read_twice.text.messages import Message
from read_twice.text.reasoning import NO_THINK, THINK, without_thinking
from read_twice.text.templates import ASK, MARKER, Renderer
from read_twice.text.tool_definitions import Tool
from read_twice.tools.call_format import learn_format
from read_twice.tools.calls import Call

EMPTY_THOUGHT = re.compile(r"<think>\s*</think>\s*\Z")
OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
LEADING_THOUGHT = re.compile(r"\A\s*(<think>\s*)?</think>")
SAMPLE_TOOL = {"name": MARKER, "description": "a", "parameters": {"type": "object", "properties": {}}}


class OwnTemplate:
    """Tools are given in JSON Schema's words, and calls as messages' `tool_calls`. `variables` are the template's."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, variables: Mapping[str, Any]) -> None:
        self.renderer = Renderer(tokenizer)
        self.guard = TextGuard(tokenizer)
        self.switch, self.variables = self.guard.hide(without_thinking(self.renderer, None, variables))
        call = {"id": "123456789", "type": "function", "function": {"name": MARKER, "arguments": {}}}
        prompt = self._tried([ASK], [SAMPLE_TOOL], is_prompt=True)
        self.writes_calls = MARKER in self._tried([ASK, {"role": "assistant", "content": "", "tool_calls": [call]}], [])
        # Some templates, such as Falcon-H1's, ask for calls in tags but leave writing them to the messages.
        self.exists = MARKER in prompt and (self.writes_calls or "<tool_call>" in prompt)
        self.opened_thought = found[0] if (found := OPEN_THOUGHT.search(prompt)) else ""
        self.format = learn_format(self._written) if self.exists else None

    def _written(self, calls: list[Call]) -> str:
        """The text of a reply with these calls, without the token that ends it; empty if the template refuses."""
        made = [{"id": "123456789", "type": "function", "function": call._asdict()} for call in calls]
        chat = self._shown([ASK, {"role": "assistant", "content": "", "tool_calls": made}], [], 1)
        prompt, whole = (self._tried(chat[:end], [SAMPLE_TOOL], is_prompt=bool(end)) for end in (-1, None))
        if not whole.startswith(prompt):  # as where only the prompt has a thought, or a part of one
            prompt = OPEN_THOUGHT.sub("", EMPTY_THOUGHT.sub("", prompt))
        reply = LEADING_THOUGHT.sub("", whole[shared_start(prompt, whole) :])
        tokenizer = self.renderer.tokenizer
        ends = {self.renderer.turn_end, self.renderer.call_end} - {None}
        stops = [reply.rindex(end) for end in tokenizer.convert_ids_to_tokens(list(ends)) if end in reply]
        return reply[: min(stops, default=len(reply))].strip()

    def _tried(self, messages: list[Message], tools: Sequence[Tool], is_prompt: bool = False) -> str:
        try:
            return self.renderer.render(self._with_switch(messages), tools, self.variables, is_prompt)
        except ValueError:
            return ""

    def _with_switch(self, messages: list[Message]) -> list[Message]:
        if self.switch is None or any(word in messages[0]["content"] for word in (THINK, NO_THINK)):
            return messages
        if messages[0]["role"] != "system":
            return [{"role": "system", "content": self.switch}, *messages]
        return [messages[0] | {"content": f"{messages[0]['content']} {self.switch}"}, *messages[1:]]

    def _shown(self, messages: Sequence[Message], tools: Sequence[Tool], repeats: int) -> list[Message]:
        """The template lists the tools once. Further copies follow the last request, each with that request again."""
        shown = [message if self.writes_calls else _with_calls_as_text(message) for message in messages]
        if repeats > 1:
            last = max(index for index, message in enumerate(shown) if message["role"] == "user")
            request = shown[last]["content"]
            listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
            shown[last] = shown[last] | {"content": "\n\n".join([request, *[listed, request] * (repeats - 1)])}
        return self.guard.hide(self._with_switch(shown))

    def prompt(self, tools: Sequence[Tool], messages: Sequence[Message], repeats: int) -> list[int]:
        shown = self._shown(messages, tools, repeats)
        hidden = self.guard.hide(tools)
        if len(messages) > 1:
            self.renderer.check(shown, hidden, self.variables)
        return self.guard.encode(self.renderer.render(shown, hidden, self.variables, is_prompt=True))

    def example(self, tools: Sequence[Tool], messages: Sequence[Message], repeats: int) -> tuple[list[int], list[int]]:
        """The ids of the prompt, and of the last message up to the token that ends it. May raise a ValueError."""
        shown = self._shown(messages, tools, repeats)
        hidden = self.guard.hide(tools)
        if len(messages) > 2:
            self.renderer.check(shown, hidden, {})
        prompt = self.renderer.render(shown[:-1], hidden, self.variables, is_prompt=True)
        whole = self.renderer.render(shown, hidden, self.variables)
        # Nemotron Nano 2 ends a prompt with an empty thought, but writes none before a finished call.
        before = prompt if whole.startswith(prompt) else EMPTY_THOUGHT.sub("", prompt)
        require(whole.startswith(before), "The chat template rewrites the text before an answer.")
        answer = self.guard.encode(whole[len(before) :])
        stops = (self.renderer.turn_end, self.renderer.call_end)
        length = next((place + 1 for place, token in enumerate(answer) if token in stops), len(answer))
        return self.guard.encode(prompt), answer[:length]


def _with_calls_as_text(message: Message) -> Message:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    text = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    return {"role": message["role"], "content": text} if calls else message


@functools.lru_cache(maxsize=8)
def _tried_once(tokenizer: PreTrainedTokenizerBase, chat_template: str, variables: str) -> OwnTemplate:
    return OwnTemplate(tokenizer, json.loads(variables))


def has_own_template(tokenizer: PreTrainedTokenizerBase) -> bool:
    return bool(tokenizer.chat_template) and _tried_once(tokenizer, str(tokenizer.chat_template), "{}").exists


def own_template(tokenizer: PreTrainedTokenizerBase, variables: Mapping[str, Any] | None = None) -> OwnTemplate:
    require(has_own_template(tokenizer), "The tokenizer has no chat template that shows tools. Pass --style json.")
    return _tried_once(tokenizer, str(tokenizer.chat_template), json.dumps(variables or {}))
