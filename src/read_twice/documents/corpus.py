"""The texts that selection chooses from, with an index of their words and the scorers' keys."""

import bisect
import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from read_twice.documents.units import NO_PARENT, Token, Unit, Vocabulary
from read_twice.documents.words import WordIndex, terms_of, words_of

BLOCK_ROWS = 4096  # of keys that are stored, and so scored, together

DEEPEST_CONTEXT = 6  # headings and lead-ins above a unit that count for it
CONTEXT_WEIGHT = 0.8  # of a match in one of those, beside 1 for a match in the unit itself
NEIGHBOURS = 3  # units on each side whose matches count for one, as a name does for a later "she"
NEIGHBOUR_WEIGHT = 0.5
OPENING_WORDS = 8  # with which a paragraph says what it is about


class Chunk(NamedTuple):
    """What an encoder reads together: the ids of some neighbouring `units`, after those of any `context`."""

    units: tuple[tuple[int, ...], ...]
    context: tuple[int, ...] = ()

    @property
    def ids(self) -> list[int]:
        return list(itertools.chain.from_iterable(self.units))

    @property
    def size(self) -> int:
        return sum(map(len, self.units))


class SplitText(NamedTuple):
    """One text.

    Attributes:
        ids: all its tokens.
        tokens: their traits.
        units: the spans that can be kept, in order.
    """

    ids: list[int]
    tokens: list[Token]
    units: list[Unit]

    def ids_of(self, units: Iterable[Unit]) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(self.ids[unit.start : unit.end]) for unit in units)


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

    def chunks(self, text: SplitText) -> list[Chunk]:
        """All the text's units, in order."""

    def rows(self, chunk: Chunk) -> int:
        """How many its keys have."""

    def encode(self, chunks: Sequence[Chunk]) -> Iterator[Tensor]:
        """For each chunk its keys, [units, width], on the CPU. They depend on that chunk alone."""


Encode = Callable[[Encoder, Sequence[Chunk]], Iterable[Tensor]]


def encode_now(encoder: Encoder, chunks: Sequence[Chunk]) -> Iterable[Tensor]:
    return encoder.encode(chunks)


