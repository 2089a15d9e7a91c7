"""Scorers rank a corpus's units against queries. Another is in embedder.py."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from read_twice.documents.corpus import Chunk, Corpus, Encoder
from read_twice.documents.words import FUNCTION_WORDS, terms_of

BM25_K1 = 1.2
BM25_B = 0.75
FUNCTION_WEIGHT = 0.3  # of a word such as "how" or "I", which is rare in a manual and still says nothing
SHOWS_PROGRESS_FROM = 4096  # tokens

Queries = Sequence[list[int]]  # the ids of each


class Scorer:
    """A way to rank. One that must first read the texts is also an `Encoder`, and names itself in `encoders`."""

    @property
    def encoders(self) -> list[Encoder]:
        """Those whose keys it asks the corpus for, which are worth storing."""
        return []

    def score(self, queries: Queries, corpus: Corpus) -> Tensor:
        """[queries, units] on the CPU, higher for a better match. Only differences within a row count."""
        raise NotImplementedError


class BM25(Scorer):
    """A search engine's score for shared words, which tells rare names and numbers apart."""

    def score(self, queries: Queries, corpus: Corpus) -> Tensor:
        lengths = corpus.words.lengths
        damping = BM25_K1 * (1 - BM25_B + BM25_B * lengths / lengths.mean().clamp(min=1e-6))
        scores = lengths.new_zeros(len(queries), len(lengths))
        for total, query in zip(scores, queries, strict=True):
            terms = sorted(set(terms_of(corpus.vocabulary.describe(query))))
            counts, rarity = corpus.words.occurrences(terms)
            rarity *= rarity.new_tensor([FUNCTION_WEIGHT if term in FUNCTION_WORDS else 1 for term in terms])
            matches = counts * (BM25_K1 + 1) / (counts + damping[:, None])  # [units, terms]
            total += corpus.with_neighbours(corpus.with_context(matches)) @ rarity
        return scores


class Fused(Scorer):
    """The sum of several scorers' `standardised` scores."""

    def __init__(self, *scorers: Scorer) -> None:
        self.scorers = scorers

    @property
    def encoders(self) -> list[Encoder]:
        return [encoder for scorer in self.scorers for encoder in scorer.encoders]

    def score(self, queries: Queries, corpus: Corpus) -> Tensor:
        return torch.stack([standardised(scorer.score(queries, corpus)) for scorer in self.scorers]).sum(0)


def standardised(scores: Tensor) -> Tensor:
    """Each row with a mean of 0 and a deviation of 1. A rare name that matches then stands many deviations out."""
    return (scores - scores.mean(-1, keepdim=True)) / scores.std(-1, correction=0, keepdim=True).clamp(min=1e-4)


def relative(scores: Tensor) -> Tensor:
    """In each row, 0 at the mean and 1 at the best, so that rows compare. All 1 where nothing stands out."""
    mean = scores.mean(-1, keepdim=True)
    best = scores.amax(-1, keepdim=True)
    worst = scores.amin(-1, keepdim=True)
    return torch.where((best > worst) & (best > mean), (scores - mean) / (best - mean), 1.0)


def progress_bar(title: str, chunks: Sequence[Chunk]) -> Any:
    """For an encoder to count tokens on. It shows only for a long text, and not if transformers' bars are off."""
    total = sum(chunk.size for chunk in chunks)
    hidden = {"disable": True} if total < SHOWS_PROGRESS_FROM else {}
    return tqdm(desc=title, total=total, unit=" tokens", leave=False, **hidden)
