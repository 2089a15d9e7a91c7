"""Tokenizing in pieces, against one call."""

import gzip

import pytest
from helpers import hub_tokenizer, shared_file
from tokenizer_helpers import ATOMS, STYLES, awkward_text, styled_tokenizer

from read_twice.text import encoding
from read_twice.text.encoding import TextGuard

UNBROKEN = [atom for atom in ATOMS if not any(map(str.isspace, atom))]
RUNS = ["a" * 1500, "x" + "7" * 1500, "中" * 1500, "-" * 1500, "a\n" + " " * 1500 + "\nb", "the" * 500]


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(encoding, "PIECE", 300)
    monkeypatch.setattr(encoding, "OVERLAP", 100)


def in_one_call(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)


@pytest.mark.parametrize("style", STYLES)
def test_pieces_give_the_ids_of_one_call(style, small_pieces):
    tokenizer = styled_tokenizer(style)
    texts = [awkward_text(seed, 2000, atoms) for seed in range(6) for atoms in (ATOMS, UNBROKEN, ["a", "b"])]
    for text in (*texts, *RUNS, "", " "):
        pieces = list(TextGuard(tokenizer).pieces(text))
        assert [token for piece in pieces for token in piece] == in_one_call(tokenizer, text)
        can_be_cut = text.count(" ") < 1500 and len(text) > 1 and (style != "unigram" or " " in text)
        assert len(pieces) >= 3 or not can_be_cut


@pytest.mark.parametrize("style", STYLES)
def test_a_template_and_a_text_are_cut_as_one(style, small_pieces):
    tokenizer, before, text = styled_tokenizer(style), f"<|start|>{awkward_text(0, 700)}", awkward_text(1, 700)
    found = [token for piece in TextGuard(tokenizer).pieces(text, before) for token in piece]
    assert found == tokenizer.encode(before + text, add_special_tokens=False)


def test_a_word_that_cannot_be_cut_has_a_limit(small_pieces, monkeypatch):
    monkeypatch.setattr(encoding, "LONGEST_PIECE", 1000)
    with pytest.raises(ValueError, match="cannot read in pieces"):
        TextGuard(styled_tokenizer("unigram")).plain("ab" * 2000)


def test_real_text_in_pieces_of_the_real_size():
    text = gzip.decompress(shared_file("text/wikitext-2-raw-test.txt.gz").read_bytes()).decode()
    tokenizer, text = hub_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"), text[:140_000]
    assert len(list(TextGuard(tokenizer).pieces(text))) == 3
    assert TextGuard(tokenizer).plain(text) == in_one_call(tokenizer, text)
