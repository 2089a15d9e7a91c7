"""A text as selection sees it: tokens with a few traits, and units cut at the ends of sentences.

The traits can come from a table that conversion made, so none of this needs a tokenizer.
"""

import itertools
import string
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from torch import Tensor

HASH_PRIME, HASH_BASE = 2**31 - 1, 1_000_003
SHORTEST_UNIT, LONGEST_UNIT = 4, 64  # tokens
FULL_LINE = 10  # tokens; a shorter line was not wrapped
REPEATED_PASSAGE = 48  # tokens; a shorter repeat, such as a form's label, belongs to what surrounds it
SKIMMED_CHUNK = 256  # tokens
ANCHOR_SPACING = 4  # one unit in so many may end a chunk early, by its own wording
TABLE_COLUMNS = 14  # the first fields of `Token`
NO_PARENT = -1
LONGEST_STAND_IN = 32  # characters

Letters = tuple[int, int]  # the hash of a run of letters and digits, and HASH_BASE to its length


class Token(NamedTuple):
    """Its first fields are a row of the table. A token that was added after conversion has the defaults."""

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
    text: str = ""  # from a table, a stand-in with the same punctuation, length and line breaks
    parts: tuple[Letters | str, ...] = ()  # its runs of letters, and each other character


class Vocabulary(dict[int, Token]):
    """The traits of each token. `look_up` gives them when a token is first met."""

    def __init__(self, look_up: Callable[[int], Token], size: int) -> None:
        super().__init__()
        self.look_up, self.size = look_up, size

    @classmethod
    def from_table(cls, table: Tensor) -> "Vocabulary":
        """`table` is [known tokens, the fields of `Token`]."""
        rows = table.cpu()
        return cls(lambda token_id: _with_stand_in(Token(*rows[token_id].tolist())), len(rows))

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


ABBREVIATIONS = frozenset(
    map(
        hash_of,
        [
            "al",
            "approx",
            "assn",
            "blvd",
            "capt",
            "cf",
            "corp",
            "dept",
            "messrs",
            "para",
            "pp",
            "prof",
            "sect",
            "univ",
            "vs",
        ],
    )
)


@cache
def _short_texts() -> dict[tuple[int, int], str]:
    """By their hash and shift: the digits, and the runs of punctuation that give a text its structure."""
    runs = ["".join(marks) for size in (1, 2, 3) for marks in itertools.product(string.punctuation, repeat=size)]
    runs += [mark * size for mark in "#-=*_~^`" for size in range(4, LONGEST_STAND_IN + 1)]
    runs += [*map(str, range(1000)), *"\u2010\u2019\u2022"]
    return {(hash_of(run), pow(HASH_BASE, len(run), HASH_PRIME)): run for run in runs}


def _with_stand_in(token: Token) -> Token:
    """A table has no text, but its hashes give away short runs of punctuation. All else passes for letters."""
    letters = token.text_hash, token.hash_shift
    if token.is_blank or token.is_control:
        text = "\n" * token.newlines or " "
        return token._replace(text=text, parts=tuple(text))
    size = next((n for n in range(LONGEST_STAND_IN) if pow(HASH_BASE, n, HASH_PRIME) == token.hash_shift), 1)
    known = _short_texts().get(letters)
    bare = known or ("x" if token.starts_in_lower_case else "X") + "x" * (size - 1)
    is_word = token.is_letters or not (known or token.ends_sentence or token.ends_clause)
    before, after = " " * bool(token.starts_with_space), "\n" * token.newlines
    return token._replace(
        text=before + bare + after, parts=(*before, *([letters] if is_word else known or "."), *after)
    )


def wording_of(tokens: Sequence[Token]) -> tuple[int, ...]:
    """Equal for texts that differ only in case, in white space or in how they were cut into tokens."""
    whole, length = 0, 1
    for token in tokens:
        whole = (whole * token.hash_shift + token.text_hash) % HASH_PRIME
        length = length * token.hash_shift % HASH_PRIME
    return whole, length  # one hash of 31 bits would collide within a long book


