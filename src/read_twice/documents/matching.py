"""Decides whether the passages that were picked can answer a question at all."""

import re
from collections.abc import Sequence

from read_twice.documents.corpus import Corpus
from read_twice.documents.embedder import Embedder
from read_twice.documents.queries import CONTINUATIONS
from read_twice.documents.units import hash_of
from read_twice.documents.words import FUNCTION_WORDS, WORDS_OF_ASKING, hashes_of, terms_of, words_of

WORD = re.compile(r"[A-Z]?[^\W\dA-Z_]+|[A-Z]+(?![a-z])|\d+")
EXACT = re.compile(r"\b[^\W_]*\d\w*|\b[^\W_]+_\w+|(?<=[\w,] )[A-Z]\w+|\b[a-z]+[A-Z]\w*")
SHORTEST_SENTENCE = 5  # words, among which English has a function word
ALSO_FOREIGN = hashes_of("a am an as d do he her in m me no on so was will")
MOST_WORDS = 160  # of the passages that are compared with the question's
ENOUGH_ALONE = 0.41  # of the question's words, without an embedder
CERTAIN = 0.9  # of them, at which no embedder is asked
ENOUGH = 0.8  # for `match_of`


def substance_of(corpus: Corpus, query: Sequence[int]) -> list[int]:
    """The terms that say what a question is about."""
    terms = set(terms_of(corpus.vocabulary.describe(query)))
    return sorted(terms - FUNCTION_WORDS - CONTINUATIONS - WORDS_OF_ASKING)


def share_of_words(corpus: Corpus, terms: Sequence[int], units: Sequence[int]) -> float:
    counts, rarity = corpus.words.occurrences(terms)
    return float(rarity[counts[list(units)].any(0)].sum() / rarity.sum()) if terms else 1.0


def is_answerable(corpus: Corpus, query: list[int], blocks: Sequence[Sequence[int]], embedder: Embedder | None) -> bool:
    """`blocks` are the units of each leading passage, with its context."""
    terms = substance_of(corpus, query)
    if not terms or not blocks:
        return False
    words = max(share_of_words(corpus, terms, block) for block in blocks)
    if embedder is None or words >= (ENOUGH_ALONE if _is_foreign(corpus, query) else CERTAIN):
        return words >= ENOUGH_ALONE
    return any(match_of(corpus, query, block, blocks, embedder) >= ENOUGH for block in blocks)


def _is_foreign(corpus: Corpus, query: list[int]) -> bool:
    """Whether a question is not English, so that its small words count as substance and its capitals may mislead."""
    words = words_of(corpus.vocabulary.describe(query))
    return len(words) >= SHORTEST_SENTENCE and (FUNCTION_WORDS - ALSO_FOREIGN).isdisjoint(words)


def match_of(
    corpus: Corpus, query: list[int], block: Sequence[int], blocks: Sequence[Sequence[int]], embedder: Embedder
) -> float:
    """The share of the question's words that a block has, plus its likeness to the question as a whole.

    A word that it lacks counts as far as it has one of like meaning. A name or a number has no like, and counts against
    it if all the `blocks` lack it. Words are weighted by their rarity.
    """
    question = "".join(token.text for token in corpus.vocabulary.describe(query))
    text = "".join(token.text for unit in sorted(set(block)) for token in corpus.tokens_of(unit))
    terms = substance_of(corpus, query)
    counts, rarity = corpus.words.occurrences(terms)
    exact = {hash_of(word.lower()) for word in EXACT.findall(question)}
    spellings = {hash_of(word): word for word in re.findall(r"[^\W\d_]{2,}", question.lower())}
    has = counts[list(block)].any(0).float()
    lacking = [place for place, term in enumerate(terms) if not has[place] and term in spellings and term not in exact]
    present = list(dict.fromkeys(word.lower() for word in WORD.findall(text) if word.isalpha()))[:MOST_WORDS]
    if lacking and present:
        has[lacking] = embedder.likeness([spellings[terms[place]] for place in lacking], present).amax(1)
    is_anywhere = counts[[unit for own in blocks for unit in own]].any(0)
    has -= has.new_tensor([term in exact for term in terms]) * ~is_anywhere
    return float(has @ rarity / rarity.sum()) + float(embedder.likeness([question], [text]))
