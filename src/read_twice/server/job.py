"""What passes between a route and the engine's thread, a request's failure included."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from read_twice.documents.memory import Passage
from read_twice.server.settings import say
from read_twice.text.messages import Message
from read_twice.text.tool_definitions import Schema, Tool
from read_twice.tools.caller import AUTO
from read_twice.tools.calls import Call


class Attachment(NamedTuple):
    """A file that a request marks as a document."""

    name: str
    content: bytes


@dataclass
class Job:
    """One answer to write, after a `prompt` as it stands or after a chat's `messages`.

    Attributes:
        owner: names the client, for whom alone anything is kept.
        document: the saved document that the chat is about.
        files: or else the documents that it carries.
        declines, whole: as `decline` and `whole` in `Reader.ask`.
        echoes: whether the reply starts with the `prompt`.
        logprobs: how many rivals of each token to list, or None for no log-probabilities.
        variables: of the chat template.
        tools, choice, named, is_single, shows_all, schema: as in `ToolRequest`.
        options: for `generate`.
        stop: the answer ends before the first of these texts.
        biases: what to add to each of these tokens' logits.
        frequency_penalty: taken from a token's logit for each time that the answer has it.
        presence_penalty: taken once from it if the answer has it.
    """

    prompt: str | list[int] | None = None
    messages: Sequence[Message] = ()
    owner: bytes = b""
    document: str | None = None
    files: Sequence[Attachment] = ()
    declines: bool = True
    whole: bool | None = None
    echoes: bool = False
    logprobs: int | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    tools: Sequence[Tool] = ()
    choice: str = AUTO
    named: str | None = None
    is_single: bool = False
    shows_all: bool = False
    schema: Schema | None = None
    options: dict[str, Any] = field(default_factory=dict)
    seed: int | None = None
    stop: list[str] = field(default_factory=list)
    biases: dict[int, float] = field(default_factory=dict)
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0


class Delta(NamedTuple):
    """What an answer has gained. The first is sent even if it is empty, and says that the request was good."""

    reasoning: str
    text: str


@dataclass
class Result:
    """A whole answer.

    Attributes:
        proposed: calls that wait for the user's yes.
        is_cut: whether a limit, such as that on tokens, ended it.
        sources: the passages that were picked for it, if any were.
        found: whether they match the question well, or None if nothing was picked.
        stored_tokens: those of the prompt that were newly kept for reuse.
        logprobs: as OpenAI's completions give them.
        shown: the names of the tools that the model saw.
    """

    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    proposed: list[Call] = field(default_factory=list)
    is_cut: bool = False
    prompt_tokens: int = 0
    cached_tokens: int = 0
    stored_tokens: int = 0
    new_tokens: int = 0
    reasoning_tokens: int = 0
    logprobs: dict[str, list[Any]] | None = None
    sources: list[Passage] = field(default_factory=list)
    found: bool | None = None
    shown: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Refusal(Exception):
    """An error with another status than 400, which any ValueError gets."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class TooLong(ValueError):
    """A prompt is beyond a limit, which OpenAI's clients know by the error's code."""


def require_short(is_short: object, message: str) -> None:
    if not is_short:
        raise TooLong(message)


class ClientLeft(Exception):
    """Ends the work for a request that nobody waits for."""


@dataclass
class Channel:
    """The engine's way back to one request. It sends `Delta`s, and then a result or an exception."""

    send: Callable[[Any], None]
    is_closed: bool = False

    def finish(self, outcome: Any) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.send(outcome)


PLAIN_OPTIONS = {"max_new_tokens", "do_sample", "temperature", "top_p"}  # which were checked in full


@contextmanager
def failing_alone(channel: Channel, job: Job | None = None) -> Iterator[None]:
    """Sends any error to the client. transformers checks few of its options, so those are the first suspects."""
    try:
        yield
    except ClientLeft:
        pass
    except (ValueError, Refusal) as error:
        channel.finish(error)
    except Exception as error:
        if job is not None and (unchecked := sorted(job.options.keys() - PLAIN_OPTIONS)):
            channel.finish(ValueError(f"`generate` failed ({error}). Check `{'`, `'.join(unchecked)}`."))
        else:
            say(traceback.format_exc())
            channel.finish(Refusal(500, f"The model failed ({type(error).__name__}). The server's log has the cause."))
