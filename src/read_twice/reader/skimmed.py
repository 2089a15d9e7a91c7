"""Documents that have been skimmed, and their file; docs/checkpoints.md describes it."""

import bisect
import json
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from read_twice.generation.selection.sentences import Sentence
from read_twice.reader.stores import Passage
from read_twice.support.tensor_files import (
    FilePath,
    damaged_file,
    read_metadata,
    read_tensors,
    require_version,
    write_tensors,
)

SKIM_FORMAT, SKIM_VERSION = "read-twice-skim", 2  # version 1 has no pages


class Skimmed(NamedTuple):
    """One document.

    Attributes:
        name: what its passages are cited under.
        ids: all its tokens.
        sentences: those that can be kept, so without repeats.
        keys: [the sentences' tokens, key heads * width], in float16.
        pages: for a PDF, the line on which each page starts.
    """

    name: str
    ids: list[int]
    sentences: list[Sentence]
    keys: Tensor
    pages: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + 4 * (len(self.ids) + 3 * len(self.sentences))


def cited(text: str, name: str, pages: Sequence[int], line: int) -> Passage:
    """The passage that starts on a line of a document's whole text."""
    if not pages:
        return Passage(text, name, line)
    page = bisect.bisect_right(pages, line)
    return Passage(text, name, 1 + line - pages[page - 1], page)


def write_skimmed(
    path: FilePath, documents: list[Skimmed], fingerprint: str, system: str | None, overwrite: bool
) -> None:
    tensors = {}
    for index, document in enumerate(documents):
        tensors[f"{index}.ids"] = torch.tensor(document.ids, dtype=torch.int32)
        tensors[f"{index}.sentences"] = torch.tensor(document.sentences, dtype=torch.int32)
        tensors[f"{index}.keys"] = document.keys
    metadata = {"format": SKIM_FORMAT, "version": str(SKIM_VERSION), "fingerprint": fingerprint}
    metadata |= {"names": json.dumps([document.name for document in documents]), "system": json.dumps(system)}
    metadata["pages"] = json.dumps([document.pages for document in documents])
    write_tensors(path, tensors, metadata, overwrite)


def read_skimmed(path: FilePath, fingerprint: str) -> tuple[list[Skimmed], str | None]:
    """The documents, and the system message that they were read with."""
    metadata = read_metadata(path)
    if metadata.get("format") != SKIM_FORMAT:
        raise ValueError(
            f"{path} holds no skimmed documents, which this model needs. Write it with `Reader.save` or "
            "`ask --save-state`, with this model."
        )
    require_version(path, metadata, (1, SKIM_VERSION))
    tensors = read_tensors(path, metadata)
    if metadata.get("fingerprint") != fingerprint:
        raise ValueError(
            f"{path} was written by another model: the fingerprint of the config, weights (and their dtype), active "
            "adapters and tokenizer differs. Load the model that wrote it, or read the text again."
        )
    try:
        documents, names = [], json.loads(metadata["names"])
        all_pages = [[]] * len(names) if metadata["version"] == "1" else json.loads(metadata["pages"])
        for index, (name, pages) in enumerate(zip(names, all_pages, strict=True)):
            sentences = [Sentence(start, end, bool(on)) for start, end, on in tensors[f"{index}.sentences"].tolist()]
            ids, keys = tensors[f"{index}.ids"].tolist(), tensors[f"{index}.keys"]
            documents.append(Skimmed(name, ids, sentences, keys, tuple(pages)))
        return documents, json.loads(metadata["system"])
    except KeyError as error:
        raise damaged_file(path, f"it lacks {error}") from None