class Unit(NamedTuple):
    """A span that is kept whole or not at all, such as a sentence with the line break after it.

    Attributes:
        start, end: its first token, and the one after its last.
        runs_on: whether its paragraph continues.
        parent: the `start` of the unit without which it means little: a heading, a table's header, a list's lead-in.
        binds: whether the units under it belong together, as a list's items do and a table's rows do not.
    """

    start: int
    end: int
    runs_on: bool = False
    parent: int = NO_PARENT
    binds: bool = False

    @property
    def size(self) -> int:
        return self.end - self.start

    def moved(self, by: int) -> "Unit":
        parent = NO_PARENT if self.parent == NO_PARENT else self.parent + by
        return Unit(self.start + by, self.end + by, self.runs_on, parent, self.binds)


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


def split_sentences(tokens: Sequence[Token], span: range, longest: int, is_one_sentence: bool = False) -> list[Unit]:
    """Sentences that cover `span`. Those of more than `longest` tokens come in even pieces."""
    sentences: list[Unit] = []
    start = line_start = span.start
    text_end = stripped(tokens, span).stop
    for place in span:
        is_last = place + 1 == span.stop
        may_end = place + 1 - start >= SHORTEST_UNIT and place + 1 < text_end and not is_one_sentence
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
        stop = place if token.ends_sentence else place - 1
        follows_a_stop = tokens[stop].ends_sentence and not _ends_an_abbreviation(tokens, stop)
        first = next((other for other in tokens[place + 1 : place + 17] if not other.is_blank), after)
        ends_in_a_word = before.starts_in_lower_case or before.text.strip() in (",", "-", "\u2010", ".")
        is_wrapped = first.starts_in_lower_case or (line_length >= FULL_LINE and ends_in_a_word)
        return is_paragraph_end or follows_a_stop or not is_wrapped
    if not token.ends_sentence:
        return False
    first = next((other for other in tokens[place + 1 : place + 5] if not other.is_blank), after)
    is_followed_well = token.is_wide or (after.starts_with_space and not first.starts_in_lower_case)
    return is_followed_well and not _ends_an_abbreviation(tokens, place)


def _ends_an_abbreviation(tokens: Sequence[Token], stop: int) -> bool:
    """Such as "Dr." or "J.", or a list's number. To join two sentences by mistake costs little."""
    start = stop
    while start > max(0, stop - 8) and tokens[start - 1].is_letters and not tokens[start].starts_with_space:
        start -= 1
    word = "".join(token.text for token in tokens[start:stop]).strip()
    if tokens[stop].text.strip() != "." or not word:
        return False
    opens_its_line = start == 0 or tokens[start - 1].newlines > 0
    is_short_name = len(word) == 1 or (len(word) <= 3 and word[1:].islower() and word[0].isupper())
    return opens_its_line if word.isdigit() else is_short_name or wording_of(tokens[start:stop])[0] in ABBREVIATIONS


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
    """Drops passages that came before under the same heading, blank ones, and copies of those in `kept_anyway`."""
    known = {wording_of(sentence) for sentence in kept_anyway}
    wordings = {sentence: wording_of(tokens[sentence.start : sentence.end]) for sentence in sentences}
    has_text = [s for s in sentences if not all(token.is_blank for token in tokens[s.start : s.end])]
    candidates = [sentence for sentence in has_text if wordings[sentence] not in known]
    by_start = {sentence.start: wordings[sentence] for sentence in candidates}
    wordings = {sentence: (*wording, *by_start.get(sentence.parent, ())) for sentence, wording in wordings.items()}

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


def anchored_starts(tokens: Sequence[Token], units: Sequence[Unit], forced: Collection[int] = ()) -> frozenset[int]:
    """Where chunks begin. The text itself decides, so that soon after an edit they are the chunks that they were."""
    starts, size = set(), SKIMMED_CHUNK
    for unit in units:
        is_anchor = 2 * size >= SKIMMED_CHUNK and wording_of(tokens[unit.start : unit.end])[0] % ANCHOR_SPACING == 0
        if is_anchor or size + unit.size > SKIMMED_CHUNK or unit.start in forced:
            starts.add(unit.start)
            size = 0
        size += unit.size
    return frozenset(starts)
