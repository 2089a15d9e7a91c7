"""The readers that requests ask: those of saved documents, and those of the files that requests carry."""

import hashlib
import os
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.documents.answers import reach_of
from read_twice.documents.file import INDEX_FORMAT
from read_twice.documents.index import IndexMemory, selector_for
from read_twice.documents.reader import Reader, with_memory
from read_twice.documents.watcher import stamp_of
from read_twice.server.job import Attachment, Refusal
from read_twice.server.settings import ATTACHMENT_SLOTS, MAX_PROMPT, ServerSettings
from read_twice.support.checks import require
from read_twice.support.tensor_files import read_metadata
from read_twice.text.files import printable, read_content
from read_twice.text.templates import Renderer

KEPT_READERS, KEPT_TOKENS = 32, 2**21  # of attachments


class SavedDocuments:
    """Each request finds a reader as its file and its sources are now. `options` are for `Reader.load` of an index."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, files: dict[str, str], **options: Any
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.files = files
        self.options = options
        self.readers: dict[str, Reader] = {}
        self._stamps: dict[str, tuple[int, ...] | None] = {}
        for name in files:
            self._open(name)

    def _open(self, name: str) -> None:
        path = self.files[name]
        stamp = stamp_of(path)
        try:
            options = self.options if read_metadata(path).get("format") == INDEX_FORMAT else {}
            self.readers[name] = Reader.load(path, self.model, self.tokenizer, **options)
        except (ValueError, OSError) as error:
            raise ValueError(str(error) if path in str(error) else f"{path}: {error}") from None
        self._stamps[name] = stamp

    def current(self, name: str) -> Reader:
        try:
            if not os.path.exists(self.files[name]):
                warnings.warn("The answer is from this document's earlier file, which is missing now.", stacklevel=1)
            elif stamp_of(self.files[name]) != self._stamps[name]:
                self._open(name)
            self.readers[name].refresh()
        except (ValueError, OSError) as error:
            raise Refusal(503, f"The saved document {name} cannot be brought up to date. {error}") from None
        return self.readers[name]


class Attachments:
    """The indexes of the latest requests' files, each for its owner alone."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        slots: int | None,
        embedder: Any,
        settings: ServerSettings,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.slots = slots or min(ATTACHMENT_SLOTS, max(reach_of(model), ATTACHMENT_SLOTS // 2))
        self.embedder = embedder
        renderer = Renderer(tokenizer)
        self.variables = {name: value for name, value in settings.variables.items() if renderer.mentions(name)}
        self.capacity = KEPT_TOKENS if settings.cache_mib else 0
        self._readers: OrderedDict[tuple[Any, ...], Reader] = OrderedDict()

    def reader(self, owner: bytes, files: Sequence[Attachment], pause: Callable[[], None]) -> tuple[Reader, bool]:
        """Also whether it was kept from an earlier request."""
        key = (owner, *((name, hashlib.sha256(content).digest()) for name, content in files))
        was_kept = key in self._readers
        self._readers[key] = reader = self._readers.pop(key) if was_kept else self._read(files, pause)
        while len(self._readers) > KEPT_READERS or sum(own.tokens for own in self._readers.values()) > self.capacity:
            self._readers.popitem(last=False)
        return reader, was_kept

    def _read(self, files: Sequence[Attachment], pause: Callable[[], None]) -> Reader:
        documents = []
        size = 0
        for name, content in files:
            documents.append(read_content(printable(name), content, "utf-8"))
            size += len(documents[-1].text)
            require(
                size <= MAX_PROMPT, f"A request's files may hold {MAX_PROMPT:,} characters. Serve more with --state."
            )
            pause()
        selector = selector_for(self.model, self.tokenizer, self.slots, self.embedder)
        assert selector is not None
        reader = Reader(self.model, self.tokenizer, embedder=None, chat_template_kwargs=self.variables)
        with_memory(reader, IndexMemory(reader.framer, selector, reach_of(self.model)))
        if selector.embedder is not None:
            selector.embedder.between_batches = pause
        reader.read(documents)  # type: ignore[arg-type]
        if selector.embedder is not None:
            selector.embedder.between_batches = None
        return reader
