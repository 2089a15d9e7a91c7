"""Fills the room in a prompt with units, the blocks that they belong to, and the headings above them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from read_twice.documents.corpus import Corpus
from read_twice.documents.units import NO_PARENT, stripped, wording_of

SHORTEST_PIECE = 24  # tokens of a row that had to be cut


class Excerpt(NamedTuple):
    """A passage as places in the corpus's `tokens`, and the `context` that was shown above it."""

    span: range
    context: list[range]


class Filling:
    """The units that are kept so far. `gap` is the size of the separator that follows each stretch of them.

    A block of up to `whole` tokens is kept whole.
    """

    def __init__(self, corpus: Corpus, room: int, gap: int, whole: int) -> None:
        self.corpus = corpus
        self.room = room
        self.gap = gap
        self.whole = whole
        self.kept: set[int] = set()
        self.evidence: set[int] = set()  # those that are more than context
        self._wordings: set[tuple[int, ...]] = set()

    def add(self, index: int) -> bool:
        """Keeps a unit, and as much of its context as there is room for. False if there is none for the unit."""
        above = self.corpus.above(index)
        wording = tuple(part for unit in (index, *above[:1]) for part in wording_of(self.corpus.tokens_of(unit)))
        if index not in self.kept and wording in self._wordings:
            return True
        needed = [index, *above[:1]] if self.kept else [index]
        if sum(map(self._cost, needed)) > self.room:
            return False
        for unit in (index, *above):
            if self._cost(unit) > self.room:
                break
            self.room -= self._cost(unit)
            self.kept.add(unit)
        self.evidence.add(index)
        self._wordings.add(wording)
        return True

    def complete(self, index: int, share: int) -> None:
        """Adds what belongs with a unit that was kept, up to `share` tokens."""
        floor = max(0, self.room - share)
        for unit in self.companions(index) if index in self.kept else ():
            if self.room - self._cost(unit) < floor:
                break
            self.room -= self._cost(unit)
            self.kept.add(unit)
            self.evidence.add(unit)

    def companions(self, index: int) -> list[int]:
        """What stands under it, its neighbours in the paragraph, and the rest of a short block; nearest first."""
        units = self.corpus.units
        block = list[int]()
        for above in self.corpus.above(index):
            members = list(self._under(above)) if units[above].binds else []
            if not members or self._is_under(members[-1] + 1, above):
                break
            block = members
        own = list(self._under(index)) if units[index].binds else []
        return list(dict.fromkeys([*own, *self._neighbours(index), *sorted(block, key=lambda unit: abs(unit - index))]))

    def _is_under(self, index: int, top: int) -> bool:
        return index < len(self.corpus.units) and top in self.corpus.above(index)

    def _under(self, top: int) -> Iterator[int]:
        """The first units under one, up to `whole` tokens."""
        units = self.corpus.units
        index = top + 1
        size = 0
        while (
            index < len(units) and units[index - 1].runs_on and self.corpus.parents[index] == self.corpus.parents[top]
        ):
            index += 1  # the rest of its own paragraph
        while self._is_under(index, top) and (size := size + units[index].size) <= self.whole:
            yield index
            index += 1

    def _neighbours(self, index: int) -> list[int]:
        units = self.corpus.units
        return [
            other
            for first, other in ((index - 1, index - 1), (index, index + 1))
            if self._touch(first) and units[first].runs_on
        ]

    def _touch(self, first: int) -> bool:
        units = self.corpus.units
        return 0 <= first < len(units) - 1 and units[first].end == units[first + 1].start

    def _cost(self, index: int) -> int:
        if index in self.kept:
            return 0
        is_attached = (index - 1 in self.kept and self._touch(index - 1)) or (
            index + 1 in self.kept and self._touch(index)
        )
        return self.corpus.units[index].size + (0 if is_attached else self.gap)


def stretches(corpus: Corpus, indices: Iterable[int]) -> list[tuple[int, range]]:
    """Units that follow one another as one span without white space around it, each with its first unit."""
    joined: list[tuple[int, range]] = []
    for index in sorted(indices):
        unit = corpus.units[index]
        first, span = joined[-1] if joined else (index, range(0))
        if joined and span.stop == unit.start:
            joined[-1] = first, range(span.start, unit.end)
        else:
            joined.append((index, range(unit.start, unit.end)))
    return [(first, bare) for first, span in joined if (bare := stripped(corpus.tokens, span))]


def excerpts(corpus: Corpus, kept: set[int], evidence: set[int]) -> list[Excerpt]:
    """A heading that was picked is still the context of what stands under it. A passage has one context."""
    bodies = sorted(evidence - {corpus.parents[index] for index in evidence if _is_top(corpus, index, evidence)})
    groups: list[tuple[list[int], list[int]]] = []  # each one's context and units
    for index in bodies:
        above = [unit for unit in corpus.above(index) if unit in kept]
        context, members = groups[-1] if groups else ([], [])
        if members and members[-1] == index - 1 and [unit for unit in above if unit not in members] == context:
            members.append(index)
        else:
            groups.append((above, [index]))
    return [
        Excerpt(span, [own for unit in reversed(context) for _, own in stretches(corpus, [unit])])
        for context, members in groups
        for _, span in stretches(corpus, members)
    ]


def _is_top(corpus: Corpus, index: int, evidence: set[int]) -> bool:
    parent = corpus.parents[index]
    is_a_piece_of_it = (
        parent == index - 1 and corpus.units[parent].runs_on and corpus.units[parent].size > SHORTEST_PIECE
    )
    return parent != NO_PARENT and not is_a_piece_of_it and corpus.parents[parent] not in evidence
