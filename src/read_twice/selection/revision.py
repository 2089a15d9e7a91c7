"""Changes a corpus's texts, and encodes only the chunks that are new."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from read_twice.selection.corpus import Chunk, Corpus, Encoder, SplitText

BATCH_TOKENS = 16_384  # of small texts that are encoded together, and so are lost together to an interruption


class Revision:
    """The corpus is left as it is until `corpus` is called, and is of no use afterwards."""

    def __init__(self, corpus: Corpus, encoders: Sequence[Encoder]) -> None:
        self.old, self.encoders = corpus, encoders
        self._texts: list[SplitText] = []
        self._keys: list[dict[str, list[Tensor]]] = []  # of each of those, by the encoder's name
        self._offsets: dict[str, tuple[list[int], list[int]]] = {}

    @property
    def finished(self) -> int:
        """How many of the new texts have all their keys."""
        return len(self._texts)

    def encode(self, texts: Sequence[tuple[int | None, SplitText]]) -> None:
        """Each new text comes with the index of the one that it replaces, if any."""
        batch, size = [], 0
        for number, (old, text) in enumerate(texts, 1):
            batch.append((old, text))
            size += len(text.ids)
            if size >= BATCH_TOKENS or number == len(texts) or len(texts[number][1].ids) >= BATCH_TOKENS:
                found = {encoder.name: self._encoded(encoder, batch) for encoder in self.encoders}
                self._keys += ({name: keys[n] for name, keys in found.items()} for n in range(len(batch)))
                self._texts += (own for _, own in batch)
                batch, size = [], 0

    def _encoded(self, encoder: Encoder, batch: Sequence[tuple[int | None, SplitText]]) -> list[list[Tensor]]:
        known = {chunk: keys for old, _ in batch if old is not None for chunk, keys in self._stored(encoder, old)}
        chunks = [encoder.chunks(text) for _, text in batch]
        missing = [chunk for chunk in dict.fromkeys(itertools.chain.from_iterable(chunks)) if chunk not in known]
        known |= zip(missing, encoder.encode(missing), strict=True)
        return [[known[chunk] for chunk in own] for own in chunks]

    def _stored(self, encoder: Encoder, index: int) -> Iterator[tuple[Chunk, Tensor]]:
        """The chunks of one of the old texts, with their keys."""
        blocks = self.old.stored[encoder.name]
        if encoder.name not in self._offsets:
            sizes = (sum(map(encoder.rows, encoder.chunks(text))) for text in self.old.texts)
            self._offsets[encoder.name] = (
                [0, *itertools.accumulate(sizes)],
                [0, *itertools.accumulate(map(len, blocks))],
            )
        text_starts, block_starts = self._offsets[encoder.name]
        start = text_starts[index]
        for chunk in encoder.chunks(self.old.texts[index]):
            stop = start + encoder.rows(chunk)
            touched = range(bisect.bisect_right(block_starts, start) - 1, bisect.bisect_left(block_starts, stop))
            parts = [blocks[n][max(0, start - block_starts[n]) : stop - block_starts[n]] for n in touched]
            yield chunk, torch.cat(parts) if parts[1:] else parts[0]
            start = stop

    def corpus(self, order: Sequence[int | None]) -> Corpus:
        """Of the old texts at these indices, with the next new one for each None."""
        only_adds = list(order[: len(self.old.texts)]) == list(range(len(self.old.texts)))
        corpus, order = (self.old, order[len(self.old.texts) :]) if only_adds else (Corpus(self.old.vocabulary), order)

        def keys(encoder: Encoder) -> Iterator[Tensor]:
            new = iter(self._keys)
            for old in order:
                yield from (
                    next(new).pop(encoder.name) if old is None else (own for _, own in self._stored(encoder, old))
                )

        new_texts = iter(self._texts)
        texts = [next(new_texts) if old is None else self.old.texts[old] for old in order]
        corpus.add(texts, {encoder.name: keys(encoder) for encoder in self.encoders})
        return corpus
