"""The tokens around the documents in a prompt: the chat template, earlier exchanges and the question."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from read_twice.chat.encoding import TextGuard
from read_twice.prompting.pieces import PLACE
from read_twice.support.checks import require


class Exchange(NamedTuple):
    question: str
    answer: str


class Framer:
    """Renders prompts with a gap for the documents. Special-token strings in users' text stay text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, system: str | None) -> None:
        self.tokenizer, self.system, self.guard = tokenizer, system, TextGuard(tokenizer)
        self.is_chat = bool(tokenizer.chat_template)
        require(self.is_chat or system is None, "`system` needs a chat template; put the instruction in the question.")

    def plain(self, text: str) -> list[int]:
        return self.guard.plain(text)

    def start(self, rendered: str) -> list[int]:
        return ([] if self.is_chat else self.guard.start_tokens) + self.guard.encode(rendered)

    def document(self, text: str, is_first: bool) -> Iterator[list[int]]:
        """A document's ids in pieces: after the start of the prompt, or else after another document."""
        if is_first and not self.is_chat:
            yield self.guard.start_tokens
        yield from self.guard.pieces(text.strip(), self.around((), "", is_first=True)[0] if is_first else "\n\n")

    def around(self, earlier: Sequence[Exchange], question: str, is_first: bool) -> tuple[str, str]:
        """The rendered text before and after the gap, which opens the first user message or else the last."""
        texts = [*(text for exchange in earlier for text in exchange), question]
        # A user's own copy of the gap's name must not pass for it, so the name is made longer than any of them.
        gap = PLACE + "-" * (1 + max(map(len, [self.system or "", *texts])))
        texts = self.guard.hide(texts)
        texts[0 if is_first else -1] = gap + texts[0 if is_first else -1]
        parts = self._render(texts).split(gap, 1)
        require(len(parts) == 2, "The chat template does not show a message as it is; use another tokenizer.")
        return parts[0], parts[1]

    def _render(self, texts: list[str]) -> str:
        if not self.is_chat:
            return "\n\n".join(texts)
        system = [] if self.system is None else [{"role": "system", "content": self.guard.hide(self.system)}]
        turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        return self.tokenizer.apply_chat_template(system + turns, tokenize=False, add_generation_prompt=True)
