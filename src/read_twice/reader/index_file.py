"""Opens the file of an `IndexMemory`; docs/checkpoints.md describes it."""

import json
import unicodedata
from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from read_twice.chat.frame import Framer
from read_twice.conversion.migrate import upgrade_index
from read_twice.data.documents import Document
from read_twice.reader.file import UNREADABLE, SavedFile, another_document
from read_twice.reader.index import IndexMemory, Label, selector_for
from read_twice.selection.corpus import Corpus, SplitText
from read_twice.selection.embedder import AUTO_EMBEDDER, Embedder, EmbedderSource, load_embedder
from read_twice.selection.text import Unit
from read_twice.support.checks import require
from read_twice.support.tensor_files import damaged_file, numbered_tensors


def open_index(
    saved: SavedFile,
    model: PreTrainedModel,
    framer: Framer,
    documents: Sequence[Document],
    slots: int | None,
    embedder: EmbedderSource | None,
) -> IndexMemory:
    """Opens an index with the file's own slots and embedder, unless others are given, as `Reader.load` describes."""
    metadata, tensors = upgrade_index(saved.path, saved.fields, saved.tensors, model, framer.tokenizer)
    try:
        fields = {name: json.loads(metadata[name]) for name in ("names", "pages", "titles", "slots", "scorers")}
        labels = [Label(*own) for own in zip(fields["names"], fields["pages"], fields["titles"], strict=True)]
        lengths, counts = tensors["sizes"].T.tolist()
        texts = list(zip(tensors["ids"].split(lengths), tensors["units"].split(counts), strict=True))
        identity = dict(fields["scorers"]).get(Embedder.name)
        if identity not in (None, AUTO_EMBEDDER):
            identity = {name: identity[name] for name in ("source", "options", "probe")}
    except (*UNREADABLE, RuntimeError):
        raise damaged_file(saved.path, "its index cannot be read") from None

    source = _embedder_to_use(saved, identity, embedder, model.device)
    selector = selector_for(model, framer.tokenizer, slots or fields["slots"], source)
    assert selector is not None
    keys = numbered_tensors(tensors, f"keys.{Embedder.name}.{{}}") if selector.embedder is not None else []
    if selector.embedder is not None and keys:
        require(
            selector.embedder.has_identity(identity),
            f"{saved.path} was written with another embedder. Give the one that wrote it, or read the text again.",
        )

    split = []
    for own_ids, own_units in texts:
        ids = own_ids.tolist()
        split.append(SplitText(ids, selector.vocabulary.describe(ids), [Unit(*row) for row in own_units.tolist()]))
    if documents and saved.header.documents is None:
        given = (unicodedata.normalize("NFC", document.text.rstrip()) for document in documents)
        require([*map(framer.guard.plain, given)] == [text.ids for text in split], another_document(saved.path))

    corpus = Corpus(selector.vocabulary)
    corpus.add(split, {Embedder.name: keys} if keys else None)
    if selector.embedder is not None and not keys and sum(lengths) > selector.slots:
        corpus.store_keys(selector.embedder)
    memory = IndexMemory(framer, selector)
    memory.hold(corpus, labels)
    return memory


def _embedder_to_use(
    saved: SavedFile, identity: Any, given: EmbedderSource | None, device: torch.device
) -> EmbedderSource | None:
    """`identity` is what the file says of its embedder: None, "auto", or how to load it."""
    if not isinstance(identity, dict):
        return identity if given == AUTO_EMBEDDER else given
    if given is None or isinstance(given, torch.nn.Module):
        return given
    source = identity["source"] if given == AUTO_EMBEDDER else given
    require(source, f"{saved.path} was written with an embedder that has no name. Give it again.")
    return load_embedder(source, device, **identity["options"])
