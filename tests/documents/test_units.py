"""Sentences and words from token ids alone."""

import functools

import pytest
from helpers import byte_tokenizer, hub_tokenizer

from read_twice.documents.units import hash_of, split_sentences
from read_twice.documents.vocabulary import _describe, vocabulary_from
from read_twice.documents.words import letters_of, other_forms, terms_of, words_of


@functools.cache
def tools(name):
    tokenizer = byte_tokenizer() if name == "bytes" else hub_tokenizer(name)
    return tokenizer, vocabulary_from(tokenizer)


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
    assert max(sentence.size for sentence in sentences) <= 20
    assert all(sentence.runs_on for sentence in sentences)
    assert text(sentences[0].start, sentences[-1].end) == whole
    assert sum(s.size for s in sentences) == sentences[-1].end


@pytest.mark.parametrize("name", ["bytes", "openai-community/gpt2"])
def test_words_do_not_depend_on_case_or_on_the_tokenizer(name):
    tokens, *_ = cut("Okafor: LOCKER, (okafor) 1874", name)
    assert words_of(tokens) == [hash_of(word) for word in ("okafor", "locker", "okafor", "1874")]


@pytest.mark.parametrize("name", ["bytes", "openai-community/gpt2"])
def test_abbreviations_end_no_sentence(name):
    first = "It was witnessed, under Art. 12 of Reg. No. 88 (cf. Para. 3), by Prof. Dr. Ilse of Pell & Co. today."
    _, sentences, text = cut(f"{first} Then we left.", name, longest=200)
    assert [text(*sentence).strip() for sentence in sentences] == [first, "Then we left."]


def test_flags_versions_names_and_broken_words_are_terms():
    tokenizer, vocabulary = tools("bytes")
    ids = tokenizer.encode("Use -k on 18.04, max_tokens. For Ada Byron, de\u002d\n   scale it.")
    terms = set(terms_of(vocabulary.describe(ids)))
    assert terms >= set(map(hash_of, ["-k", "18.04", "max_tokens", "tokens", "ada byron", "descale"]))
    assert not terms & set(map(hash_of, ["for ada", "max_tokens.", "18.04,"]))


def test_a_token_may_hold_punctuation_and_letters():
    assert _describe("_tokens", False).parts == ("_", letters_of("tokens"))
    assert hash_of("max_tokens") in terms_of([_describe(text, False) for text in (" max", "_tokens")])


def test_a_word_finds_its_other_forms():
    assert other_forms(hash_of("released")) >= set(map(hash_of, ["release", "releases", "releasing"]))
    assert other_forms(hash_of("the")) == set()


def test_characters_that_take_several_tokens_are_whole_in_terms():
    tokenizer, vocabulary = tools("bytes")

    def terms(text):
        return set(terms_of(vocabulary.describe(tokenizer.encode(text))))

    assert terms("\u5317\u4eac") == set(map(hash_of, ["\u5317", "\u4eac", "\u5317\u4eac"]))
    assert terms("\u0433\u043e\u0440\u043e\u0434\u0430") & terms(
        "\u0433\u043e\u0440\u043e\u0434\u0443"
    )  # two cases of a noun
