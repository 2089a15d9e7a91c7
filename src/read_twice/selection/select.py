"""`select`: fills the gap in a prompt with the passages that its question needs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from read_twice.configuration.selection import PromptFormat
from read_twice.selection.budget import Budget
from read_twice.selection.corpus import Corpus
from read_twice.selection.scorers import Queries, Scorer, relative
from read_twice.selection.text import Token, Unit, Vocabulary, stripped, wording_of
from read_twice.support.checks import require

# Weak passages mislead a small model, so a unit must reach a floor on the way from the mean score to the best.
FLOOR = 0.7
FLOOR_BESIDE_A_MATCH = 0.9  # where the best unit has most of the query's words, and others are look-alikes
MATCHING_COVERAGE = 0.6


class Selector(NamedTuple):
    """All that it takes to select for one model: its slots, how its tokens and prompts look, and how to rank."""

    slots: int
    vocabulary: Vocabulary
    prompt_format: PromptFormat
    scorer: Scorer


class Frame(NamedTuple):
    """A prompt with a gap for passages.

    Attributes:
        before: the ids before the gap.
        after: those after it.
        separator: those that follow each passage.
        queries: what to score the corpus against. Several pick in turns.
        repeats: how many times the passages are shown.
        between: the ids between two showings.
    """

    before: list[int]
    after: list[int]
    separator: list[int]
    queries: Queries
    repeats: int = 1
    between: Sequence[int] = ()


class Selection(NamedTuple):
    """A finished prompt, and its passages as places in the corpus's `tokens`, in order."""

    ids: list[int]
    passages: list[range]


def select(
    frames: Sequence[Frame], corpus: Corpus, scorer: Scorer, budget: Budget, floor: float | None = None
) -> list[Selection]:
    """For each frame, the whole corpus if that fits, and otherwise its best units. They share one pass over the keys.

    `floor` replaces the usual ones. With minus infinity, passages fill the budget.
    """
    rooms = [_room_for_passages(frame, corpus, budget) for frame in frames]
    wholes = [_whole_if_it_fits(corpus, room, len(frame.separator)) for frame, room in zip(frames, rooms, strict=True)]
    choosing = [frame for frame, whole in zip(frames, wholes, strict=True) if whole is None]
    require(
        all(frame.queries for frame in choosing),
        "The last message is empty, so nothing says what to keep of this long prompt. Put a question in it.",
    )
    queries = [query for frame in choosing for query in frame.queries]
    strengths = iter(relative(scorer.score(queries, corpus)) if queries else ())

    selections = []
    for frame, room, passages in zip(frames, rooms, wholes, strict=True):
        if passages is None:
            rankings = [_ranking(corpus, query, next(strengths), floor) for query in frame.queries]
            passages = _choose_passages(corpus, _in_turns(rankings, len(corpus.units)), room, len(frame.separator))
        shown = [token for passage in passages for token in (*corpus.ids_of(passage), *frame.separator)]
        earlier_showings = [*shown, *frame.between] * (frame.repeats - 1)
        selections.append(Selection(frame.before + earlier_showings + shown + frame.after, passages))
    return selections


def _room_for_passages(frame: Frame, corpus: Corpus, budget: Budget) -> int:
    """Tokens for one showing. Any one unit has room, even if that leaves less for the answer."""
    fixed = len(frame.before) + (frame.repeats - 1) * len(frame.between) + len(frame.after)
    one_unit = max(budget.longest_unit, corpus.longest_unit) + len(frame.separator)
    room = max((budget.prompt - fixed) // frame.repeats, one_unit)
    require(
        budget.fits(fixed + frame.repeats * room),
        f"The template and the question take {fixed:,} of {budget.slots:,} slots, which leaves none for passages. "
        "Shorten the question, lower `repeats` or `prompt_repeats`, or use more --slots.",
    )
    return room


def _whole_if_it_fits(corpus: Corpus, room: int, gap: int) -> list[range] | None:
    if len(corpus.units) > room:
        return None
    passages = _as_passages(corpus.tokens, corpus.units)
    return passages if sum(len(passage) + gap for passage in passages) <= room else None


def _ranking(corpus: Corpus, query: list[int], strengths: Tensor, floor: float | None) -> Tensor:
    """The units that are worth keeping, strongest first. `strengths` are relative scores, [units]."""
    if floor is None:
        coverage = corpus.words.coverage(corpus.vocabulary.describe(query), int(strengths.argmax()))
        floor = FLOOR_BESIDE_A_MATCH if coverage >= MATCHING_COVERAGE else FLOOR
    strong = (strengths >= floor).nonzero()[:, 0]
    return strong[strengths[strong].argsort(descending=True, stable=True)]


def _in_turns(rankings: Sequence[Tensor], units: int) -> list[int]:
    """One ranking of several: all their first units in the text's order, then all their second, and so on."""
    best_rank = torch.full((units,), units, device="cpu")
    for ranking in rankings:
        best_rank[ranking] = torch.minimum(best_rank[ranking], torch.arange(len(ranking), device="cpu"))
    ranked = (best_rank < units).nonzero()[:, 0]
    return ranked[best_rank[ranked].argsort(stable=True)].tolist()


def _choose_passages(corpus: Corpus, ranking: list[int], room: int, gap: int) -> list[range]:
    """Units in the ranking's order, each with its neighbours in the paragraph, until one has no room.

    `gap` is the size of the separator that follows each passage.
    """
    tokens, units = corpus.tokens, corpus.units
    kept: set[int] = set()
    wordings = set()
    for index in ranking:
        wording = wording_of(tokens[units[index].start : units[index].end])
        if index not in kept and wording in wordings:
            continue
        wordings.add(wording)
        for member in (index, *_neighbours(units, index)):
            if member not in kept:
                is_attached = any(other in kept for other in _neighbours(units, member))
                cost = units[member].size + (0 if is_attached else gap)
                if cost > room:
                    break
                kept.add(member)
                room -= cost
        if index not in kept:
            break
    return _as_passages(tokens, [units[index] for index in sorted(kept)])


def _neighbours(units: Sequence[Unit], index: int) -> list[int]:
    def runs_into_the_next(first: int) -> bool:
        is_inside = 0 <= first < len(units) - 1
        return is_inside and units[first].runs_on and units[first].end == units[first + 1].start

    return [
        *([index - 1] if runs_into_the_next(index - 1) else []),
        *([index + 1] if runs_into_the_next(index) else []),
    ]


def _as_passages(tokens: Sequence[Token], units: Sequence[Unit]) -> list[range]:
    """Joins units that follow one another, and leaves out the white space around each passage."""
    passages: list[range] = []
    for unit in units:
        start = passages.pop().start if passages and passages[-1].stop == unit.start else unit.start
        passages.append(range(start, unit.end))
    return [bare for passage in passages if (bare := stripped(tokens, passage))]
