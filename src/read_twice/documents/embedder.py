"""Scores with a sentence-transformers model, which finds passages that say a thing in other words."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from read_twice.documents.corpus import DEEPEST_CONTEXT, Chunk, Corpus, Encoder, SplitText
from read_twice.documents.scorers import Queries, Scorer, progress_bar
from read_twice.documents.units import NO_PARENT, Unit, ends_paragraph
from read_twice.support.checks import require

SHORTEST_PARAGRAPH, LONGEST_PARAGRAPH = 10, 192  # tokens. A shorter one, such as a title, joins the next.
LONGEST_CONTEXT = 56  # tokens of headings before one
BATCH = 256  # paragraphs that the library sorts by length and embeds in one call
PROBE, PROBE_WIDTH = "Which embedder wrote this file?", 32  # a text whose vector identifies one, and how much of it
UNRELATED = ("invoice", "giraffe", "timeout", "Who painted it?", "The soup needs salt.", "volcano")

AUTO_EMBEDDER = "auto"  # as an `embedder`: the default one, which is loaded only once it is needed
DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
EmbedderSource = str | os.PathLike[str] | nn.Module  # a hub id, a folder, or a SentenceTransformer


def load_embedder(source: EmbedderSource, device: torch.device, **options: Any) -> Any:
    """The SentenceTransformer. `options` are for its constructor."""
    from sentence_transformers import SentenceTransformer  # which takes seconds to import

    if isinstance(source, SentenceTransformer):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"`embedder` must be a hub id, a folder or a SentenceTransformer, not {type(source).__name__}.")
    name = os.fspath(source)
    require(name.strip(), "`embedder` is empty. Name one, or give `embedder=None` or --embedder none.")
    place = str(Path(name).resolve()) if os.path.isdir(name) else name
    try:
        model = SentenceTransformer(place, device="cpu" if device.type == "meta" else str(device), **options)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"The embedder {name} could not be loaded ({str(error).strip().splitlines()[0]}). Give the folder or hub "
            "id of a sentence-transformers model as `embedder` or --embedder. To select by shared words alone, give "
            "`embedder=None` or --embedder none."
        ) from error
    model.loaded_from = place
    return model


@functools.lru_cache(maxsize=2)
def _shared_embedder(name: str, device: torch.device) -> Any:
    """One copy of the default embedder serves all readers."""
    return load_embedder(name, device)


def embedder_for(
    source: EmbedderSource | None, tokenizer: PreTrainedTokenizerBase, device: torch.device
) -> "Embedder | None":
    """What a caller's `embedder` stands for. One that the caller named is loaded now, so that a mistake shows early."""
    if source == AUTO_EMBEDDER:
        return Embedder(DEFAULT_EMBEDDER, tokenizer, device) if DEFAULT_EMBEDDER else None
    return None if source is None else Embedder(load_embedder(source, device), tokenizer, device)


