"""Long documents with questions: a user's passages joined, or invented facts among them."""

import itertools
import random
import re
from collections.abc import Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from read_twice.support.checks import require
from read_twice.support.dependencies import needs
from read_twice.text.encoding import plain_ids
from read_twice.text.questions import Question

TOKENS_A_FACT = 80
GIVEN_NAMES = """Abel Bianca Carlos Dalia Emil Farah Gustav Hana Idris Jolene Kofi Leila Marek Noor Oskar Priya Quentin
Rhea Stefan Tamar Ulrich Vera Wendell Ximena Yusuf Zelda Anton Beatrix Cormac Delphine Edgar Freya Gideon Helga Ingrid
Jasper Katya Lionel Miriam Nestor Ophelia Pablo Rosalind Soren Thea Umberto Wanda Xavier Yolanda Zoltan"""
FAMILY_NAMES = """Abara Bellamy Castillo Dunmore Eriksen Fontaine Galloway Haddad Ibarra Jansen Kowalski Lindqvist
Moreau Nakamura Okafor Petrov Quigley Rahman Sandoval Thackeray Underhill Varga Whitlock Yamada Zielinski Ashdown
Brennan Chaudhry Delacroix Engel Fairbanks Gruber Holloway Iversen Jovanovic Keating Lombardi Mbeki Novak Ostrowski
Pemberton Rasmussen Szabo Tanaka Ueda Valdez Winslow Yardley Zamora Aldridge"""


class Need(NamedTuple):
    """What must be kept: one of `texts`, on one of the document's `lines`."""

    texts: list[str]
    lines: range


class Case(NamedTuple):
    """`passage` is the right one alone. `overlap` is the share of the question's words that it has, if that varies."""

    id: str
    question: str
    answers: list[str]
    needs: list[Need]
    passage: str
    overlap: float | None = None


class LongTask(NamedTuple):
    """Tasks of one `series` differ only in `tokens`."""

    name: str
    document: str
    cases: list[Case]
    series: str
    tokens: int


def _passages_within(questions: Sequence[Question], tokenizer: PreTrainedTokenizerBase, tokens: float) -> list[str]:
    passages = []
    total = 0
    for passage in dict.fromkeys(question.context for question in questions):
        total += len(plain_ids(tokenizer, passage)) + 2
        if total > tokens:
            break
        passages.append(passage)
    return passages


def _lines_of(paragraphs: Sequence[str]) -> dict[str, range]:
    """Where each paragraph lies once they are joined by blank lines."""
    starts = itertools.accumulate((paragraph.count("\n") + 2 for paragraph in paragraphs), initial=1)
    return {text: range(a, b - 1) for text, (a, b) in zip(paragraphs, itertools.pairwise(starts), strict=True)}


def word_overlap(question: str, passage: str) -> float:
    """The share of the question's words, without English stop words, that occur in the passage."""
    asked, present = (set(re.findall(r"\w+", text.lower())) for text in (question, passage))
    asked -= set(needs("bm25s.stopwords").STOPWORDS_EN_PLUS)
    return len(asked & present) / max(1, len(asked))


def joined_task(
    name: str, questions: Sequence[Question], tokenizer: PreTrainedTokenizerBase, length: int | None, skip: int
) -> LongTask:
    """All the passages as one document, or as many of the first as make `length` tokens."""
    passages = _passages_within(questions, tokenizer, length or float("inf"))
    lines = _lines_of(passages)
    document = "\n\n".join(passages)
    cases = [
        Case(
            q.id,
            q.question,
            q.answers,
            [Need(q.answers, lines[q.context])],
            q.context,
            word_overlap(q.question, q.context),
        )
        for q in questions[skip:]
        if q.context in lines
    ]
    require(cases, f"No question of {name} is left to ask; lower --skip, or raise --context-length.")
    title = f"{name}, first {length:,} tokens" if length else name
    return LongTask(title, document, cases, name, len(plain_ids(tokenizer, document)))


def facts_task(
    filler: Sequence[Question], tokenizer: PreTrainedTokenizerBase, length: int, is_chained: bool
) -> LongTask:
    """Locker codes among other text, `length` tokens in all. Many people share a given or a family name.

    With `is_chained`, a question names only someone's office mate, so that one fact leads to the other.
    """
    rng = random.Random(f"facts {length}")
    names = list(map(" ".join, itertools.product(GIVEN_NAMES.split(), FAMILY_NAMES.split())))
    count = min(max(2, length // TOKENS_A_FACT), len(names)) // 2 * 2
    people = rng.sample(names, count)
    owners, mates = (people[::2], people[1::2]) if is_chained else (people, [])
    codes = {
        owner: str(code) for owner, code in zip(owners, rng.sample(range(10_000, 100_000), len(owners)), strict=True)
    }
    facts = {owner: f"The locker code of {owner} is {code}." for owner, code in codes.items()}
    links = {owner: f"{mate} shares an office with {owner}." for owner, mate in zip(owners, mates, strict=False)}

    invented = [*facts.values(), *links.values()]
    room = length - len(plain_ids(tokenizer, "\n\n".join(invented)))
    paragraphs = _passages_within(filler, tokenizer, room)
    require(
        len(paragraphs) < len({question.context for question in filler}),
        f"The passages of --data are too few to fill {length:,} tokens; give more files, or lower --facts.",
    )
    for fact in invented:
        paragraphs.insert(rng.randint(0, len(paragraphs)), fact)
    lines = _lines_of(paragraphs)
    cases = []
    for index, (owner, fact) in enumerate(facts.items()):
        needed = [fact, links[owner]] if is_chained else [fact]
        subject = f"the person who shares an office with {mates[index]}" if is_chained else owner
        wanted = [Need([text.removesuffix(".")], lines[text]) for text in needed]
        cases.append(
            Case(owner, f"What is the locker code of {subject}?", [codes[owner]], wanted, "\n\n".join(needed[::-1]))
        )
    series = "chains of two facts" if is_chained else "keyed facts"
    return LongTask(f"{series}, {length:,} tokens", "\n\n".join(paragraphs), cases, series, length)
