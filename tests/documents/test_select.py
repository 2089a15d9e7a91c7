"""`select` and its scorers."""

import math

import pytest
import torch
from helpers import byte_tokenizer, close

from read_twice.documents.corpus import Corpus, SplitText
from read_twice.documents.scorers import BM25, Scorer
from read_twice.documents.select import Budget, Frame, select
from read_twice.documents.units import split_sentences
from read_twice.documents.vocabulary import vocabulary_from

TOKENIZER = byte_tokenizer(chat=True)


class Given(Scorer):
    def __init__(self, *rows):
        self.rows = rows

    def score(self, queries, corpus):
        return torch.tensor(self.rows, dtype=torch.float32)


def corpus_of(text):
    corpus, ids = Corpus(vocabulary_from(TOKENIZER)), TOKENIZER.encode(text)
    tokens = corpus.vocabulary.describe(ids)
    corpus.add([SplitText(ids, tokens, split_sentences(tokens, range(len(ids)), 64))])
    return corpus


def kept(corpus, scorer, slots, floor=None):
    frame = Frame([], [], TOKENIZER.encode("\n\n"), [TOKENIZER.encode(f"zz{n}") for n in range(len(scorer.rows))])
    (selection,) = select([frame], corpus, scorer, Budget(slots), floor)
    return TOKENIZER.decode(selection.ids).split("\n\n")[:-1]


def test_the_lexical_score_is_bm25_with_half_of_each_neighbours_matches():
    bm25s = pytest.importorskip("bm25s")
    lines = ["the owl is grey and the elm is green", "an owl sat in an owl box", "nothing of that kind here"]
    peer = bm25s.BM25(k1=1.2, b=0.75, method="lucene")
    peer.index([line.split() for line in lines], show_progress=False)
    by_word = [2.2 * torch.tensor(peer.get_scores([word])) for word in ("owl", "grey")]
    (found,) = BM25().score([TOKENIZER.encode("Grey OWL?")], corpus_of(".\n".join(lines) + "."))
    close(found, sum(torch.maximum(own, own.max() / 2) for own in by_word))


PARTS = [f"Unit {letters} is here." for letters in ("aa", "bb", "cc", "dd", "ee", "bb", "ff", "gg")]
TEXT = " ".join(PARTS[:4]) + "\n\n" + "\n\n".join(PARTS[4:])


def test_passages_bring_neighbours_and_stop_at_the_floor_or_the_budget():
    corpus, scorer = corpus_of(TEXT), Given([0, 10, 0, 0, 8.5, 9.5, 1, 0])
    assert kept(corpus, scorer, 128) == [" ".join(PARTS[:3]), PARTS[4]]
    assert kept(corpus, scorer, 128, floor=0.85) == [" ".join(PARTS[:3])]
    assert kept(corpus, scorer, 128, floor=-math.inf) == [" ".join(PARTS[:3]), PARTS[4], PARTS[6]]
    assert kept(corpus, scorer, 32) == [PARTS[1]]
    assert kept(corpus, scorer, 512) == TEXT.split("\n\n")


def test_several_queries_pick_in_turns():
    first, second = [0, 0, 0, 0, 10, 9.9, 0, 0], [0, 0, 0, 0, 0, 0, 0.99, 1]
    assert kept(corpus_of(TEXT), Given(first, second), 56) == [PARTS[4], PARTS[7]]
