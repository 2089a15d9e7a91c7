"""`select`: fills the gap in a prompt with the passages that its question needs, within a `Budget`."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from read_twice.documents.corpus import Corpus
from read_twice.documents.embedder import Embedder
from read_twice.documents.matching import share_of_words, substance_of
from read_twice.documents.passages import Excerpt, Filling, excerpts, stretches
from read_twice.documents.queries import CONTINUATIONS, for_the_rest, linked_units, named_headings, parts_of
from read_twice.documents.scorers import BM25, Fused, Queries, Scorer, relative
from read_twice.documents.units import LONGEST_UNIT, Vocabulary
from read_twice.documents.words import FUNCTION_WORDS, terms_of, words_of
from read_twice.support.checks import require


class Budget:
    """Limits, in tokens, for a prompt that the model will read `copies` times.

    Attributes:
        slots: for one copy. A prompt of up to this many is read whole.
        prompt: the longest prompt that selection makes. The other slots are for the answer.
        frame: all of that prompt but its passages, as far as there is a choice.
        history: earlier questions and replies.
        last_exchange: the latest of those, which may take more.
        whole_block: a list, an answer or a function that is kept whole.
        question: as much of earlier questions as a follow-up is scored with.
        longest_unit: a longer sentence is cut into pieces.
    """

    def __init__(self, slots: int, copies: int = 1) -> None:
        self.slots = slots = slots // copies
        self.prompt = slots - slots // 5
        self.frame = self.prompt - slots // 6
        self.question = self.whole_block = slots // 3
        self.last_exchange = slots // 2
        self.history = slots // 4
        self.longest_unit = min(LONGEST_UNIT, slots // 8)

    def fits(self, tokens: int) -> bool:
        """Whether a prompt needs no selection."""
        return tokens <= self.slots


# Weak passages mislead a small model, so a unit must reach a floor on the way from the mean score to the best.
FLOOR = 0.7
FLOOR_BESIDE_A_MATCH = 0.9  # where the best unit has most of the query's words, and others are look-alikes
# A passage's coverage is the share of the query's words that it has, weighted by their rarity.
MATCHING_COVERAGE = 0.6
COMPLETE_COVERAGE = 0.95  # below which a second look follows its names
JUDGED_UNITS = 3  # best ones, whose passages may show that a question can be answered
LINKING_UNITS = 4  # a best unit and those around it, whose names may lead on
MOST_NAMED, MOST_LEADERS = 2, 4  # sections that a question names; passages that share the room before any other
EARLIER_WEIGHT = 0.6  # of the question that a follow-up refers to


class Selector(NamedTuple):
    """All that it takes to select for one model.

    Attributes:
        slots: the most tokens that the model reads for one answer.
        vocabulary: the traits of its tokens.
        separator: the ids of a blank line.
        embedder: what scores beside BM25, if anything does.
    """

    slots: int
    vocabulary: Vocabulary
    separator: list[int]
    embedder: Embedder | None

    @property
    def scorer(self) -> Scorer:
        return BM25() if self.embedder is None else Fused(BM25(), self.embedder)


class Frame(NamedTuple):
    """A prompt with a gap for passages.

    Attributes:
        before: the ids before the gap.
        after: those after it.
        separator: those that follow each passage.
        queries: what to score the corpus against. Several pick in turns.
        repeats: how many times the passages are shown.
        between: the ids between two showings.
        earlier: for a follow-up, the questions that it refers to.
    """

    before: list[int]
    after: list[int]
    separator: list[int]
    queries: Queries
    repeats: int = 1
    between: Sequence[int] = ()
    earlier: Sequence[int] = ()


class Lead(NamedTuple):
    """A query, and for each of its best units that one first, then its context and its block."""

    query: list[int]
    blocks: list[list[int]]


class Selection(NamedTuple):
    """A finished prompt.

    Attributes:
        ids: all of it.
        shown: what it has of the corpus, as places in the corpus's `tokens`, in order.
        excerpts: the same as passages, each with its context.
        leads: each query or part of one, with the units of its best passages.
    """

    ids: list[int]
    shown: list[range]
    excerpts: list[Excerpt]
    leads: list[Lead]


class _Look(NamedTuple):
    """A query, or one part of it, and every unit's relative score for that, [units]."""

    ids: list[int]
    strengths: Tensor
    is_whole: bool


def select(
    frames: Sequence[Frame], corpus: Corpus, scorer: Scorer, budget: Budget, floor: float | None = None
) -> list[Selection]:
    """For each frame, the whole corpus if that fits, and otherwise its best units. They share one pass over the keys.

    `floor` replaces the usual ones, and then no link is followed. With minus infinity, passages fill the budget.
    """
    rooms = [_room_for_passages(frame, corpus, budget) for frame in frames]
    fit_whole = [_fits_whole(corpus, room, len(frame.separator)) for frame, room in zip(frames, rooms, strict=True)]
    choosing = [frame for frame, fits in zip(frames, fit_whole, strict=True) if not fits]
    require(
        all(frame.queries for frame in choosing),
        "The last message is empty, so nothing says what to keep of this long prompt. Put a question in it.",
    )
    all_looks = iter(_looks(choosing, corpus, scorer))
    selections = []
    for frame, room, fits in zip(frames, rooms, fit_whole, strict=True):
        if fits:
            kept = evidence = set(range(len(corpus.units)))
            leads = [Lead(query, [sorted(kept)]) for query in frame.queries]
        else:
            filling = Filling(corpus, room, len(frame.separator), budget.whole_block)
            leads = _pick(frame, next(all_looks), corpus, filling, floor)
            kept = filling.kept
            evidence = filling.evidence
        spans = [span for _, span in stretches(corpus, kept)]
        shown = [token for span in spans for token in (*corpus.ids_of(span), *frame.separator)]
        ids = frame.before + [*shown, *frame.between] * (frame.repeats - 1) + shown + frame.after
        selections.append(Selection(ids, spans, excerpts(corpus, kept, evidence), leads))
    return selections


