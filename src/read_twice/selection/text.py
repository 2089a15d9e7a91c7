"""A text as selection sees it: tokens with a few traits, words as hashes, and units cut at the ends of sentences.

The traits come from a table that conversion made, so none of this needs a tokenizer.
"""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

HASH_PRIME, HASH_BASE = 2**31 - 1, 1_000_003
SHORTEST_UNIT, LONGEST_UNIT = 4, 64  # tokens
FULL_LINE = 10  # tokens; a shorter line was not wrapped
REPEATED_PASSAGE = 48  # tokens; a shorter repeat, such as a form's label, belongs to what surrounds it
SKIMMED_CHUNK = 256  # tokens


class Token(NamedTuple):
    """One row of the table, in this order. A token that was added after conversion has the defaults."""

    text_hash: int = 0  # of its text, stripped and in lower case
    hash_shift: int = 1  # HASH_BASE to the length of that text, so that a word hashes alike however it was cut
    newlines: int = 0
    is_blank: bool = False  # white space alone
    is_control: bool = False  # a special token
    is_letters: bool = False  # letters and digits alone
    is_initial: bool = False  # one capital letter
    is_partial: bool = False  # holds part of a character
    is_wide: bool = False  # of a script that has no spaces
    starts_with_space: bool = False
    starts_in_lower_case: bool = False
    ends_sentence: bool = False
    ends_question: bool = False
    ends_clause: bool = False


class Vocabulary(dict[int, Token]):
    """The traits of each token. `look_up` gives them when a token is first met."""

    def __init__(self, look_up: Callable[[int], Token], size: int) -> None:
        super().__init__()
        self.look_up, self.size = look_up, size

    @classmethod
    def from_table(cls, table: Tensor) -> "Vocabulary":
        """`table` is [known tokens, the fields of `Token`]."""
        rows = table.cpu()
        return cls(lambda token_id: Token(*rows[token_id].tolist()), len(rows))

    def __missing__(self, token_id: int) -> Token:
        self[token_id] = self.look_up(token_id) if 0 <= token_id < self.size else Token()
        return self[token_id]

    def describe(self, ids: Iterable[int]) -> list[Token]:
        return [self[token_id] for token_id in ids]


def hash_of(text: str) -> int:
    total = 0
    for letter in text:
        total = (total * HASH_BASE + ord(letter)) % HASH_PRIME
    return total


def words_of(tokens: Iterable[Token]) -> list[int]:
    """The hash of each word, in lower case."""
    words: list[int] = []
    is_inside = False
    for token in tokens:
        if token.is_letters and is_inside and not (token.starts_with_space or token.is_wide):
            words[-1] = (words[-1] * token.hash_shift + token.text_hash) % HASH_PRIME
        elif token.is_letters:
            words.append(token.text_hash)
        is_inside = token.is_letters and not token.is_wide
    return words


def wording_of(tokens: Sequence[Token]) -> tuple[int, ...]:
    """Equal for texts that differ only in case, in white space or in how they were cut into tokens."""
    whole = 0
    for token in tokens:
        whole = (whole * token.hash_shift + token.text_hash) % HASH_PRIME
    return whole, hash(tuple(words_of(tokens)))  # one hash of 31 bits would collide within a long book


class Unit(NamedTuple):
    """A span that is kept whole or not at all, such as a sentence with the line break after it.

    It is the tokens from `start` up to `end`, and `runs_on` if its paragraph continues.
    """

    start: int
    end: int
    runs_on: bool = False

    @property
    def size(self) -> int:
        return self.end - self.start


def stripped(tokens: Sequence[Token], span: range) -> range:
    start, stop = span.start, span.stop
    while start < stop and tokens[start].is_blank:
        start += 1
    while start < stop and tokens[stop - 1].is_blank:
        stop -= 1
    return range(start, stop)


def ends_paragraph(tokens: Sequence[Token], unit: Unit) -> bool:
    """Whether a blank line follows. The text's last word and its line break may be one token."""
    text_end = stripped(tokens, range(unit.start, unit.end)).stop
    return sum(token.newlines for token in tokens[max(unit.start, text_end - 1) : unit.end]) > 1