class Embedder(Scorer):
    """Gives each unit the similarity of its paragraph to the query.

    `source` is a SentenceTransformer, or the name of one that is loaded on first use. `tokenizer` is the language
    model's, and turns its ids into text.
    """

    name = "embedder"

    def __init__(self, source: Any, tokenizer: PreTrainedTokenizerBase, device: torch.device) -> None:
        self.source = source
        self.tokenizer = tokenizer
        self.device = device
        self.between_batches: Callable[[], None] | None = None  # where a server lets other requests in
        self._unrelated: float | None = None

    @property
    def is_default(self) -> bool:
        """Whether it stands for "auto". One that the caller named is already loaded."""
        return isinstance(self.source, str)

    @property
    def model(self) -> Any:
        return _shared_embedder(self.source, self.device) if self.is_default else self.source

    @property
    def encoders(self) -> list[Encoder]:
        return [self]

    def identity(self) -> dict[str, Any]:
        """How to load it again, and what it makes of one text. No release of the library changes that."""
        source = getattr(self.model, "loaded_from", None) or getattr(self.model.tokenizer, "name_or_path", "")
        options = {"prompts": self.model.prompts, "truncate_dim": self.model.truncate_dim}
        probe = self._embed(self.model.encode_document, [PROBE])[0, :PROBE_WIDTH]
        return {
            "source": str(Path(source).resolve()) if os.path.isdir(source) else source,
            "options": options,
            "probe": probe.tolist(),
        }

    def has_identity(self, saved: Any) -> bool:
        own = torch.tensor(self.identity()["probe"])
        theirs = torch.tensor(saved["probe"])
        return own.shape == theirs.shape and bool((own - theirs).norm() <= 0.03 * theirs.norm())  # for half precision

    def chunks(self, text: SplitText) -> list[Chunk]:
        """Each paragraph, item or row, under its headings."""
        limit = self.model.max_seq_length or LONGEST_PARAGRAPH * 2
        longest = int(min(LONGEST_PARAGRAPH, limit * 3 / 4))  # its own tokenizer may cut finer
        paragraphs: list[list[Unit]] = []
        size = 0
        is_ended = True
        by_start = {unit.start: unit for unit in text.units}
        headers = {unit.start for unit in text.units if not unit.binds and unit.parent != NO_PARENT}
        for unit in text.units:
            last = paragraphs[-1][-1] if paragraphs else unit
            is_apart = unit.parent not in (last.parent, last.start) or (unit.parent in headers and not last.runs_on)
            if is_ended or is_apart or size + unit.size > longest:
                paragraphs.append([])
                size = 0
            paragraphs[-1].append(unit)
            size += unit.size
            is_ended = size >= SHORTEST_PARAGRAPH and ends_paragraph(text.tokens, unit)

        def context_of(unit: Unit) -> list[Unit]:
            above: list[Unit] = []
            while unit.parent in by_start and len(above) < DEEPEST_CONTEXT:
                above.insert(0, unit := by_start[unit.parent])
            return above

        contexts = (itertools.chain.from_iterable(text.ids_of(context_of(own[0]))) for own in paragraphs)
        return [
            Chunk(text.ids_of(own), tuple(above)[-LONGEST_CONTEXT:])
            for own, above in zip(paragraphs, contexts, strict=True)
        ]

    def rows(self, chunk: Chunk) -> int:
        return len(chunk.units)

    def encode(self, chunks: Sequence[Chunk]) -> Iterator[Tensor]:
        """For each paragraph, its vector once for each unit: [units, width], in float16."""
        with progress_bar("Embedding", chunks) as progress:
            for start in range(0, len(chunks), BATCH):
                batch = chunks[start : start + BATCH]
                rows = [[*chunk.context, *chunk.ids] for chunk in batch]
                vectors = self._embed(self.model.encode_document, self._texts(rows)).half()
                if self.between_batches is not None:
                    self.between_batches()
                progress.update(sum(chunk.size for chunk in batch))
                yield from (vector.repeat(self.rows(chunk), 1) for vector, chunk in zip(vectors, batch, strict=True))

    def score(self, queries: Queries, corpus: Corpus) -> Tensor:
        vectors = torch.cat([self._embed(self.model.encode_query, [text]) for text in self._texts(queries)])
        return torch.cat([self.model.similarity(vectors, keys.float()) for keys in corpus.keys(self)], dim=1)

    def likeness(self, texts: list[str], others: list[str]) -> Tensor:
        """[texts, others], 1 for the same meaning and 0 for none in common, whatever this embedder's own scale is."""

        def cosines(first: Sequence[str], second: Sequence[str]) -> Tensor:
            vectors = nn.functional.normalize(self._embed(self.model.encode_query, [*first, *second]))
            return vectors[: len(first)] @ vectors[len(first) :].T

        if self._unrelated is None:
            self._unrelated = min(float(cosines(UNRELATED[::2], UNRELATED[1::2]).mean()), 0.99)
        return ((cosines(texts, others) - self._unrelated) / (1 - self._unrelated)).clamp(0, 1)

    def _texts(self, rows: Sequence[list[int]]) -> list[str]:
        return [self.tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip() for ids in rows]

    @staticmethod
    def _embed(encode: Any, texts: list[str]) -> Tensor:
        return encode(texts, convert_to_tensor=True, show_progress_bar=False).to("cpu", torch.float32)