def _looks(frames: Sequence[Frame], corpus: Corpus, scorer: Scorer) -> list[list[_Look]]:
    """For each frame, its whole queries and then their parts."""
    parts = [
        [part for query in f.queries for part in parts_of(query, corpus.vocabulary.describe(query))] for f in frames
    ]
    wanted = [
        query for frame, own in zip(frames, parts, strict=True) for query in (*frame.queries, *own, frame.earlier)
    ]
    distinct = list(dict.fromkeys(tuple(query) for query in wanted if query))
    rows = relative(scorer.score(list(map(list, distinct)), corpus)) if distinct else torch.empty(0)
    strengths = dict(zip(distinct, rows, strict=True))

    def look(frame: Frame, query: list[int], is_whole: bool) -> _Look:
        own = strengths[tuple(query)]
        if frame.earlier:
            has_substance = bool(set(words_of(corpus.vocabulary.describe(query))) - FUNCTION_WORDS - CONTINUATIONS)
            own = relative(has_substance * own + EARLIER_WEIGHT * strengths[tuple(frame.earlier)])
        return _Look(query, own, is_whole)

    return [
        [*(look(frame, query, True) for query in frame.queries), *(look(frame, part, False) for part in own)]
        for frame, own in zip(frames, parts, strict=True)
    ]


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


def _fits_whole(corpus: Corpus, room: int, gap: int) -> bool:
    count = len(corpus.units)
    return count <= room and sum(len(span) + gap for _, span in stretches(corpus, range(count))) <= room


def _pick(frame: Frame, looks: Sequence[_Look], corpus: Corpus, filling: Filling, floor: float | None) -> list[Lead]:
    """Each look's best unit comes first, then what those lead to, and then the runners-up."""
    looks = [look for look in looks if look.is_whole or look.strengths.min() < 1]  # a part may match nothing at all
    wholes = [look for look in looks if look.is_whole]
    leaders = list(dict.fromkeys(int(look.strengths.argmax()) for look in looks))
    coverages = [_coverage(corpus, filling, look.ids, int(look.strengths.argmax())) for look in looks]
    if floor is None and min(coverages) < COMPLETE_COVERAGE:
        leaders = _with_second_look(frame, leaders, corpus, filling, wholes[0].strengths)
    leaders = [leader for leader in leaders if filling.add(leader)]
    for done, leader in enumerate(leaders):
        filling.complete(leader, filling.room // (len(leaders) - done))

    rankings = []
    for look, coverage in zip(wholes, coverages, strict=False):
        usual = FLOOR_BESIDE_A_MATCH if coverage >= MATCHING_COVERAGE else FLOOR
        strong = (look.strengths >= (usual if floor is None else floor)).nonzero()[:, 0]
        rankings.append(strong[look.strengths[strong].argsort(descending=True, stable=True)])
    for index in _in_turns(rankings, len(corpus.units)):
        if not filling.add(index):
            break
        filling.complete(index, filling.room)
    best = [look.strengths.topk(min(JUDGED_UNITS, len(corpus.units))).indices.tolist() for look in looks]
    return [
        Lead(look.ids, [_block(corpus, filling, unit) for unit in units if unit in filling.kept])
        for look, units in zip(looks, best, strict=True)
    ]


def _with_second_look(
    frame: Frame, leaders: list[int], corpus: Corpus, filling: Filling, strengths: Tensor
) -> list[int]:
    """Adds the sections that the question names, what the names in each lead to, and a unit for its other words."""

    def block_of(index: int) -> list[int]:
        return [index, *filling.companions(index)]

    asked = sorted({term for query in frame.queries for term in terms_of(corpus.vocabulary.describe(query))})
    reached = {unit for leader in leaders for unit in (leader, *corpus.above(leader))}
    named = [index for index in named_headings(corpus, asked, strengths) if index not in reached]
    leaders = [*leaders, *named[:MOST_NAMED]]
    linked = [linked_units(corpus, block_of(leader)[:LINKING_UNITS], asked, strengths) for leader in leaders]
    in_turns = (index for turn in itertools.zip_longest(*linked) for index in turn if index is not None)
    leaders = list(dict.fromkeys([*leaders, *in_turns]))[: max(MOST_LEADERS, 2 * len(leaders))]
    kept = [unit for leader in leaders for unit in (*block_of(leader), *corpus.above(leader))]
    return leaders + for_the_rest(corpus, asked, kept, strengths)


def _block(corpus: Corpus, filling: Filling, index: int) -> list[int]:
    return [index, *corpus.above(index), *filling.companions(index)]


def _coverage(corpus: Corpus, filling: Filling, query: list[int], index: int) -> float:
    return share_of_words(corpus, substance_of(corpus, query), _block(corpus, filling, index))


def _in_turns(rankings: Sequence[Tensor], units: int) -> list[int]:
    """One ranking of several: all their first units in the text's order, then all their second, and so on."""
    best_rank = torch.full((units,), units, device="cpu")
    for ranking in rankings:
        best_rank[ranking] = torch.minimum(best_rank[ranking], torch.arange(len(ranking), device="cpu"))
    ranked = (best_rank < units).nonzero()[:, 0]
    return ranked[best_rank[ranked].argsort(stable=True)].tolist()
