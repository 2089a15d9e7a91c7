"""The texts that selection chooses from, with an index of their words and the scorers' keys."""

import bisect
import itertools
import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from read_twice.selection.text import Token, Unit, Vocabulary, words_of

BLOCK_ROWS = 4096  # of keys that are stored, and so scored, together

Chunk = list[list[int]]  # the ids of each of some neighbouring units, which an encoder reads together


class SplitText(NamedTuple):
    """One text.

    Attributes:
        ids: all its tokens.
        tokens: their traits.
        units: the spans that can be kept, in order.
        chunk_starts: places at which a skimmed chunk must begin.
    """

    ids: list[int]
    tokens: list[Token]
    units: list[Unit]
    chunk_starts: frozenset[int] = frozenset()


class Encoder(Protocol):
    """The part of a scorer that reads each text once, before any question is known.

    Attributes:
        name: under which its keys are stored.
    """

    name: str

    def identity(self) -> Any:
        """What its keys depend on, as JSON for a saved file."""

    def has_identity(self, saved: Any) -> bool:
        """Whether it would make the keys that were saved with that identity."""

    def group(self, text: SplitText) -> list[list[Unit]]:
        """All the text's units, in the runs that become chunks."""

    def encode(self, chunks: Sequence[Chunk]) -> Iterator[Tensor]:
        """For each chunk its keys, [tokens or units, width], on the CPU. They depend on that chunk alone."""


Encode = Callable[[Encoder, Sequence[Chunk]], Iterable[Tensor]]


def encode_now(encoder: Encoder, chunks: Sequence[Chunk]) -> Iterable[Tensor]:
    return encoder.encode(chunks)


class WordIndex:
    """An inverted index. `words` are the hashes of all units' words in order, and `lengths` counts each unit's."""

    def __init__(self, words: Tensor, lengths: Tensor) -> None:
        self.words, order = words.sort()
        self.owners, self.lengths = torch.repeat_interleave(lengths)[order], lengths.float()

    def counts(self, word: int) -> Tensor:
        """[units], how often each has a word."""
        start, stop = torch.searchsorted(self.words, self.words.new_tensor([word, word + 1])).tolist()
        return torch.bincount(self.owners[start:stop], minlength=len(self.lengths))

    def occurrences(self, query: Sequence[Token]) -> Iterator[tuple[Tensor, float]]:
        """For each word of the query, its `counts` and its inverse document frequency."""
        for counts in map(self.counts, sorted(set(words_of(query)))):
            holders = int(counts.count_nonzero())
            yield counts, math.log1p((len(counts) - holders + 0.5) / (holders + 0.5))

    def coverage(self, query: Sequence[Token], unit: int) -> float:
        """The share of the query's words that a unit has, with each word weighted by its rarity."""
        found = [(bool(counts[unit]), rarity) for counts, rarity in self.occurrences(query)]
        return sum(rarity for is_there, rarity in found if is_there) / (sum(rarity for _, rarity in found) or 1)


class Corpus:
    """Texts end to end, with a token between them that is in no unit, so that no passage spans two.

    Keys that are not stored come from `encode` whenever a scorer asks, a chunk at a time, so memory stays flat.

    Attributes:
        starts: where each text begins in `tokens`.
        tokens: of all texts.
        units: of all texts, by their places in `tokens`.
        longest_unit: in tokens.
        stored: by the name of each encoder, its keys in blocks of rows.
    """

    def __init__(self, vocabulary: Vocabulary, encode: Encode = encode_now) -> None:
        self.vocabulary, self.encode = vocabulary, encode
        self.texts: list[SplitText] = []
        self.starts: list[int] = []
        self.tokens: list[Token] = []
        self.units: list[Unit] = []
        self.longest_unit = 0
        self.stored: dict[str, list[Tensor]] = {}
        self._words, self._word_counts = array("q"), array("q")

    def add(self, texts: Sequence[SplitText], encoders: Iterable[Encoder] = ()) -> None:
        """Afterwards the keys of `encoders` are stored, and no others. If one fails, nothing is added."""
        stored = {}
        for encoder in encoders:
            earlier, keys = self.stored.get(encoder.name, []), self.encode(encoder, _chunks(encoder, texts))
            stored[encoder.name] = [*earlier[:-1], *in_blocks(itertools.chain(earlier[-1:], keys))]
        self.stored = stored
        for text in texts:
            start = len(self.tokens)
            self.texts.append(text)
            self.starts.append(start)
            self.tokens += [*text.tokens, Token()]
            for unit in text.units:
                words = words_of(text.tokens[unit.start : unit.end])
                self.units.append(Unit(start + unit.start, start + unit.end, unit.runs_on))
                self.longest_unit = max(self.longest_unit, unit.size)
                self._words.extend(words)
                self._word_counts.append(len(words))
        for derived in ("words", "unit_sizes", "_line_breaks"):
            vars(self).pop(derived, None)

    def keys(self, encoder: Encoder) -> Iterable[Tensor]:
        """The rows of all its keys in order, some at a time."""
        if encoder.name in self.stored:
            return self.stored[encoder.name]
        return self.encode(encoder, _chunks(encoder, self.texts))

    def store_keys(self, encoder: Encoder) -> None:
        self.stored[encoder.name] = list(in_blocks(self.keys(encoder)))

    @cached_property
    def words(self) -> WordIndex:
        return WordIndex(_as_tensor(self._words), _as_tensor(self._word_counts))

    @cached_property
    def unit_sizes(self) -> Tensor:
        return _as_tensor([unit.size for unit in self.units])

    @cached_property
    def _line_breaks(self) -> Tensor:
        """Before each token."""
        return _as_tensor([0, *(token.newlines for token in self.tokens)]).cumsum(0)

    def text_at(self, place: int) -> int:
        """The index of the text that holds a token."""
        return bisect.bisect_right(self.starts, place) - 1

    def line_at(self, place: int) -> int:
        """A token's line in its text, counting from 1."""
        return 1 + int(self._line_breaks[place] - self._line_breaks[self.starts[self.text_at(place)]])

    def ids_of(self, passage: range) -> list[int]:
        index = self.text_at(passage.start)
        return self.texts[index].ids[passage.start - self.starts[index] : passage.stop - self.starts[index]]


def _as_tensor(numbers: Sequence[int]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.long, device="cpu")


def _chunks(encoder: Encoder, texts: Sequence[SplitText]) -> list[Chunk]:
    return [[text.ids[unit.start : unit.end] for unit in run] for text in texts for run in encoder.group(text)]


def in_blocks(keys: Iterable[Tensor]) -> Iterator[Tensor]:
    """Joins small parts, so that many short texts are scored as quickly as a long one."""
    waiting: list[Tensor] = []
    rows = 0
    for part in keys:
        waiting.append(part)
        rows += len(part)
        if rows >= BLOCK_ROWS:
            block, waiting, rows = torch.cat(waiting) if waiting[1:] else part, [], 0
            yield from block.split(2 * BLOCK_ROWS)
    if waiting:
        yield torch.cat(waiting)
