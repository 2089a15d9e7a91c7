"""Opens the file of an `IndexMemory`, of any version; docs/checkpoints.md describes it."""

import itertools
import json
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.chat.frame import Framer
from read_twice.configuration.base import slots_of
from read_twice.data.documents import Document
from read_twice.reader.file import INDEX_FORMAT, UNREADABLE, VERSIONS, SavedFile, another_document, json_digest
from read_twice.reader.index import HEADS, IndexMemory, selector_for
from read_twice.selection.corpus import SplitText, in_blocks
from read_twice.selection.embedder import Embedder, EmbedderSource, load_embedder
from read_twice.selection.text import Unit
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
    if saved.version < VERSIONS[INDEX_FORMAT]:
        saved = _upgraded(saved, model, framer.tokenizer)
    try:
        fields = {name: json.loads(saved.fields[name]) for name in ("names", "pages", "slots", "scorers")}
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

    memory = IndexMemory(framer, selector)
    memory.names, memory.pages, describe = fields["names"], fields["pages"], selector.vocabulary.describe
    split = [(ids.tolist(), [Unit(start, end, bool(on)) for start, end, on in units.tolist()]) for ids, units in texts]
    if documents and saved.header.documents is None:
        require(memory.tokenized(documents) == [ids for ids, _ in split], another_document(saved.path))
    memory.corpus.add([SplitText(ids, describe(ids), units) for ids, units in split])
    memory.corpus.stored = {name: list(in_blocks(blocks)) for name, blocks in keys.items()}
    for name in encoders.keys() - scorers.keys():
        memory.corpus.store_keys(encoders[name])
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
