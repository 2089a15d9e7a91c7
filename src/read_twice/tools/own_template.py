"""Shows tools and writes calls as a model's own chat template does, with reasoning off by default."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from read_twice.support.checks import require
from read_twice.text.encoding import TextGuard, shared_start
from read_twice.text.messages import Message
from read_twice.text.reasoning import ANSWER_HEADING, NO_THINK, THINK, without_thinking
from read_twice.text.templates import ASK, MARKER, Renderer
from read_twice.text.tool_definitions import Tool
from read_twice.tools.call_format import CALL_ID, PYTHON_KEYWORDS, CallFormat, json_arguments, learn_format
from read_twice.tools.calls import Call

RECORD = "tool_prompt"  # in the tokenizer_config.json of a model that `tools sft` tuned
EMPTY_THOUGHT = re.compile(r"(<think>\s*</think>|<\|channel>thought\s*<channel\|>)\s*\Z")
OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
LEADING_THOUGHT = re.compile(r"\A\s*(<think>\s*)?</think>")
SAMPLE_TOOL = {"name": MARKER, "description": "a", "parameters": {"type": "object", "properties": {}}}

# Some templates show tools, but leave writing calls to the messages. These are their models' formats.
NAMED_ARGUMENTS = json_arguments('", "arguments": ')
HERMES = CallFormat(
    opening='<tool_call>\n{"name": "',
    between='}\n</tool_call>\n<tool_call>\n{"name": "',
    closing="}\n</tool_call>",
    arguments=NAMED_ARGUMENTS,
)
FALCON_H1 = CallFormat(
    opening='<tool_call>\n{"arguments": ',
    between='"}\n</tool_call>\n<tool_call>\n{"arguments": ',
    closing='"}\n</tool_call>',
    arguments=json_arguments(""),
    naming=', "name": "',
)
GRANITE_3 = CallFormat(
    opening='<|tool_call|>[{"name": "', between='}, {"name": "', closing="}]", arguments=NAMED_ARGUMENTS
)
PHI_4 = replace(GRANITE_3, closing="}]<|/tool_call|>")
LFM2 = CallFormat(
    opening="<|tool_call_start|>[",
    between="), ",
    closing=")]<|tool_call_end|>",
    arguments=PYTHON_KEYWORDS._replace(is_ordered=False),
)
ARGUMENTS_FIRST = re.compile(r"""<tool_call>\s*\{["']arguments["']""")
UNWRITTEN = {
    "<tool_call>": HERMES,
    "<|/tool|>": PHI_4,
    "<|tool_call|>": GRANITE_3,
    "List of tools: ": LFM2,
}  # by a sign
# gpt-oss may name the recipient of a call after its channel, as well as before it, where its template does.
CHANNEL_FIRST = CallFormat(
    opening="<|channel|>commentary to=functions.",
    between=None,
    closing="",
    arguments=json_arguments(" <|constrain|>json<|message|>", (",", ":")),
)
UNSUPPORTED = {"<|content_invoke_tool_json|>": "Inkling", "<![CDATA[": "MiniCPM 5", "<atem:": "Muse"}  # by a sign


class OwnTemplate:
    """Tools are given in JSON Schema's words, and calls as messages' `tool_calls`. `variables` are the template's.

    Attributes:
        exists: whether the template shows tools.
        format: of its calls, or None if that is not supported.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, variables: Mapping[str, Any]) -> None:
        self.renderer = Renderer(tokenizer)
        self.guard = TextGuard(tokenizer)
        self.switch, self.variables = self.guard.hide(without_thinking(self.renderer, None, variables))
        self._has_tools_in_system = False
        if MARKER not in self._tried([ASK], [SAMPLE_TOOL]):
            self._has_tools_in_system = True  # as Phi-4-mini's has, if this one has them anywhere
        prompt = self._tried([ASK], [SAMPLE_TOOL], is_prompt=True)
        self.exists = MARKER in prompt
        self.opened_thought = found[0] if (found := OPEN_THOUGHT.search(prompt)) else ""
        self.writes_calls = MARKER in self._tried([ASK, _calling([Call(MARKER, {})])], [])
        self.format = self._format(prompt) if self.exists else None

    def _format(self, prompt: str) -> CallFormat | None:
        if not self.writes_calls:
            is_tuned = RECORD in self.renderer.tokenizer.init_kwargs  # and so was taught to put the name first
            if ARGUMENTS_FIRST.search(prompt) and not is_tuned:
                return FALCON_H1
            return next((form for sign, form in UNWRITTEN.items() if self.renderer.mentions(sign)), None)
        found = learn_format(lambda calls: self._reply(_calling(calls)))
        heading = self._reply({"role": "assistant", "content": MARKER}).partition(MARKER)[0]
        if found is not None and heading == ANSWER_HEADING:
            return replace(found, variant=CHANNEL_FIRST)
        return None if heading else found

    def _reply(self, message: Message) -> str:
        """The text of a reply, without the token that ends it; empty if the template refuses."""
        prompt = self._tried([ASK], [SAMPLE_TOOL], is_prompt=True)
        whole = self._tried([ASK, message], [SAMPLE_TOOL])
        if not whole.startswith(prompt):  # as where only the prompt has a thought, or a part of one
            prompt = OPEN_THOUGHT.sub("", EMPTY_THOUGHT.sub("", prompt))
        reply = LEADING_THOUGHT.sub("", whole[shared_start(prompt, whole) :])
        tokenizer = self.renderer.tokenizer
        ends = {self.renderer.turn_end, self.renderer.call_end} - {None}
        stops = [reply.rindex(end) for end in tokenizer.convert_ids_to_tokens(list(ends)) if end in reply]
        return reply[: min(stops, default=len(reply))].lstrip()

    def _tried(self, messages: list[Message], tools: Sequence[Tool], is_prompt: bool = False) -> str:
        try:
            return self.renderer.render(*self._placed(self._with_switch(messages), tools), self.variables, is_prompt)
        except ValueError:
            return ""

    def _placed(self, messages: list[Message], tools: Sequence[Tool]) -> tuple[list[Message], Sequence[Tool]]:
        """The messages and the tools, each where the template looks for it."""
        if not (tools and self._has_tools_in_system):
            return messages, tools
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": ""}, *messages]
        return [messages[0] | {"tools": json.dumps(tools, ensure_ascii=False)}, *messages[1:]], []

    @functools.cached_property
    def _needs_short_ids(self) -> bool:
        """Mistral's take only ids of nine characters."""
        return not self._tried([ASK, _calling([Call(MARKER, {})], "call_1")], [])

    @functools.cached_property
    def _loses_system_after_a_result(self) -> bool:
        """Mistral's show it only before a request that is the last message."""
        opening = [{"role": "system", "content": MARKER}, ASK]
        step = [_calling([Call("a", {})]), {"role": "tool", "tool_call_id": CALL_ID, "content": "a"}]
        return MARKER in self._tried(opening, []) and MARKER not in (self._tried([*opening, *step], []) or MARKER)

    def _with_switch(self, messages: list[Message]) -> list[Message]:
        if self.switch is None or any(word in messages[0]["content"] for word in (THINK, NO_THINK)):
            return messages
        if messages[0]["role"] != "system":
            return [{"role": "system", "content": self.switch}, *messages]
        return [messages[0] | {"content": f"{messages[0]['content']} {self.switch}"}, *messages[1:]]

    def _shown(self, messages: Sequence[Message], tools: Sequence[Tool], repeats: int) -> list[Message]:
        """The template lists the tools once. Further copies follow the last request, each with that request again."""
        shown = _with_ids(messages, self._needs_short_ids) if self.writes_calls else list(messages)
        if repeats > 1:
            last = max(index for index, message in enumerate(shown) if message["role"] == "user")
            request = shown[last]["content"]
            listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
            shown[last] = shown[last] | {"content": "\n\n".join([request, *[listed, request] * (repeats - 1)])}
        hidden = self.guard.hide(self._with_switch(shown))
        return hidden if self.writes_calls else [self._as_text(message) for message in hidden]

    def _as_text(self, message: Message) -> Message:
        """A message with its calls written into it. Special tokens among their marks stay so."""
        calls = [Call(**call["function"]) for call in message.get("tool_calls", ())]
        if not calls or self.format is None:
            return message
        return {"role": message["role"], "content": message["content"] + self.format.write(calls)}

    def prompt(self, tools: Sequence[Tool], messages: Sequence[Message], repeats: int) -> list[int]:
        if messages[0]["role"] == "system" and messages[-1]["role"] == "tool" and self._loses_system_after_a_result:
            messages = _with_system_in_request(messages)
        shown, hidden = self._placed(self._shown(messages, tools, repeats), self.guard.hide(tools))
        if len(messages) > 1:
            self.renderer.check(shown, hidden, self.variables)
        return self.guard.encode(self.renderer.render(shown, hidden, self.variables, is_prompt=True))

    def example(self, tools: Sequence[Tool], messages: Sequence[Message], repeats: int) -> tuple[list[int], list[int]]:
        """The ids of the prompt, and of the last message up to the token that ends it. May raise a ValueError."""
        shown, hidden = self._placed(self._shown(messages, tools, repeats), self.guard.hide(tools))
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


def _calling(calls: Sequence[Call], call_id: str = CALL_ID) -> Message:
    made = [{"id": call_id, "type": "function", "function": call._asdict()} for call in calls]
    return {"role": "assistant", "content": "", "tool_calls": made}


def _with_ids(messages: Sequence[Message], needs_short_ids: bool) -> list[Message]:
    """Each call has an id, and a result without one has that of the next call that is still unanswered."""

    def usable(given: Any) -> str:
        is_usable = not needs_short_ids or re.fullmatch(r"[a-zA-Z0-9]{9}", str(given))
        return given if is_usable else hashlib.sha256(str(given).encode()).hexdigest()[:9]

    found = []
    unanswered: list[str] = []
    for number, message in enumerate(messages):
        if "tool_calls" in message:
            calls = message["tool_calls"]
            unanswered = [usable(call.get("id") or f"c{number:04}n{n:03}") for n, call in enumerate(calls)]
            message = message | {
                "tool_calls": [call | {"id": own} for call, own in zip(calls, unanswered, strict=True)]
            }
        elif message["role"] == "tool" and (own := message.get("tool_call_id") or next(iter(unanswered), None)):
            message = message | {"tool_call_id": usable(own)}
            unanswered = [other for other in unanswered if other != message["tool_call_id"]]
        found.append(message)
    return found


def _with_system_in_request(messages: Sequence[Message]) -> list[Message]:
    system, *rest = messages
    last = max(index for index, message in enumerate(rest) if message["role"] == "user")
    rest[last] = rest[last] | {"content": f"{system['content']}\n\n{rest[last]['content']}"}
    return rest


@functools.lru_cache(maxsize=8)
def _tried_once(tokenizer: PreTrainedTokenizerBase, chat_template: str, is_tuned: bool, variables: str) -> OwnTemplate:
    """The second and third arguments only tell a tokenizer from what it was before."""
    return OwnTemplate(tokenizer, json.loads(variables))


def _template_of(tokenizer: PreTrainedTokenizerBase, variables: Mapping[str, Any]) -> OwnTemplate:
    return _tried_once(tokenizer, str(tokenizer.chat_template), RECORD in tokenizer.init_kwargs, json.dumps(variables))


def has_own_template(tokenizer: PreTrainedTokenizerBase) -> bool:
    return bool(tokenizer.chat_template) and _template_of(tokenizer, {}).exists


def own_template(tokenizer: PreTrainedTokenizerBase, variables: Mapping[str, Any] | None = None) -> OwnTemplate:
    require(has_own_template(tokenizer), "The tokenizer has no chat template that shows tools. Pass --style json.")
    return _template_of(tokenizer, variables or {})


def refusal_of(tokenizer: PreTrainedTokenizerBase) -> str:
    """The error for a template whose calls are in no format that is supported."""
    family = next((name for sign, name in UNSUPPORTED.items() if sign in str(tokenizer.chat_template)), None)
    notation = f"{family}'s notation, which" if family else "a notation that"
    return (
        f"The chat template of {tokenizer.name_or_path or 'this model'} writes calls in {notation} is not supported. "
        'To show it the tools in our own way, pass `style="primed"` or --style primed.'
    )
