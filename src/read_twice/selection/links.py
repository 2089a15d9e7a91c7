"""Names lead to the passages that are about them: those in a question, and for a chain those that it found."""

from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from read_twice.selection.corpus import Corpus
from read_twice.selection.text import Token
from read_twice.selection.words import FUNCTION_WORDS, spelled_words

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
    has, lengths = counts >= 1, corpus.words.lengths
    rarity *= rarity.new_tensor([term not in FUNCTION_WORDS for term in terms])
    share, weight = has.sum(1) / lengths.clamp(min=1), has.float() @ rarity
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
