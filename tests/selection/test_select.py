"""`select` and its scorers."""

import json
import math
from pathlib import Path

import pytest
import torch
from helpers import ROOT, byte_tokenizer, close
from selection_helpers import SYNONYM_FACT, chat_ids, document, selecting, shortened, text_of
from transformers import AutoModelForCausalLM

from read_twice import Reader
from read_twice.modeling_jrt import skimmer
from read_twice.reader.memory import Request
from read_twice.selection.budget import Budget
from read_twice.selection.corpus import Corpus, SplitText
from read_twice.selection.scorers import BM25, Scorer
from read_twice.selection.select import Frame, select
from read_twice.selection.text import split_sentences
from read_twice.selection.vocabulary import vocabulary_from

TOKENIZER = byte_tokenizer(chat=True)
PINNED = json.loads((Path(__file__).parent / "pinned.json").read_text())  # with random heads, which decide most of it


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


@pytest.fixture(scope="module")
def pinned_model():
    model = AutoModelForCausalLM.from_pretrained(ROOT / "tests" / "released" / "jrt-slots-v2")
    model.model.skimmer.key_mean.zero_()
    return model


def test_generate_keeps_the_pinned_passages(pinned_model):
    for case in PINNED["generate"]:
        ids = chat_ids(*(text.format(*PINNED["documents"]) for text in case["chat"]))
        (found,) = pinned_model.generate(ids, max_new_tokens=1, return_dict_in_generate=True).kept_passages
        assert list(map(list, found)) == case["passages"], case["chat"]


def test_a_reader_gives_the_pinned_scores_and_sources(pinned_model):
    reader = Reader(pinned_model, TOKENIZER, PINNED["documents"])
    (heads, _), (bm25, _) = reader._memory.selector.scorer.parts
    for case in PINNED["reader"]:
        for name, scorer in (("heads", heads), ("bm25", bm25)):
            close(
                scorer.score([TOKENIZER.encode(case["question"])], reader._memory.corpus)[0],
                torch.tensor(case[name]),
                3e-3,
            )
        assert [
            [source.text, source.document, source.line] for source in reader.prepare(Request(case["question"])).sources
        ] == case["sources"]


def test_a_head_that_matches_a_synonym_finds_what_no_word_does(monkeypatch):
    """Every head sees only the token itself, and takes the question's $ for the fact's y, which nothing else has."""
    model, (dollar, letter) = selecting(by_words=False), TOKENIZER.encode("$y")
    model.model.skimmer.key_mean.zero_(), model.model.skimmer.query_mean.zero_()

    def planted(ids, depth):
        queries = torch.stack([ids == dollar, ids != ids, ids != ids], -1).float()
        keys = torch.stack([ids == letter, ids != letter, ids != ids], -1).float()
        return (part.repeat(1, 1, 2)[:, :, None, None].expand(-1, -1, depth, 4, -1) for part in (queries, keys))

    monkeypatch.setattr(model.model, "early_heads", planted)
    monkeypatch.setattr(skimmer, "QUERY_DISTANCES", range(1))
    text = f"{document(0, [])}\n\n{document(1, [])}\n\n{SYNONYM_FACT}\n\n{document(2, ['Abel', 'Emil'])}"
    assert [source.text for source in Reader(model, TOKENIZER, text).prepare(Request("Who is $?")).sources] == [
        SYNONYM_FACT
    ]
    assert text_of(shortened(model, chat_ids(f"{text}\n\nWho is $?"))) == text_of(
        chat_ids(f"{SYNONYM_FACT}\n\nWho is $?")
    )


def test_the_lexical_score_is_bm25():
    bm25s = pytest.importorskip("bm25s")
    lines = ["the owl is grey and the elm is green", "an owl sat in an owl box", "nothing of that kind here"]
    peer = bm25s.BM25(k1=1.2, b=0.75, method="lucene")
    peer.index([line.split() for line in lines], show_progress=False)
    (found,) = BM25().score([TOKENIZER.encode("Grey OWL?")], corpus_of(".\n".join(lines) + "."))
    close(found, 2.2 * torch.tensor(peer.get_scores(["owl", "grey"])))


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
