"""Chat templates: those that a run can be given, and how messages are written in any of them."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from read_twice.support.checks import require
from read_twice.text.encoding import TextGuard
from read_twice.text.messages import REASONING_KEYS, Message, own_keys
from read_twice.text.tool_definitions import Tool

MAX_TEMPLATE = 2**20  # bytes

PLAIN = r"""
{{- bos_token if bos_token and bos_token != eos_token else "" -}}
{%- for message in messages -%}
  {{- message.role | title ~ (" (" ~ message.name ~ ")" if message.name else "") ~ ":\n" -}}
  {{- message.content ~ (eos_token if message.role == "assistant" else "") ~ "\n\n" -}}
{%- endfor -%}
{{- "Assistant:\n" if add_generation_prompt else "" -}}
""".strip()

# Goes before another template, and hands it plain messages. It is saved with the tokenizer, so that prompts for
# generation are written as those for training were.
TOOLS_AS_TEXT = r"""
{#- Writes tools, calls, results and the last reply's reasoning into the messages' text. -#}
{%- set folded = namespace(tools=tools, messages=[], text="", after_result=false) -%}
{%- for turn in messages -%}
  {%- set folded.text = turn.content or "" -%}
  {%- for call in turn.tool_calls or [] -%}
    {%- set called = call.function or call -%}
    {%- set given = called.arguments if called.arguments is string else (called.arguments or {}) | tojson -%}
    {%- set written = '<tool_call>{"name": ' ~ called.name | tojson ~ ', "arguments": ' ~ given ~ '}</tool_call>' -%}
    {%- set folded.text = folded.text ~ ("\n" if folded.text else "") ~ written -%}
  {%- endfor -%}
  {%- if turn.reasoning_content and loop.last and not add_generation_prompt -%}
    {%- set folded.text = "<think>" ~ turn.reasoning_content ~ "</think>\n" ~ folded.text -%}
  {%- endif -%}
  {%- if turn.role == "tool" -%}
    {%- set folded.text = "<tool_response>" ~ folded.text ~ "</tool_response>" -%}
    {%- if folded.after_result -%}
      {%- set folded.text = folded.messages[-1].content ~ "\n" ~ folded.text -%}
      {%- set folded.messages = folded.messages[:-1] -%}
    {%- endif -%}
  {%- endif -%}
  {%- if loop.first and folded.tools -%}
    {%- set listed = "<tools>\n" ~ folded.tools | map("tojson") | join("\n") ~ "\n</tools>\n" -%}
    {%- set form = 'Call a tool as <tool_call>{"name": ..., "arguments": {...}}</tool_call>.' -%}
    {%- set folded.text = listed ~ form ~ ("\n\n" if folded.text else "") ~ folded.text -%}
  {%- endif -%}
  {%- set plain = {"role": "user" if turn.role == "tool" else turn.role, "content": folded.text} -%}
  {%- set plain = dict(plain, name=turn.name) if turn.name and turn.role != "tool" else plain -%}
  {%- set folded.messages = folded.messages + [plain] -%}
  {%- set folded.after_result = turn.role == "tool" -%}
{%- endfor -%}
{%- set messages = folded.messages -%}
{%- set tools = none -%}
""".strip()


def set_chat_template(tokenizer: PreTrainedTokenizerBase, choice: str) -> None:
    """`choice` is "with-tools", "plain", or a Jinja file. Both of ours show every tool, call and result."""
    if choice == "with-tools" and tokenizer.chat_template:
        template = TOOLS_AS_TEXT + tokenizer.get_chat_template().removeprefix(TOOLS_AS_TEXT)
    elif choice in ("with-tools", "plain"):
        require(tokenizer.eos_token, "The tokenizer has no `eos_token` to end an answer with; add one.")
        template = TOOLS_AS_TEXT + PLAIN
    else:
        path = Path(choice)
        require(path.is_file(), f"The chat template must be with-tools, plain or a Jinja file, and {choice} is none.")
        require(path.stat().st_size <= MAX_TEMPLATE, f"{choice} is over {MAX_TEMPLATE >> 20} MiB; give a Jinja file.")
        try:
            template = path.read_text("utf-8-sig")
        except UnicodeError as error:
            raise ValueError(f"{choice} is not UTF-8 ({error}). Save the template as UTF-8.") from None
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "a"}], chat_template=template, tokenize=False)
    except TemplateError as error:
        raise ValueError(f"The chat template {choice} cannot write a user's message ({error}). Mend it.") from None
    tokenizer.chat_template = template


MARKER = "zq0marker"  # stands for a field, in a form that no template escapes or trims
ASK = {"role": "user", "content": "a"}


class UnfitTemplateError(ValueError):
    """The chat template cannot render a conversation, and the template named `choice` can."""

    def __init__(self, fault: str, choice: str) -> None:
        super().__init__(f"{fault} Pass --chat-template {choice}, or `chat_template={choice!r}` to the collator.")
        self.fault = fault
        self.choice = choice

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return UnfitTemplateError, (self.fault, self.choice)


class Renderer:
    """Templates differ in the spellings that they take, and say nothing of what they ignore, so this tries them out."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}

    def mentions(self, text: str) -> bool:
        return text in str(self.tokenizer.chat_template)

    def require_variables(self, variables: Mapping[str, Any]) -> None:
        """Refuses any that the template would ignore."""
        for name in variables:
            is_known = bool(self.tokenizer.chat_template) and self.mentions(name) and name not in self.reserved
            require(is_known, f"The chat template has no variable `{name:.40}`. Leave it out.")

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Mapping[str, Any], is_prompt: bool = False
    ) -> str:
        clashes = ", ".join(sorted(self.reserved & options.keys()))
        require(not clashes, f"`chat_template_kwargs` may only hold a template's variables, not {clashes}.")
        shown = [tool if self._takes_bare_tools else {"type": "function", "function": tool} for tool in tools]
        return self._apply([self._spelled(m) for m in messages], shown, add_generation_prompt=is_prompt, **options)

    def _apply(self, messages: Sequence[Message], tools: Sequence[Tool] = (), **options: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, tools=list(tools) or None, tokenize=False, **options)
        except (TemplateError, TypeError, LookupError, RecursionError) as error:
            has_tools = tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages)
            choice = "with-tools" if has_tools and not self.mentions("folded.messages") else "plain"
            raise UnfitTemplateError(f"The chat template refuses the conversation ({error}).", choice) from None

    def _spelled(self, message: Message) -> Message:
        message = dict(message)
        if message["role"] == "developer" and not self._knows_developer:
            message["role"] = "system"
        if "reasoning_content" in message:
            message |= dict.fromkeys(REASONING_KEYS, message["reasoning_content"])
        if "tool_calls" in message:
            message["tool_calls"] = [self._spelled_call(call) for call in message["tool_calls"]]
        return message

    def _spelled_call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if self._takes_text_arguments:
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return function if self._takes_bare_calls else call | {"function": function}

    def _tried(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        try:
            return self._apply(messages, tools)
        except ValueError:
            return ""

    def _tried_call(self, arguments: Any, is_bare: bool = False) -> str:
        function = {"name": MARKER, "arguments": arguments}
        call = function if is_bare else {"id": "123456789", "type": "function", "function": function}
        return self._tried([ASK, {"role": "assistant", "content": "", "tool_calls": [call]}])

    @cached_property
    def shows_system(self) -> bool:
        return MARKER in self._tried([{"role": "system", "content": MARKER}, ASK])

    @cached_property
    def _knows_developer(self) -> bool:
        """Many templates print any role that they are given, though their model never saw this one."""
        return self.mentions("developer") and MARKER in self._tried([{"role": "developer", "content": MARKER}, ASK])

    @cached_property
    def _takes_bare_tools(self) -> bool:
        tool = {"name": MARKER, "description": "a", "parameters": {"type": "object", "properties": {}}}
        wrapped, bare = (self._tried([ASK], [form]) for form in ({"type": "function", "function": tool}, tool))
        return MARKER not in wrapped and MARKER in bare

    @cached_property
    def _takes_bare_calls(self) -> bool:
        return MARKER not in self._tried_call({}) + self._tried_call("{}") and MARKER in self._tried_call({}, True)

    @cached_property
    def _takes_text_arguments(self) -> bool:
        """Such a template fails on an object, or prints it as Python does."""
        as_object, as_text = (self._tried_call(form, self._takes_bare_calls) for form in ({"a": 1}, '{"a": 1}'))
        return (MARKER not in as_object or "{'a': 1}" in as_object) and '{"a": 1}' in as_text

    @cached_property
    def special_ids(self) -> set[int]:
        added = getattr(self.tokenizer, "added_tokens_decoder", {})
        special = {*self.tokenizer.all_special_ids, *(number for number, token in added.items() if token.special)}
        is_unknown = self.tokenizer.unk_token_id != self.tokenizer.eos_token_id
        return special - {self.tokenizer.unk_token_id} if is_unknown else special

    @cached_property
    def turn_end(self) -> int | None:
        """The first special token after the text of a reply."""
        ends = self._ends({"role": "assistant", "content": MARKER, "reasoning_content": MARKER})
        return ends[0] if ends else None

    @cached_property
    def call_end(self) -> int | None:
        """The special token that ends a reply with calls, which in some templates is another."""
        call = {"id": "123456789", "type": "function", "function": {"name": MARKER, "arguments": {}}}
        replies = ({"role": "assistant", "content": "", "tool_calls": [call] * count} for count in (2, 1))
        ends = next((ends for reply in replies if (ends := self._ends(reply)) is not None), None)
        return ends[-1] if ends and self.turn_end not in ends else self.turn_end

    def _ends(self, reply: Message) -> list[int] | None:
        """The special tokens after the last marker. One that also stands between two only ends a part of the reply."""
        _, *pieces = self._tried([ASK, self._spelled(reply)]).split(MARKER)
        if not pieces:
            return None
        inside, after = map(TextGuard(self.tokenizer).encode, ("".join(pieces[:-1]), pieces[-1]))
        return [token for token in after if token in self.special_ids and token not in inside]

    def check(self, messages: Sequence[Message], tools: Sequence[Tool], options: Mapping[str, Any]) -> list[str]:
        """Refuses a template that would lose part of the conversation, and names the lesser fields that it loses."""
        markers = _Markers()
        marked_tools = [tool | {"name": markers.needed("the tools", "with-tools")} for tool in tools]
        marked = [markers.message(message, message is messages[-1]) for message in messages]
        text = self.render(marked, marked_tools, options)
        shown = set(re.findall(rf"{MARKER}\d+x", text))
        lost = [(what, choice) for marker, what, choice in markers.made if marker not in shown]
        if needed := {what: choice for what, choice in lost if choice}:
            choice = "plain" if "plain" in needed.values() else "with-tools"
            raise UnfitTemplateError(f"The chat template leaves out {' and '.join(needed)}.", choice)
        keys = dict.fromkeys([*options, *(key for message in messages for key in own_keys(message))])
        return [what for what, _ in lost] + [f"`{key}`" for key in keys if not self.mentions(key)]


class _Markers:
    """Puts a marker in place of each field. `made` says what each stands for, and which template would show it."""

    def __init__(self) -> None:
        self.made: list[tuple[str, str, str | None]] = []

    def needed(self, what: str, choice: str | None) -> str:
        self.made.append((f"{MARKER}{len(self.made)}x", what, choice))
        return self.made[-1][0]

    def optional(self, what: str) -> str:
        return self.needed(what, None)

    def message(self, message: Message, is_last: bool) -> Message:
        marked = dict(message)
        role = message["role"]
        if message["content"].strip():
            if "tool_calls" in message:
                marked["content"] = self.optional("text beside a call")
            elif role == "tool":
                marked["content"] = self.needed("the tools' results", "with-tools")
            else:
                marked["content"] = self.needed(f"the {role}'s text", "plain")
        if "tool_calls" in message:
            marked["tool_calls"] = [call | {"function": self._function()} for call in message["tool_calls"]]
        if "reasoning_content" in message and is_last:  # templates drop earlier reasoning on purpose
            marked["reasoning_content"] = self.optional("reasoning")
        if message.get("name") and role != "tool":
            marked["name"] = self.optional("a speaker's `name`")
        return marked

    def _function(self) -> dict[str, Any]:
        name, value = (self.needed("the calls", "with-tools") for _ in range(2))
        return {"name": name, "arguments": {"a": value}}
