"""Words as hashes, which are the same however a tokenizer cut them, and an index of them."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from read_twice.documents.units import HASH_BASE, HASH_PRIME, Letters, Token, hash_of

JOINERS = frozenset("_.-")
HYPHENS = frozenset("-\u2010")
SPACE: Letters = ord(" "), HASH_BASE
LONGEST_GAP = 80  # characters
ENDINGS = ("", "s", "es", "e", "ed", "ing")  # English
STEM = 5  # letters, which in most languages leave a word's ending out
LONG_WORD = re.compile(rf"[^\W\d_]{{{STEM},}}")
OTHER_FORM = 0.6  # what a word with another of those endings counts for


def hashes_of(words: str) -> frozenset[int]:
    return frozenset(map(hash_of, words.split()))


FUNCTION_WORDS = hashes_of(
    """a about all am an and any are as at be been by can could d did do does for from get give had has have he
    hello her hey hi him his how i if in is it its ll m many me much my no not now of ok on or our please pls s she
    should so some t tell thank thanks that the their them there these they this those to today up us ve was we were
    what whats when where which who whom whose why will with would you your"""
)
WORDS_OF_ASKING = hashes_of(  # which a question has, and its answer need not
    """actually after again allowed anyone anything around available based before best big bought buy call called came
    check come configured current currently default defined didn doesn doing don done else exactly far fast find full
    given go goes going gone got happen happened happens here high isn just keep kept kind know large last latest let
    like live located long look low made make may mean means mention mentioned might must need needed needs often old
    one out people placed put quickly ran really right run running runs said say says see set show small someone
    something soon sort specified still stored supposed take takes than then thing things too took try use used uses
    using value want way went were work works yet"""
)
MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
SAME_WORDS = {  # each spelling's usual one
    **{hash_of(month): hash_of(month[:3]) for month in (*MONTHS, "sept")},
    **{hash_of(f"{day}{ending}"): hash_of(str(day)) for day in range(1, 32) for ending in ("st", "nd", "rd", "th")},
}
MONTH = "|".join(f"{month[:3]}(?:{month[3:]})?" for month in MONTHS)
DAY = r"(?P<day>[0-3]?\d)(?:st|nd|rd|th)?"
DATES = tuple(
    re.compile(rf"(?<![a-z\d]){form}(?!\d)")
    for form in (
        rf"{DAY}(?: of |[ ./-]+)(?P<month>{MONTH})\b",
        rf"(?P<month>{MONTH})(?: the |[ .-]+){DAY}",
        rf"\d{{4}}[/-](?P<month>[01]\d)[/-]{DAY}",
        rf"{DAY}[/.](?P<month>[01]?\d)[/.]\d{{4}}",
        rf"(?P<month>[01]?\d)/{DAY}/\d{{4}}",
    )
)
CAMEL_CASE = re.compile(r"\b[A-Za-z][a-z]{1,30}(?:[A-Z][a-z]{0,30}){1,12}\b")


def letters_of(text: str) -> Letters:
    return hash_of(text), pow(HASH_BASE, len(text), HASH_PRIME)


def _followed(word: int, letters: Letters) -> int:
    return (word * letters[1] + letters[0]) % HASH_PRIME


class Word(NamedTuple):
    """A run of letters and digits. In a script without spaces, each token is one.

    Attributes:
        hash, shift: its `Letters`, in lower case.
        start, end: the tokens that it lies in.
        gap: the characters between it and the word before.
        is_name: whether it starts with a capital.
    """

    hash: int
    shift: int
    start: int
    end: int
    gap: str
    is_name: bool


def spelled_words(tokens: Iterable[Token]) -> list[Word]:
    words: list[Word] = []
    gap = ""
    is_inside = False
    for place, token in enumerate(tokens):
        for part in token.parts:
            if isinstance(part, str):
                gap = gap[-LONGEST_GAP:] + part
                is_inside = False
                continue
            if is_inside and not token.is_wide:
                begun = words[-1]
                shift = begun.shift * part[1] % HASH_PRIME
                words[-1] = Word(_followed(begun.hash, part), shift, begun.start, place + 1, begun.gap, begun.is_name)
            else:
                words.append(Word(*part, place, place + 1, gap, token.text.lstrip()[:1].isupper()))
            gap = ""
            is_inside = not token.is_wide
    return words


def words_of(tokens: Iterable[Token]) -> list[int]:
    return [word.hash for word in spelled_words(tokens)]


def terms_of(tokens: Sequence[Token]) -> list[int]:
    """What is searched: each word, and those that are made of several.

    Those are `-k`, `18.04` and `max_tokens`, a word that a line's end has broken, and each two words of a name. In a
    script without spaces, they are each two characters or tokens. A long word beyond ASCII also counts by its stem,
    `maxTokens` by its parts, and a date however it is written.
    """
    terms: list[int] = []
    last: Word | None = None
    compound: int | None = None  # of `last` and all that is joined to it
    for word in spelled_words(tokens):
        gap = word.gap
        letters = (word.hash, word.shift)
        if last is not None and gap in JOINERS:
            compound = _followed(_followed(last.hash if compound is None else compound, letters_of(gap)), letters)
        else:
            terms += [] if compound is None else [compound]
            dashes = gap[len(gap.rstrip("-")) :]
            compound = _followed(hash_of(dashes), letters) if len(dashes) in (1, 2) else None
        if last is not None:
            is_broken = gap[:1] in HYPHENS and gap[1:].rstrip(" ") == "\n"
            if is_broken or not gap:
                terms.append(_followed(last.hash, letters))
            elif word.is_name and last.is_name and gap.isspace() and last.hash not in FUNCTION_WORDS:
                terms.append(_followed(_followed(last.hash, SPACE), letters))
        terms.append(SAME_WORDS.get(word.hash, word.hash))
        last = word
    text = "".join(" " if token.is_wide else token.text for token in tokens)
    return terms + ([] if compound is None else [compound]) + _stems_of(text) + _humps_of(text) + _dates_of(text)


def _humps_of(text: str) -> list[int]:
    return [hash_of(hump.lower()) for name in CAMEL_CASE.findall(text) for hump in re.findall(".[a-z]+", name)]


def _dates_of(text: str) -> list[int]:
    """For each date its month, its day, and both together. One that can be read in two ways gives both."""
    terms: list[int] = []
    for date in (found for form in DATES for found in form.finditer(text.lower())) if re.search(r"\d", text) else ():
        is_a_number = date["month"].isdecimal()
        if not is_a_number or 1 <= int(date["month"]) <= len(MONTHS):
            month = (MONTHS[int(date["month"]) - 1] if is_a_number else date["month"])[:3]
            terms += map(hash_of, (month, str(int(date["day"])), f"{month} {int(date['day'])}"))
    return terms


def _stems_of(text: str) -> list[int]:
    """The first letters of each long word that is not ASCII, whose endings `other_forms` does not know."""
    words = () if text.isascii() else LONG_WORD.findall(text.lower())
    return [hash_of(f"{word[:STEM]}*") for word in words if not word.isascii()]


def other_forms(word: int) -> set[int]:
    """With each ending in place of each other. Taking off one that it lacks gives a number that matches nothing."""
    if word in FUNCTION_WORDS:
        return set()
    endings = [letters_of(ending) for ending in ENDINGS]
    stems = ((word - ending) * pow(shift, -1, HASH_PRIME) % HASH_PRIME for ending, shift in endings)
    is_a_stem = [stem for stem in stems if stem > HASH_BASE]  # of more than one letter
    return {_followed(stem, ending) for stem in is_a_stem for ending in endings} - {word} - FUNCTION_WORDS


class WordIndex:
    """An inverted index. `words` are the hashes of all units' words in order, and `lengths` counts each unit's."""

    def __init__(self, words: Tensor, lengths: Tensor) -> None:
        self.words, order = words.sort()
        self.owners = torch.repeat_interleave(lengths)[order]
        self.lengths = lengths.float()

    def counts(self, words: Sequence[int]) -> Tensor:
        """[units], how often each has any of the words."""
        wanted = self.words.new_tensor(words)
        starts, stops = (torch.searchsorted(self.words, wanted, right=right).tolist() for right in (False, True))
        found = [self.owners[start:stop] for start, stop in zip(starts, stops, strict=True) if start < stop]
        return torch.bincount(torch.cat([self.owners[:0], *found]), minlength=len(self.lengths))

    def occurrences(self, terms: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Each term's count in each unit, [units, terms], and its inverse document frequency, [terms]."""
        counts = self.lengths.new_zeros(len(self.lengths), len(terms))
        for column, term in zip(counts.T, terms, strict=True):
            column += self.counts([term]) + OTHER_FORM * self.counts(list(other_forms(term)))
        return counts, self.rarity(counts.count_nonzero(0))

    def rarity(self, holders: Tensor) -> Tensor:
        return torch.log1p((len(self.lengths) - holders + 0.5) / (holders + 0.5))
