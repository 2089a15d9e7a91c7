"""What `read-twice serve` tells the server's processes. transformers spawns them, so it goes by the environment."""

import dataclasses
import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from read_twice.generation.plan import repeats_and_strategy
from read_twice.selection.budget import Budget

VARIABLE = "READ_TWICE_SERVER"
DEFAULT_CACHE_MIB = 1024
DEFAULT_MAX_TOKENS = 1024  # as in transformers' server


class StartError(ValueError):
    """The server cannot start, for a reason that its user can cure."""


@dataclass(frozen=True)
class ServerSettings:
    """The flags that transformers does not know, and facts about the model for a process that does not load it.

    Attributes:
        model: its name in requests.
        model_type: from its config.
        own_slots: from its config.
        slots: from --slots.
        embedder: from --embedder.
        reading: `prompt_repeats` and `prefix_strategy` of its generation config, if it is one of ours.
        max_tokens: the longest answer to a request that sets no limit.
        cache_mib: the cap on the store.
        documents: the file of each saved document, under its name in requests.
        chat_template: replaces the tokenizer's, as in `set_chat_template`.
        is_batched: whether transformers' continuous batching answers, and so `generate` is never called.
    """

    model: str
    model_type: str
    own_slots: int | None = None
    slots: int | None = None
    embedder: str | None = None
    reading: dict[str, Any] = field(default_factory=dict)
    max_tokens: int = DEFAULT_MAX_TOKENS
    cache_mib: int = DEFAULT_CACHE_MIB
    documents: dict[str, str] = field(default_factory=dict)
    chat_template: str | None = None
    is_batched: bool = False

    def budget(self, options: Mapping[str, Any]) -> Budget | None:
        """Of a request with these options of `generate`, if the server selects."""
        slots = self.slots or self.own_slots
        return None if slots is None else Budget(slots, repeats_and_strategy(options, self.reading)[0])

    @classmethod
    def current(cls) -> "ServerSettings":
        return cls(**json.loads(os.environ[VARIABLE]))

    @contextmanager
    def in_force(self) -> Iterator[None]:
        os.environ[VARIABLE] = json.dumps(dataclasses.asdict(self))
        try:
            yield
        finally:
            del os.environ[VARIABLE]


def say(message: str) -> None:
    """A line in the server's log."""
    print(f"read-twice: {message}", file=sys.stderr, flush=True)
