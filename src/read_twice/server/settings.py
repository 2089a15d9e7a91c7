"""What `read-twice serve` was told, and the limits on what clients may ask."""

import sys
from dataclasses import dataclass, field
from typing import Any

from read_twice.documents.embedder import AUTO_EMBEDDER, DEFAULT_EMBEDDER

DEFAULT_CACHE_MIB = 1024
DEFAULT_MAX_TOKENS = 1024  # of an answer
ATTACHMENT_SLOTS = 512  # for the files in a request, if the server has no slots
MAX_BODY = 2**25  # bytes
MAX_PROMPT = 2**22  # characters
MAX_UNBROKEN = 2**16  # tokens that the model must read in one go, while no other request is served
MAX_NEW_TOKENS = 2**17
MAX_MESSAGES = 4096  # with their calls, since some chat templates take quadratic time
MAX_FILES = 256  # in one request
MAX_OPTIONS = 2**14  # characters of a `generation_config`, some of whose lists are searched at every step
MAX_BIASES = 1024
MAX_LOGPROBS = 20
MAX_BEAMS = 8
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_WAITING = 128  # requests that have not begun
MAX_BATCH = 8  # that are decoded together


@dataclass(frozen=True)
class ServerSettings:
    """The command's flags.

    Attributes:
        model: its folder or hub id, which is also its name in requests.
        loading: options of `from_pretrained`.
        documents: the file of each saved document, under its name in requests.
        cache_mib: the cap on what is kept for reuse.
        chat_template: replaces the tokenizer's, as in `set_chat_template`.
        variables: of the chat template, unless a request has its own.
        max_length: of a prompt with its answer.
        seed: from which requests without one get theirs.
        is_open: whether it may listen beyond loopback without a key.
        is_local: whether it listens on loopback.
        hosts: the names under which it may then be reached too.
        style, confirms, read_only: as `Toolbox` has them.
    """

    model: str
    loading: dict[str, Any] = field(default_factory=dict)
    slots: int | None = None
    embedder: str | None = AUTO_EMBEDDER
    documents: dict[str, str] = field(default_factory=dict)
    cache_mib: int = DEFAULT_CACHE_MIB
    chat_template: str | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    max_length: int | None = None
    seed: int | None = None
    api_keys: tuple[str, ...] = ()
    is_open: bool = False
    is_local: bool = True
    hosts: tuple[str, ...] = ()
    allows_any_origin: bool = False
    style: str | None = None
    confirms: bool = True
    read_only: tuple[str, ...] = ()

    @property
    def embedder_name(self) -> str:
        return DEFAULT_EMBEDDER if self.embedder == AUTO_EMBEDDER else str(self.embedder)

    @property
    def names(self) -> list[str]:
        """Those that a request for text may give as its `model`."""
        return [self.model, *self.documents]


def say(message: str) -> None:
    """A line in the server's log."""
    print(f"read-twice: {message}", file=sys.stderr, flush=True)
