"""Sentences, words and scores from token ids alone."""

import functools

import pytest
import torch
from helpers import byte_tokenizer, close, hub_tokenizer

from read_twice.conversion.selection.vocabulary import token_table
from read_twice.generation.selection.passages import choose_passages
from read_twice.generation.selection.scores import WordIndex
from read_twice.generation.selection.sentences import split_sentences, without_repeats
from read_twice.generation.selection.tokens import Vocabulary, hash_of, words_of


@functools.cache
def tools(name):
    tokenizer = byte_tokenizer() if name == "bytes" else hub_tokenizer(name)
    return tokenizer, Vocabulary(token_table(tokenizer))


def cut(text, name="openai-community/gpt2", longest=64):
    tokenizer, vocabulary = tools(name)
    ids = tokenizer.encode(text)
    tokens = vocabulary.describe(ids)
    sentences = split_sentences(tokens, range(len(ids)), longest)
    return tokens, sentences, lambda start, end, *_: tokenizer.decode(ids[start:end])


@pytest.mark.parametrize(
    "expected",
    [
        ["It cost 3.5 dollars, e.g. for tea.", " Ask J. R. Hartley about it!", ' He said "no more."', " Was it so?"],
        [
            "A heading that stands alone\n\n",
            "A line that is wrapped\nbefore a small word.\n",
            "Name: Bob Smith\n",
            "Age: 31 years",
        ],
        ["This line is long enough to have been wrapped before the\nWork was named."],
    ],
)
def test_text_is_cut_where_a_reader_would(expected):
    _, sentences, text = cut("".join(expected))
    assert [text(*sentence) for sentence in sentences] == expected


@pytest.mark.parametrize("whole", ["so it goes, on and on " * 40, "x" * 300, "日本語の文章" * 30])
def test_long_sentences_come_in_pieces_that_cover_them(whole):
    _, sentences, text = cut(whole, longest=20)
    assert max(sentence.size for sentence in sentences) <= 20 and all(sentence.runs_on for sentence in sentences)
    assert text(sentences[0].start, sentences[-1].end) == whole and sum(s.size for s in sentences) == sentences[-1].end


@pytest.mark.parametrize("name", ["bytes", "openai-community/gpt2"])
def test_words_do_not_depend_on_case_or_on_the_tokenizer(name):
    tokens, *_ = cut("Okafor: LOCKER, (okafor) 1874", name)
    assert words_of(tokens) == [hash_of(word) for word in ("okafor", "locker", "okafor", "1874")]


def test_a_repeated_passage_goes_but_a_repeated_label_stays():
    passage = " ".join(f"Fact number {n} is about the tide." for n in range(9))
    forms = "".join(f"The owner is number {n}.\nStatus: closed for good.\nPaid: not just yet.\n" for n in range(3))
    tokens, sentences, text = cut(f"{passage}\n\n{forms}{passage}")
    assert "".join(text(*sentence) for sentence in without_repeats(tokens, sentences)) == f"{passage}\n\n{forms}"


def test_the_lexical_score_is_bm25():
    bm25s = pytest.importorskip("bm25s")
    lines = ["the owl is grey and the elm is green", "an owl sat in an owl box", "nothing of that kind here"]
    tokens, sentences, _ = cut(".\n".join(lines) + ".")
    peer = bm25s.BM25(k1=1.2, b=0.75, method="lucene")
    peer.index([line.split() for line in lines], show_progress=False)
    found = WordIndex.of(tokens, sentences).scores(cut("Is the OWL grey?")[0])
    close(found, 2.2 * torch.tensor(peer.get_scores(["is", "the", "owl", "grey"])))


def test_passages_bring_neighbours_and_stop_at_the_floor_or_the_budget():
    parts = [f"Sentence {letter} is here." for letter in ("aa", "bb", "cc", "dd", "ee", "bb")]
    tokens, sentences, text = cut(" ".join(parts[:4]) + "\n\n" + "\n\n".join(parts[4:]))
    strengths = torch.tensor([0, 1, 0, 0, 0.8, 0.9])

    def kept(budget, floor):
        return [text(span.start, span.stop) for span in choose_passages(tokens, sentences, strengths, budget, 2, floor)]

    assert kept(99, 0.7) == [" ".join(parts[:3]), parts[4]] and kept(99, 0.85) == [" ".join(parts[:3])]
    assert kept(sentences[1].size + 2, 0.7) == [f" {parts[1]}"]
