"""What `Reader` asks of the ways to keep documents, and what they give it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from transformers import BatchEncoding

from read_twice.reader.frame import Exchange
from read_twice.support.tensor_files import FilePath


class Passage(NamedTuple):
    """A part of a document that the model read for an answer.

    Attributes:
        text: its words.
        document: the name that the document was given, or else its file's path, or else its number, counting from 1.
        line: where it starts in that document's text, or in a PDF on its page, counting from 1.
        page: of a PDF, counting from 1. Otherwise None.
    """

    text: str
    document: str
    line: int
    page: int | None = None


class Request(NamedTuple):
    """One question, and how to put it. The fields are `Reader.ask`'s arguments."""

    question: str
    history: Sequence[Exchange] = ()
    cue: str | None = None
    repeats: int = 1

    @property
    def wording(self) -> str:
        return "\n".join(filter(None, (self.question, self.cue)))


class Prompt(NamedTuple):
    ids: list[int]
    sources: list[Passage]


class Store(Protocol):
    @property
    def tokens(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def add(self, text: str, name: str | None) -> None: ...

    def save(self, path: FilePath, overwrite: bool) -> None: ...

    def load(self, path: FilePath, texts: Sequence[str]) -> None:
        """Fills an empty store. Any `texts` must be the documents that the file was made from."""

    def prompt(self, request: Request) -> Prompt: ...

    def batch(self, rows: Sequence[list[int]]) -> tuple[BatchEncoding, dict[str, Any]]:
        """`generate`'s inputs for these prompts, and its other arguments."""
