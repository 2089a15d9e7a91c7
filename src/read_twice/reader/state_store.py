"""Keeps documents as the recurrent state that reading them left. It has one size, and forgets."""

import warnings
from collections.abc import Sequence
from typing import Any

from transformers import BatchEncoding, PreTrainedConfig, PreTrainedModel

from read_twice.generation.limits import OUTRUNS_WINDOW
from read_twice.prompting.pieces import left_padded
from read_twice.prompting.prompt import prompt_text
from read_twice.reader.answers import continuing
from read_twice.reader.frame import Exchange, Framer
from read_twice.reader.intake import after_reading
from read_twice.reader.stores import Prompt, Request
from read_twice.state.cache import RecurrentCache
from read_twice.support.checks import require
from read_twice.support.tensor_files import FilePath

TRAINED_LENGTH = 2048  # of the published Based and Mamba-2 models


def warn_if_outrun(config: PreTrainedConfig, tokens: int) -> None:
    """For a model without windows that set a limit. `generate` itself speaks for one with them."""
    span = (config.encoder_length if getattr(config, "has_encoder", False) else None) or TRAINED_LENGTH
    if getattr(config, "exact_span", None) is None and tokens > span:
        warnings.warn(OUTRUNS_WINDOW.format(span=span), stacklevel=2)


def document_text(framer: Framer, text: str, is_first: bool) -> str:
    """A document as the model is shown it: after the start of the chat template, or after another document."""
    return (framer.around((), "", is_first=True)[0] if is_first else "\n\n") + framer.guard.hide(text.strip())


def sequel_text(framer: Framer, texts: Sequence[str] | None, request: Request) -> str:
    """What follows the documents. They stand in the first message, so a conversation goes on after them."""
    require(
        texts or request.repeats == 1,
        "To read the document again, give --context beside --state, or `documents` to `Reader.load`.",
    )
    document = "\n\n".join(text.strip() for text in texts) if texts and request.repeats > 1 else "-"
    text = prompt_text(document, request.question, request.cue, request.repeats, "context_first")
    sequel, history = text[len(document) :], list(request.history)
    if history:
        history[0], sequel = Exchange(f"\n\n{history[0].question}", history[0].answer), sequel.lstrip()
    return framer.around(history, sequel, is_first=True)[1]


class StateStore:
    """`texts` are the documents, or None if only their state is at hand."""

    def __init__(self, model: PreTrainedModel, framer: Framer) -> None:
        self.model, self.framer = model, framer
        self.cache: RecurrentCache = model.cache_class()
        self.texts: list[str] | None = []

    @property
    def tokens(self) -> int:
        return self.cache.get_seq_length()

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes

    def add(self, text: str, name: str | None) -> None:
        pieces = self.framer.document(text, is_first=not self.cache.is_initialized)
        self.cache = after_reading(self.model, self.framer.guard, self.cache, pieces)
        warn_if_outrun(self.model.config, self.tokens)
        if self.texts is not None:
            self.texts.append(text)

    def save(self, path: FilePath, overwrite: bool) -> None:
        self.cache.save(path, overwrite)

    def load(self, path: FilePath, texts: Sequence[str]) -> None:
        self.cache, self.texts = self.model.cache_class.load(path), list(texts) or None
        require(self.cache.batch_size == 1, f"{path} holds {self.cache.batch_size} rows; save one with --save-state.")
        self.model.get_decoder().accept(self.cache)
        length = sum(len(ids) for index, text in enumerate(texts) for ids in self.framer.document(text, not index))
        require(
            not texts or length == self.tokens,
            f"{path} is the state of another document than the one given. Give that one, or read this one again.",
        )
        warn_if_outrun(self.model.config, self.tokens)

    def prompt(self, request: Request) -> Prompt:
        return Prompt(self.framer.guard.encode(sequel_text(self.framer, self.texts, request)), [])

    def batch(self, rows: Sequence[list[int]]) -> tuple[BatchEncoding, dict[str, Any]]:
        return continuing(self.cache, left_padded(self.framer.tokenizer, rows)), {"cache": self.cache.copy()}
