"""Opens the file of an `IndexMemory`, of any version; docs/checkpoints.md describes it."""

import itertools
import json
import unicodedata
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.chat.frame import Framer
from read_twice.configuration.base import slots_of
from read_twice.data.documents import Document
from read_twice.reader.file import UNREADABLE, SavedFile, another_document, json_digest
from read_twice.reader.index import HEADS, IndexMemory, Label, selector_for
from read_twice.selection.corpus import Corpus, SplitText
from read_twice.selection.embedder import Embedder, EmbedderSource, load_embedder
from read_twice.selection.text import Unit, anchored_starts
from read_twice.state.fingerprint import fingerprint
from read_twice.state.signature import ANOTHER_MODEL
from read_twice.support.checks import require
from read_twice.support.tensor_files import damaged_file


def open_index(
    saved: SavedFile,
    model: PreTrainedModel,
    framer: Framer,
    documents: Sequence[Document],
    slots: int | None,
    embedder: EmbedderSource | None,
) -> IndexMemory:
    """With the file's own slots and scorers, as `Reader.load` describes."""
    if saved.version < 3:
        saved = _upgraded(saved, model, framer.tokenizer)
    try:
        fields = {name: json.loads(saved.fields[name]) for name in ("names", "pages", "slots", "scorers")}
        titles = json.loads(saved.fields["titles"]) if saved.version > 3 else [0] * len(fields["names"])
        labels = [Label(*own) for own in zip(fields["names"], fields["pages"], titles, strict=True)]
        scorers, tensors = dict(fields["scorers"]), saved.tensors
        lengths, counts = tensors["sizes"].T.tolist()
        texts = list(zip(tensors["ids"].split(lengths), tensors["units"].split(counts), strict=True))
        keys = {name: _numbered(tensors, f"keys.{name}.{{}}") for name in scorers}
        its_embedder = scorers.get(Embedder.name) and (
            scorers[Embedder.name]["source"],
            scorers[Embedder.name]["options"],
        )
    except (*UNREADABLE, RuntimeError):
        raise damaged_file(saved.path, "its index cannot be read") from None

    if its_embedder and not isinstance(embedder, torch.nn.Module):
        require(
            embedder or its_embedder[0], f"{saved.path} was written with an embedder that has no name. Give it again."
        )
        embedder = load_embedder(embedder or its_embedder[0], model.device, **its_embedder[1])
    selector = selector_for(model, framer.tokenizer, slots or fields["slots"], embedder, uses_heads=HEADS in scorers)
    assert selector is not None
    encoders = {encoder.name: encoder for encoder in selector.scorer.encoders}
    for name, identity in scorers.items():
        require(
            name in encoders and encoders[name].has_identity(identity),
            f"{saved.path} was written with another {'model' if name == HEADS else name}. Give the one that wrote it, "
            "or read the text again.",
        )

    memory, corpus, split = IndexMemory(framer, selector), Corpus(selector.vocabulary), []
    for own_ids, own_units in texts:
        tokens, units = (
            selector.vocabulary.describe(ids := own_ids.tolist()),
            [Unit(*row) for row in own_units.tolist()],
        )
        split.append(SplitText(ids, tokens, units, anchored_starts(tokens, units)))
    if documents and saved.header.documents is None:
        given = (unicodedata.normalize("NFC", document.text.rstrip()) for document in documents)
        require([*map(framer.guard.plain, given)] == [text.ids for text in split], another_document(saved.path))
    corpus.add(split, keys)
    for name in encoders.keys() - scorers.keys():
        corpus.store_keys(encoders[name])
    memory.hold(corpus, labels)
    return memory


def _numbered(tensors: dict[str, Tensor], pattern: str) -> list[Tensor]:
    names = itertools.takewhile(tensors.__contains__, map(pattern.format, itertools.count()))
    return [tensors[name] for name in names]


def _upgraded(saved: SavedFile, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> SavedFile:
    """A file of version 1 or 2 in today's form. Those have three tensors a document, and one hash of all they need."""
    require(slots_of(model.config), ANOTHER_MODEL)
    backbone = model.get_decoder()
    means, words = backbone.skimmer.key_mean.float().flatten().tolist(), sorted(tokenizer.get_vocab().items())
    require(
        saved.fields.get("fingerprint") == json_digest([fingerprint(backbone), means, words]),
        f"{saved.path} was written by another model: the fingerprint of the config, weights (and their dtype), active "
        "adapters and tokenizer differs. Load the model that wrote it, or read the text again.",
    )
    ids, units, keys = (_numbered(saved.tensors, f"{{}}.{name}") for name in ("ids", "sentences", "keys"))
    sizes = torch.tensor([[len(own_ids), len(own_units)] for own_ids, own_units in zip(ids, units, strict=True)])
    tensors = {"ids": torch.cat(ids), "units": torch.cat(units), "sizes": sizes}
    tensors |= {f"keys.{HEADS}.{number}": part for number, part in enumerate(keys)}
    (heads,) = backbone.selector().scorer.encoders
    added = {"pages": [[]] * len(ids), "slots": model.config.slots, "scorers": {HEADS: heads.identity()}}
    return saved._replace(tensors=tensors, fields={name: json.dumps(v) for name, v in added.items()} | saved.fields)
