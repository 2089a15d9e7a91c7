"""What `Reader` asks of a memory, which is its way to keep documents, and what a memory gives back."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

from read_twice.documents.answers import State
from read_twice.documents.scorers import Scorer
from read_twice.text.files import Document
from read_twice.text.frame import Exchange
from read_twice.text.prompt import LAYOUTS


@dataclass(frozen=True)
class Passage:
    """A part of a document that the model read for an answer.

    Attributes:
        text: its words.
        document: the name that the document was given, or else its file's path, or else its number, counting from 1.
        line: where it starts in that document's text, or in a PDF on its page, counting from 1.
        page: of a PDF, or its slide, counting from 1. Otherwise None.
        context: what the model saw above it, a line each: its file's name, its headings, a table's header or a lead-in.
        stale: "missing" or "unreadable" if its file is that now, so that this is the text from before. Otherwise None.
    """

    text: str
    document: str
    line: int
    page: int | None = None
    context: str = ""
    stale: str | None = None


def cited(text: str, name: str, pages: Sequence[int], line: int) -> Passage:
    """The passage that starts on a line of a document's whole text. `pages` are the lines on which pages start."""
    if not pages:
        return Passage(text, name, line)
    page = bisect.bisect_right(pages, line)
    return Passage(text, name, 1 + line - pages[page - 1], page)


class Request(NamedTuple):
    """One question, and how to put it.

    Attributes:
        question: as in `Reader.ask`, and so are the next three.
        history: earlier exchanges.
        cue: the start of the answer.
        repeats: how many times the prompt shows the text and the question.
        copies: how many times `generate` will read that whole prompt.
        layout: as in `jrt_prompt`, when a fresh prompt's memory asks an index.
        scorer: for a study, in place of the reader's own.
        floor: for a study, as in `select`.
        system: more instructions. A state has read its system message, so there they lead the question.
        whole: as in `Reader.ask`.
        answer_tokens: the room that the answer needs after a whole text.
    """

    question: str
    history: Sequence[Exchange] = ()
    cue: str | None = None
    repeats: int = 1
    copies: int = 1
    layout: str = LAYOUTS[0]
    scorer: Scorer | None = None
    floor: float | None = None
    system: str | None = None
    whole: bool | None = None
    answer_tokens: int = 128

    def with_system_in_question(self) -> "Request":
        return self._replace(question="\n\n".join(filter(None, (self.system, self.question))), system=None)

    @property
    def wording(self) -> str:
        return "\n".join(filter(None, (self.question, self.cue)))


class Prompt(NamedTuple):
    """All that the model needs for one answer.

    Attributes:
        ids: the tokens that it has yet to read.
        sources: the passages among them, if it selects.
        state: what those tokens continue, if anything.
        reused: how many tokens of the documents need not be read again.
        found: as in `Answer`, and so is the next.
        reason: why it is not found.
        is_partial: whether it has passages where the question needs the whole text, so that it must not be answered.
    """

    ids: Sequence[int]
    sources: list[Passage]
    state: State | None = None
    reused: int = 0
    found: bool | None = None
    reason: str | None = None
    is_partial: bool = False

    def is_declined(self, decline: bool) -> bool:
        return self.is_partial or (decline and self.found is False)


Item = TypeVar("Item")


class Change(NamedTuple):
    """One document of a changed memory. It is kept (`old` alone), added (`new` alone) or replaced (both).

    Attributes:
        old: its index before the change.
        new: the text to read.
    """

    old: int | None
    new: Document | None = None

    def kept_from(self, items: Sequence[Item]) -> Item:
        """The kept document's entry in a list from before the change."""
        assert self.old is not None
        return items[self.old]


Plan = Sequence[Change]


class Memory(Protocol):
    """index.py, states.py and fresh.py hold the three kinds. `Reader` lets one thread at a time use them.

    Attributes:
        slots: those that it selects for, or None.
        holds_model_output: whether what it keeps was computed by the model's weights, and so fits no others.
    """

    slots: int | None
    holds_model_output: bool

    @property
    def tokens(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def change(self, plan: Plan, commit: Callable[[Plan], None]) -> None:
        """Makes the plan's documents all that it holds, and then tells `commit`. After a failure nothing has changed.

        An index that is interrupted keeps the documents that it has finished, and commits the plan that says so.
        """

    def prompt(self, request: Request) -> Prompt: ...

    def contents(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors and the metadata of its file, to which `Reader` adds the header."""
