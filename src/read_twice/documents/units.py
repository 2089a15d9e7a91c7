"""A text as selection sees it: tokens with a few traits, and units cut at the ends of sentences."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

HASH_PRIME = 2**31 - 1
HASH_BASE = 1_000_003
SHORTEST_UNIT, LONGEST_UNIT = 4, 64  # tokens
FULL_LINE = 10  # tokens; a shorter line was not wrapped
LONGEST_CHARACTER = 4  # tokens
NO_PARENT = -1

Letters = tuple[int, int]  # the hash of a run of letters and digits, and HASH_BASE to its length


class Token(NamedTuple):
    """One token's text, and what cutting and searching must know of it."""

    text_hash: int = 0  # of its text, stripped and in lower case
    hash_shift: int = 1  # HASH_BASE to the length of that text, so that a word hashes alike however it was cut
    newlines: int = 0
    is_blank: bool = False  # white space alone
    is_letters: bool = False  # letters and digits alone
    is_partial: bool = False  # ends inside a character
    is_wide: bool = False  # of a script that has no spaces
    starts_with_space: bool = False
    starts_in_lower_case: bool = False
    ends_sentence: bool = False
    ends_question: bool = False
    ends_clause: bool = False
    text: str = ""  # a space for a special token
    parts: tuple[Letters | str, ...] = ()  # its runs of letters, and each other character


UNFINISHED = Token(is_letters=True, is_partial=True)


class Vocabulary:
    """The traits of tokens. `look_up` gives those of the text that some ids make together, when they are first met."""

    def __init__(self, look_up: Callable[[tuple[int, ...]], Token], size: int) -> None:
        self.look_up = look_up
        self.size = size
        self._known: dict[tuple[int, ...], Token] = {}

    def _traits(self, ids: tuple[int, ...]) -> Token:
        if ids not in self._known:
            self._known[ids] = self.look_up(ids) if 0 <= ids[-1] < self.size else Token()
        return self._known[ids]

    def describe(self, ids: Iterable[int]) -> list[Token]:
        """One `Token` for each id. Where several spell a character, the last has it, and the others are empty."""
        tokens = []
        begun: tuple[int, ...] = ()
        for token_id in ids:
            token = self._traits((*begun, token_id))
            is_unfinished = token.is_partial and len(begun) < LONGEST_CHARACTER - 1
            tokens.append(UNFINISHED if is_unfinished else token)
            begun = (*begun, token_id) if is_unfinished else ()
        return tokens


def hash_of(text: str) -> int:
    total = 0
    for letter in text:
        total = (total * HASH_BASE + ord(letter)) % HASH_PRIME
    return total


ABBREVIATED_WORDS = "al approx assn blvd capt cf corp dept messrs para pp prof sect univ vs"
ABBREVIATIONS = frozenset(map(hash_of, ABBREVIATED_WORDS.split()))


def wording_of(tokens: Sequence[Token]) -> tuple[int, ...]:
    """Equal for texts that differ only in case, in white space or in how they were cut into tokens."""
    whole = 0
    length = 1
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
    start = span.start
    stop = span.stop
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
    is_between_words = (after.starts_with_space and not before.is_partial) or before.is_blank or before.is_wide
    if is_between_words:
        return 0 if before.ends_clause else 10 if before.newlines else 20
    return 60 if before.is_partial else 40
