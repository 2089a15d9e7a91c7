"""The memory that keeps only the texts, and gives each question a fresh prompt with all of them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from read_twice.documents.answers import reach_of, require_room_for
from read_twice.documents.index import IndexMemory
from read_twice.documents.memory import Change, Plan, Prompt, Request, cited
from read_twice.documents.select import Budget, Selector
from read_twice.text.files import Document
from read_twice.text.frame import Framer
from read_twice.text.prompt import LAYOUTS, longest_context, prompt_text

BETWEEN = "\n\n"  # documents


class FreshMemory:
    """`layout` and `max_length` are `jrt_prompt`'s. With a `selector`, a prompt that is still too long for its slots
    shows passages of the text that is left."""

    def __init__(
        self,
        model: PreTrainedModel,
        framer: Framer,
        selector: Selector | None = None,
        layout: str = LAYOUTS[0],
        max_length: int | None = None,
    ) -> None:
        self.model = model
        self.framer = framer
        self.selector = selector
        self.layout = layout
        self.max_length = max_length
        self.slots = None if selector is None else selector.slots
        self.holds_model_output = False
        self.documents: list[Document] = []
        self.text = ""
        self._indexed: tuple[int, IndexMemory] | None = None  # a number of first characters, and their index

    @property
    def tokens(self) -> int:
        return sum(map(len, self.framer.guard.pieces(self.text)))

    @property
    def nbytes(self) -> int:
        return len(self.text.encode())

    def change(self, plan: Plan, commit: Callable[[Plan], None]) -> None:
        documents = [change.new or change.kept_from(self.documents) for change in plan]
        text = BETWEEN.join(document.text.strip() for document in documents)
        if self.max_length is None and self.selector is None:
            cure = "Give `slots` or --slots, so that each question picks what to read, or cut it with --max-length."
            require_room_for(self.model, self.framer.guard, [text], cure)
        self.documents = documents
        self.text = text
        self._indexed = None
        commit(plan)

    def prompt(self, request: Request) -> Prompt:
        def with_context(size: int) -> Sequence[int]:
            context = self.text[:size].rstrip()
            message = prompt_text(context, request.question, request.cue, request.repeats, self.layout)
            return self.framer.whole(message, request.history)

        size = len(self.text)
        if self.max_length is not None:
            size = longest_context(with_context, size, self.max_length)
        ids = with_context(size)
        if self.selector is None:
            return Prompt(ids, [])
        if Budget(self.selector.slots, request.copies).fits(len(ids)):
            first_lines = (
                (document, 1 + document.text.count("\n", 0, len(document.text) - len(document.text.lstrip())))
                for document in self._first(size)
            )
            return Prompt(
                ids, [cited(d.text.strip(), d.name or "", d.pages, line) for d, line in first_lines], found=True
            )
        if self._indexed is None or self._indexed[0] != size:
            index = IndexMemory(self.framer, self.selector, reach_of(self.model))
            index.change([Change(None, document) for document in self._first(size)], lambda _: None)
            self._indexed = size, index
        # Passages are shown once, since showing them again would halve their room.
        return self._indexed[1].prompt(request._replace(repeats=1, layout=self.layout))

    def _first(self, size: int) -> Iterator[Document]:
        """The documents as far as they lie in that many characters of `text`."""
        for document in self.documents:
            if size > 0:
                indent = len(document.text) - len(document.text.lstrip())
                yield document._replace(text=document.text[: indent + size])
            size -= len(document.text.strip()) + len(BETWEEN)

    def contents(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        raise ValueError(
            f"A {self.model.config.model_type} model has no state that can be kept. Give `slots` or --slots, and an "
            "index of the documents is kept instead."
        )