def split_sentences(tokens: Sequence[Token], span: range, longest: int) -> list[Unit]:
    """Sentences that cover `span`. Those of more than `longest` tokens come in even pieces."""
    sentences: list[Unit] = []
    start = line_start = span.start
    for place in span:
        is_last = place + 1 == span.stop
        may_end = place + 1 - start >= SHORTEST_UNIT and not is_last
        if is_last or (may_end and _ends_here(tokens, place, line_length=place - line_start)):
            sentences += _in_pieces(tokens, start, place + 1, longest)
            start = place + 1
        if tokens[place].newlines:
            line_start = place + 1
    return sentences


def _ends_here(tokens: Sequence[Token], place: int, line_length: int) -> bool:
    before, token, after = tokens[place - 1 : place + 2]
    if after.newlines:
        return False
    if token.newlines:
        is_paragraph_end = token.newlines > 1 or before.newlines > 0
        follows_a_stop = token.ends_sentence or before.ends_sentence
        is_wrapped = after.starts_in_lower_case or (line_length >= FULL_LINE and before.starts_in_lower_case)
        return is_paragraph_end or follows_a_stop or not is_wrapped
    is_followed_well = token.is_wide or (after.starts_with_space and not after.starts_in_lower_case)
    return token.ends_sentence and is_followed_well and not before.is_initial


def _in_pieces(tokens: Sequence[Token], start: int, end: int, longest: int) -> Iterator[Unit]:
    while end - start > longest:
        pieces = -(-(end - start) // longest)
        middle = start + (end - start) // pieces
        nearby = range(max(start + 1, middle - 10), min(start + longest, middle + 10) + 1)
        cut = min(nearby, key=lambda place: abs(place - middle) + _cost_of_cut(tokens[place - 1], tokens[place]))
        yield Unit(start, cut, runs_on=True)
        start = cut
    yield Unit(start, end, runs_on=not tokens[end - 1].newlines)


def _cost_of_cut(before: Token, after: Token) -> int:
    """In tokens that it is worth moving a cut to avoid."""
    is_between_words = after.starts_with_space or before.is_blank or before.is_wide
    if is_between_words:
        return 0 if before.ends_clause else 10 if before.newlines else 20
    return 60 if before.is_partial and after.is_partial else 40


def without_repeats(
    tokens: Sequence[Token], sentences: Sequence[Unit], kept_anyway: Collection[Sequence[Token]] = ()
) -> list[Unit]:
    """Drops passages that came before, sentences of white space alone, and copies of those in `kept_anyway`."""
    known = {wording_of(sentence) for sentence in kept_anyway}
    wordings = {sentence: wording_of(tokens[sentence.start : sentence.end]) for sentence in sentences}
    has_text = [s for s in sentences if not all(token.is_blank for token in tokens[s.start : s.end])]
    candidates = [sentence for sentence in has_text if wordings[sentence] not in known]

    first_of = {wordings[sentence]: sentence for sentence in reversed(candidates)}
    repeats: set[Unit] = set()
    for run in _repeated_runs(candidates, wordings):
        copies = [sentence for sentence in run if first_of[wordings[sentence]] != sentence]
        if sum(sentence.size for sentence in copies) >= REPEATED_PASSAGE:
            repeats.update(copies)
    return [sentence for sentence in candidates if sentence not in repeats]


def _repeated_runs(sentences: Sequence[Unit], wordings: Mapping[Unit, Hashable]) -> list[list[Unit]]:
    """Runs in which each sentence has followed the one before it earlier too."""
    runs: list[list[Unit]] = []
    seen = set()
    for first, second in itertools.pairwise(sentences):
        pair = wordings[first], wordings[second]
        if pair in seen and runs and runs[-1][-1] == first:
            runs[-1].append(second)
        elif pair in seen:
            runs.append([first, second])
        seen.add(pair)
    return runs


def in_chunks(sentences: Sequence[Unit], starts: Collection[int] = ()) -> list[list[Unit]]:
    """Whole sentences, at most SKIMMED_CHUNK tokens at a time. One that begins at any of `starts` opens a chunk."""
    chunks: list[list[Unit]] = []
    size = SKIMMED_CHUNK
    for sentence in sentences:
        if size + sentence.size > SKIMMED_CHUNK or sentence.start in starts:
            chunks.append([])
            size = 0
        chunks[-1].append(sentence)
        size += sentence.size
    return chunks
