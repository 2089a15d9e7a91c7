"""Text from which the tests invent records."""

import functools

from helpers import ROOT

from read_twice.studies.records.lexicon import Lexicon
from read_twice.studies.records.tokenizer import train_copying_tokenizer

PROSE = ROOT / "LICENSE"


@functools.cache
def lexicon():
    return Lexicon([PROSE.read_text("utf-8")])


@functools.cache
def copying_tokenizer():
    return train_copying_tokenizer(lexicon(), 600)
