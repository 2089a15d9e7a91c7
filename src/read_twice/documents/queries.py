"""What a question's words say about how to search: its parts, and the names that lead to other passages."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor

from read_twice.documents.corpus import Corpus
from read_twice.documents.units import Token
from read_twice.documents.words import FUNCTION_WORDS, Word, hashes_of, spelled_words, words_of

QUESTION_WORDS = hashes_of("what whats who whom whose when where why how which")
ASKING_WORDS = QUESTION_WORDS | hashes_of(
    """is are was were do does did can could should
    name list tell give find explain describe summarize summarise question q"""
)
PRONOUNS = hashes_of("he she it they him her them his its their")
POINTERS = hashes_of("that this those these one there then")  # which refer back where they end a question
CONTINUATIONS = hashes_of("and also but now go continue more why")
ABOUT = hashes_of("about")
CONJUNCTIONS = hashes_of("and or vs versus")
MOST_PARTS, LONGEST_NAME = 4, 7  # of a question; words


def refers_back(question: Sequence[Token]) -> bool:
    words = words_of(question)
    goes_on = not CONTINUATIONS.isdisjoint(words[:1]) and (words[0] not in QUESTION_WORDS or len(words) <= 2)
    return goes_on or not (
        PRONOUNS.isdisjoint(words) and POINTERS.isdisjoint(words[-1:]) and ABOUT.isdisjoint(words[1:2])
    )


def referred_to(latest: int, follows_up: Callable[[int], bool]) -> list[int]:
    """The numbers of the questions that the `latest` leans on: the last that stood alone, and the previous one."""
    first = latest
    while first and follows_up(first):
        first -= 1
    return sorted({first, latest - 1} - {latest}) if first < latest else []


def parts_of(ids: list[int], tokens: Sequence[Token]) -> list[list[int]]:
    """The questions inside a double one, or a comparison once with each of its sides. Empty for any other."""
    words = spelled_words(tokens)
    cuts = [
        place + 1 for place, token in enumerate(tokens) if token.ends_question and words and place < words[-1].start
    ]
    cuts = [cut for cut in cuts if _asks(tokens[cut:])]
    joints = [number for number, word in enumerate(words[1:-1], 1) if word.hash in CONJUNCTIONS]
    cuts += [words[number].start for number in joints if words[number + 1].hash in QUESTION_WORDS]
    if cuts:
        edges = [0, *sorted(set(cuts)), len(ids)]
        spans = [slice(start, end) for start, end in itertools.pairwise(edges)]
        return [ids[span] for span in spans if set(words_of(tokens[span])) - FUNCTION_WORDS][:MOST_PARTS]
    parts = []
    for number in joints[-2:]:
        left, right = (_side(side) for side in (words[number - 1 :: -1], words[number + 1 :]))
        parts += [ids[: words[number].start] + ids[right.end :], ids[: left.start] + ids[words[number].end :]]
    return [part for part in parts if part]


def _asks(tokens: Sequence[Token]) -> bool:
    return any(token.ends_question for token in tokens) or not ASKING_WORDS.isdisjoint(words_of(tokens)[:2])


def _side(outwards: Sequence[Word]) -> Word:
    """The far end of what a conjunction joins: a whole name, or else the nearest thing that has no space in it."""
    last = next((word for word in outwards[:3] if word.is_name or word.hash not in FUNCTION_WORDS), outwards[0])
    is_a_name = last.is_name
    for previous, word in itertools.pairwise(outwards[outwards.index(last) : LONGEST_NAME]):
        gap = max(previous, word, key=lambda each: each.start).gap
        goes_on = is_a_name and "," not in gap
        if " " not in gap or (goes_on and word.is_name and word.start):
            last = word
        elif not (goes_on and word.hash in FUNCTION_WORDS):
            break
    return last


MOST_HOLDERS = 4  # paragraphs that may open with a name, if it is to lead anywhere
RARE_NAME = 1.3  # times the rarity of a word that one unit has, for all of a name's words together
NAMED_SHARE, NAMED_RARITY = 0.6, 0.7  # of a heading's words that a question must have, and their rarity as above
REST_RARITY = 1.0  # likewise, of the words that are worth a passage of their own
MOST_NAMES = 32


def names_in(tokens: Sequence[Token]) -> Iterator[tuple[int, ...]]:
    """The words of each run that starts with capitals."""
    run: list[int] = []
    for word in spelled_words(tokens):
        if run and not (word.is_name and not word.gap.strip(" \n-")):
            yield tuple(run)
            run = []
        if word.is_name and word.hash not in FUNCTION_WORDS:
            run.append(word.hash)
    if run:
        yield tuple(run)


def linked_units(corpus: Corpus, sources: Sequence[int], asked: Collection[int], strengths: Tensor) -> list[int]:
    """Units that open with a name which the `sources` have and the question's words, `asked`, lack; best first.

    After the best, only headings count.
    """
    found = (name for index in sources for name in names_in(corpus.tokens_of(index)))
    names = [name for name in dict.fromkeys(found) if not set(name) <= set(asked)][:MOST_NAMES]
    own = {*sources, *(above for index in sources for above in corpus.above(index))}
    links = []  # each name's best: its score, whether it is a heading, and the unit
    for name in names:
        opens_with_it = torch.stack([corpus.openings.counts([word]) > 0 for word in name]).all(0)
        holders = [index for index in opens_with_it.nonzero()[:, 0].tolist() if index not in own]
        titles = [n for n in holders if corpus.units[n].binds and corpus.openings.lengths[n] <= len(name) + 2]
        if 0 < len(titles or holders) <= MOST_HOLDERS:
            rarity = corpus.words.rarity(torch.stack([corpus.words.counts([word]).count_nonzero() for word in name]))
            weight = min(1.0, float(rarity.sum()) / (RARE_NAME * _rarest(corpus))) * (2 if titles else 1)
            strength, index = max((float(strengths[n : n + 2].max()), n) for n in titles or holders)
            links.append((weight + strength, bool(titles), index))
    ranked = sorted((link for link in links if link[0] > 1), reverse=True)
    return [index for place, (_, is_a_heading, index) in enumerate(ranked) if is_a_heading or not place]


def named_headings(corpus: Corpus, terms: Sequence[int], strengths: Tensor) -> list[int]:
    """Those whose words a question has, best first. Each must add a rare word to those of the ones before it."""
    counts, rarity = corpus.words.occurrences(terms)
    has = counts >= 1
    lengths = corpus.words.lengths
    rarity *= rarity.new_tensor([term not in FUNCTION_WORDS for term in terms])
    share = has.sum(1) / lengths.clamp(min=1)
    weight = has.float() @ rarity
    named = ((share >= NAMED_SHARE) & (weight >= NAMED_RARITY * _rarest(corpus))).nonzero()[:, 0].tolist()
    found: list[int] = []
    for index in sorted(named, key=lambda n: -float(weight[n] * share[n] + strengths[n : n + 2].max())):
        if corpus.units[index].binds and has[index].float() @ rarity >= NAMED_RARITY * _rarest(corpus):
            found.append(index)
            rarity = rarity * ~has[index]
    return found


def for_the_rest(corpus: Corpus, terms: Sequence[int], kept: Sequence[int], strengths: Tensor) -> list[int]:
    """The unit that has most of the question's words that those which are `kept` lack, if it has enough of them."""
    counts, rarity = corpus.words.occurrences([term for term in terms if term not in FUNCTION_WORDS])
    has = corpus.with_context(counts.clamp(max=1))
    rest = has @ (rarity * ~counts[list(kept)].any(0)) / _rarest(corpus)
    best = int((rest + strengths).argmax())
    return [best] if rest[best] >= REST_RARITY else []


def _rarest(corpus: Corpus) -> float:
    """The rarity of a word that one unit has."""
    return float(corpus.words.rarity(torch.tensor(1)))
