"""Turns a request's messages into ids. Special-token strings in them stay text, and nothing is silently left out."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import PreTrainedTokenizerBase

from read_twice.chat.encoding import TextGuard
from read_twice.chat.messages import Message, read_messages
from read_twice.chat.renderer import Renderer
from read_twice.chat.templates import set_chat_template
from read_twice.data.decoding import require_encodable
from read_twice.reader.index import composed
from read_twice.server.job import Job
from read_twice.server.settings import ServerSettings
from read_twice.server.tools import CallFormat, ToolChoice
from read_twice.support.checks import require

MAX_PROMPT = 2**22  # characters
SPACE = {"type": "text", "text": " "}


def require_text(text: str) -> None:
    require(
        len(text) <= MAX_PROMPT,
        f"A prompt may have at most {MAX_PROMPT:,} characters. Save a longer document with `read-twice ask "
        "--save-state`, and start the server with --state.",
    )
    require_encodable(text, "The prompt")


def read_chat(given: Any, name: str) -> list[Message]:
    """As in transformers' server, a space stands between a message's parts."""
    require(isinstance(given, list), f"`{name}` must be a list of messages.")
    spaced = []
    for message in given:
        parts = message.get("content") if isinstance(message, dict) else None
        if isinstance(parts, list):
            message = message | {"content": [item for part in parts for item in (SPACE, part)][1:]}
        spaced.append(message)
    return read_messages(spaced, name)


def turns_of(messages: list[Message]) -> list[str]:
    """The texts of a chat about a saved document."""
    roles = [message["role"] for message in messages]
    require(
        roles == ["user", "assistant"] * (len(roles) // 2) + ["user"] and not any("tool_calls" in m for m in messages),
        "A chat about a saved document has the user and the assistant in turn, and starts and ends with the user. Its "
        "system message was fixed when it was saved.",
    )
    turns = [message["content"].strip() if message["role"] == "user" else message["content"] for message in messages]
    require(turns[-1], "The question is empty.")
    require_text("".join(turns))
    return turns


@contextmanager
def _with_the_servers_cure() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        message = re.sub(r"Pass (--chat-template \S+), or .*", r"Start the server with \1.", str(error))
        raise ValueError(message) from None


def with_template(tokenizer: PreTrainedTokenizerBase, choice: str | None) -> PreTrainedTokenizerBase:
    """A copy, since saved documents keep the template that they were read with."""
    own = copy.copy(tokenizer)
    vars(own).pop("apply_chat_template", None)  # see `accept_tokenized`
    if choice is not None:
        set_chat_template(own, choice)
    return own


class Prompter:
    """`defaults` are the server's values for the chat template's variables."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, settings: ServerSettings, defaults: dict[str, Any]) -> None:
        self.settings, self.defaults, self.guard = settings, defaults, TextGuard(tokenizer)
        own = with_template(tokenizer, settings.chat_template)
        self.has_template, self.renderer = bool(own.chat_template), Renderer(own)
        self.calls = CallFormat(self.renderer, settings.model_type)

    def ids(self, messages: list[Message], tool_choice: ToolChoice, variables: dict[str, Any], job: Job) -> list[int]:
        require(
            self.has_template,
            "This model has no chat template. Use /v1/completions, or start the server with --chat-template plain.",
        )
        self.renderer.require_variables(variables)
        messages, tools, options = self.guard.hide([messages, tool_choice.tools, self.defaults | variables])
        with _with_the_servers_cure():
            lost = self.renderer.check(messages, tools, options)
            text = self.renderer.render(messages, tools, options, is_prompt=True)
        require(
            "a speaker's `name`" not in lost, "The chat template leaves out a message's `name`. Put it in the text."
        )
        require_text(text)
        ids = self.guard.encode(self.matchable(text, job))
        if tools:
            self.calls.require_support(tool_choice)
            if (budget := self.settings.budget(job.options)) is not None:
                require(
                    budget.fits(len(ids)),
                    f"With its tools this prompt has {len(ids):,} tokens, and the model would keep only "
                    f"{budget.slots}, perhaps not the tools. Shorten it, or use more --slots.",
                )
        return ids

    def matchable(self, text: str, job: Job) -> str:
        """With composed accents, as `Reader` has them, if passages will be picked from it."""
        budget = self.settings.budget(job.options)
        if budget is None or (normal := composed(text)) == text:
            return text
        return text if budget.fits(len(self.guard.encode(text))) else normal
