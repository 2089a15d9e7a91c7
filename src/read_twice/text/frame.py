"""The tokens around the documents in a prompt: the chat template, earlier exchanges and the question."""

import copy
import itertools
from array import array
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from read_twice.support.checks import require
from read_twice.text.encoding import MARK, TextGuard, packed
from read_twice.text.reasoning import open_block, split_reasoning

GAP = f"gap{MARK[::-1]}"  # stands for the documents while a template is rendered. No text has it.


class Exchange(NamedTuple):
    question: str
    answer: str


class Framer:
    """Renders prompts, whole or with a gap for the documents. Special-token strings in users' text stay text.

    Args:
        tokenizer: its chat template is used if it has one, unless `chat` is false.
        system: a system message.
        variables: for the template.
        chat: whether to use the template.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        system: str | None = None,
        variables: Mapping[str, Any] | None = None,
        chat: bool = True,
    ) -> None:
        self.tokenizer = tokenizer
        self.guard = TextGuard(tokenizer)
        self.system = system
        self.variables = dict(variables or {})
        self.is_chat = chat and bool(getattr(tokenizer, "chat_template", None))
        require(self.is_chat or system is None, "`system` needs a chat template; put the instruction in the question.")
        self.start_tokens = [] if self.is_chat else self.guard.start_tokens

    @cached_property
    def _ends(self) -> tuple[str, str]:
        return self.around((), "", is_first=True)

    @property
    def head(self) -> str:
        """The rendered text before a first message."""
        return self._ends[0]

    @property
    def open_reasoning(self) -> str:
        """The mark of a block of reasoning that the template leaves open, if it does."""
        return open_block(self._ends[1])

    def with_system(self, text: str) -> "Framer":
        """A copy, with more in its system message."""
        twin = copy.copy(self)
        twin.system = "\n\n".join(filter(None, (self.system, text)))
        vars(twin).pop("_ends", None)
        return twin

    def start(self, rendered: str) -> list[int]:
        """The ids of a rendered text that begins a prompt."""
        return self.start_tokens + self.guard.encode(rendered)

    def opening(self, text: str, is_first: bool = True) -> Iterator[list[int]]:
        """A document's ids in pieces: with the start of the prompt, or else as it follows another document."""
        yield self.start_tokens if is_first else []
        yield from self.guard.pieces(text, self.head if is_first else "\n\n")

    def sequel(self, text: str) -> list[int]:
        """The ids of the rest of a first message, and of the template after it."""
        return self.guard.encode(self.guard.hide(text) + self._ends[1])

    def whole(self, message: str, earlier: Sequence[Exchange] = ()) -> "array[int]":
        texts = [*itertools.chain.from_iterable(earlier), message]
        if self.is_chat:
            return packed(self.guard.pieces(before=self._render(self.guard.hide(texts))))
        return packed(itertools.chain([self.start_tokens], self.guard.pieces("\n\n".join(texts))))

    def around(self, earlier: Sequence[Exchange], question: str, is_first: bool) -> tuple[str, str]:
        """The rendered text before and after the gap, which opens the first user message or else the last."""
        texts = self.guard.hide([*itertools.chain.from_iterable(earlier), question])
        texts[0 if is_first else -1] = GAP + texts[0 if is_first else -1]
        parts = self._render(texts).split(GAP)
        require(len(parts) == 2, "The chat template does not show a message exactly once; use another tokenizer.")
        return parts[0], parts[1]

    def _render(self, texts: list[str]) -> str:
        if not self.is_chat:
            return "\n\n".join(texts)
        system = [] if self.system is None else [{"role": "system", "content": self.guard.hide(self.system)}]
        turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        options = {"tokenize": False, "add_generation_prompt": True}
        try:
            return self.tokenizer.apply_chat_template(system + turns, **options, **self.guard.hide(self.variables))
        except TemplateError as error:
            cure = "Drop `system`, and put the instruction in the question." if system else "Use another tokenizer."
            raise ValueError(f"The chat template refuses the conversation ({error}). {cure}") from None

    def read_reply(self, ids: Sequence[int]) -> tuple[str | None, str]:
        """The reasoning that a model wrote after such a prompt, if any, and its answer."""
        marked = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        plain = self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return self.split_reply(marked, plain)

    def split_reply(self, marked: str, plain: str) -> tuple[str | None, str]:
        """`read_reply` for a reply that is decoded with its special tokens, which may mark reasoning, and without."""
        reasoning, answer = split_reasoning(self.open_reasoning + marked)
        if reasoning is None:
            return None, plain
        return self.guard.special.sub("", reasoning).strip(), self.guard.special.sub("", answer).lstrip()