class Corpus:
    """Texts end to end, with a token between them that is in no unit, so that no passage spans two.

    Keys that are not stored come from `encode` whenever a scorer asks, a chunk at a time, so memory stays flat.

    Attributes:
        starts: where each text begins in `tokens`.
        tokens: of all texts.
        units: of all texts, by their places in `tokens`.
        parents: the index of each unit's parent, or NO_PARENT.
        longest_unit: in tokens.
        stored: by the name of each encoder, its keys in blocks of rows.
    """

    def __init__(self, vocabulary: Vocabulary, encode: Encode = encode_now) -> None:
        self.vocabulary = vocabulary
        self.encode = encode
        self.texts: list[SplitText] = []
        self.starts: list[int] = []
        self.tokens: list[Token] = []
        self.units: list[Unit] = []
        self.parents: list[int] = []
        self.longest_unit = 0
        self.stored: dict[str, list[Tensor]] = {}
        self._words = array("q")
        self._word_counts = array("q")

    def add(self, texts: Sequence[SplitText], keys: Mapping[str, Iterable[Tensor]] | None = None) -> None:
        """`keys` are those of the texts, by the encoder's name. Afterwards only those encoders' are stored."""
        stored = {}
        for name, own in (keys or {}).items():
            earlier = self.stored.get(name, [])
            stored[name] = [*earlier[:-1], *in_blocks(itertools.chain(earlier[-1:], own))]
        self.stored = stored
        for text in texts:
            start = len(self.tokens)
            self.texts.append(text)
            self.starts.append(start)
            self.tokens += [*text.tokens, Token()]
            numbers = {unit.start: number for number, unit in enumerate(text.units, len(self.units))}
            for unit in text.units:
                self.parents.append(numbers.get(unit.parent, NO_PARENT))
                words = terms_of(text.tokens[unit.start : unit.end])
                self.units.append(unit.moved(start))
                self.longest_unit = max(self.longest_unit, unit.size)
                self._words.extend(words)
                self._word_counts.append(len(words))
        for derived in ("words", "openings", "unit_sizes", "_parent_rows", "_line_breaks", "_text_numbers"):
            vars(self).pop(derived, None)

    def keys(self, encoder: Encoder) -> Iterable[Tensor]:
        """The rows of all its keys in order, some at a time."""
        if encoder.name in self.stored:
            return self.stored[encoder.name]
        return self.encode(encoder, _chunks(encoder, self.texts))

    def part(self, indices: Sequence[int]) -> "Corpus":
        """A corpus of some of the texts, with their stored keys, of which each unit has one row."""
        wanted = torch.isin(self._text_numbers, _as_tensor(indices))
        keys = {}
        for name, blocks in self.stored.items():
            masks = wanted.split([len(block) for block in blocks])
            keys[name] = [block[mask] for block, mask in zip(blocks, masks, strict=True)]
        part = Corpus(self.vocabulary, self.encode)
        part.add([self.texts[index] for index in indices], keys)
        return part

    def store_keys(self, encoder: Encoder) -> None:
        self.stored[encoder.name] = list(in_blocks(self.keys(encoder)))

    @cached_property
    def words(self) -> WordIndex:
        return WordIndex(_as_tensor(self._words), _as_tensor(self._word_counts))

    @cached_property
    def openings(self) -> WordIndex:
        """Of the first words of each paragraph, heading or row."""
        opens = [True, *(not unit.runs_on for unit in self.units[:-1])]
        spans = (
            self.tokens[unit.start : unit.end] if first else [] for unit, first in zip(self.units, opens, strict=True)
        )
        words = [words_of(span)[:OPENING_WORDS] for span in spans]
        return WordIndex(_as_tensor([word for own in words for word in own]), _as_tensor(list(map(len, words))))

    @cached_property
    def _parent_rows(self) -> Tensor:
        return _as_tensor(self.parents)

    def with_context(self, matches: Tensor) -> Tensor:
        """Each unit's match with each part of a query, [units, parts], raised to those of the units above it."""
        rows = torch.arange(len(matches))
        above = self._parent_rows
        raised = matches
        for _ in range(DEEPEST_CONTEXT):
            has_one = above != NO_PARENT
            rows = rows[has_one]
            above = above[has_one]
            if not len(rows):
                break
            raised = raised.index_put((rows,), torch.maximum(raised[rows], CONTEXT_WEIGHT * matches[above]))
            above = self._parent_rows[above]
        return raised

    def with_neighbours(self, matches: Tensor) -> Tensor:
        """Each unit's matches, [units, parts], raised to a share of those of the units near it in its text."""
        raised = matches.clone()
        for distance in range(1, NEIGHBOURS + 1):
            weight = NEIGHBOUR_WEIGHT * (self._text_numbers[distance:] == self._text_numbers[:-distance])[:, None]
            raised[distance:] = torch.maximum(raised[distance:], weight * matches[:-distance])
            raised[:-distance] = torch.maximum(raised[:-distance], weight * matches[distance:])
        return raised

    @cached_property
    def _text_numbers(self) -> Tensor:
        """[units], the text that each is in."""
        return torch.repeat_interleave(_as_tensor([len(text.units) for text in self.texts]))

    def above(self, index: int) -> list[int]:
        """The units that are a unit's context, nearest first."""
        found: list[int] = []
        while (index := self.parents[index]) != NO_PARENT and len(found) < DEEPEST_CONTEXT:
            found.append(index)
        return found

    def tokens_of(self, index: int) -> list[Token]:
        return self.tokens[self.units[index].start : self.units[index].end]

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
    return [chunk for text in texts for chunk in encoder.chunks(text)]


def in_blocks(keys: Iterable[Tensor]) -> Iterator[Tensor]:
    """Joins small parts, so that many short texts are scored as quickly as a long one."""
    waiting: list[Tensor] = []
    rows = 0
    for part in keys:
        waiting.append(part)
        rows += len(part)
        if rows >= BLOCK_ROWS:
            block = torch.cat(waiting) if waiting[1:] else part
            waiting = []
            rows = 0
            yield from block.split(2 * BLOCK_ROWS)
    if waiting:
        yield torch.cat(waiting)


BATCH_TOKENS = 16_384  # of small texts that are encoded together, and so are lost together to an interruption


class Revision:
    """The corpus is left as it is until `corpus` is called, and is of no use afterwards."""

    def __init__(self, corpus: Corpus, encoders: Sequence[Encoder]) -> None:
        self.old = corpus
        self.encoders = encoders
        self._texts: list[SplitText] = []
        self._keys: list[dict[str, list[Tensor]]] = []  # of each of those, by the encoder's name
        self._offsets: dict[str, tuple[list[int], list[int]]] = {}

    @property
    def finished(self) -> int:
        """How many of the new texts have all their keys."""
        return len(self._texts)

    def encode(self, texts: Sequence[tuple[int | None, SplitText]]) -> None:
        """Each new text comes with the index of the one that it replaces, if any."""
        batch = []
        size = 0
        for number, (old, text) in enumerate(texts, 1):
            batch.append((old, text))
            size += len(text.ids)
            if size >= BATCH_TOKENS or number == len(texts) or len(texts[number][1].ids) >= BATCH_TOKENS:
                found = {encoder.name: self._encoded(encoder, batch) for encoder in self.encoders}
                self._keys += ({name: keys[n] for name, keys in found.items()} for n in range(len(batch)))
                self._texts += (own for _, own in batch)
                batch = []
                size = 0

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
