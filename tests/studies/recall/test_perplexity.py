"""Perplexity by kind of bigram."""

import math

import pytest
from helpers import byte_tokenizer

from read_twice.studies.recall.perplexity import count_bigrams, slices
from read_twice.support.statistics import pooled_mean


def test_perplexity_slices_find_repeated_rare_bigrams():
    tokenizer = byte_tokenizer()
    ids = tokenizer.encode("abxyz.abxy.q")
    counts = count_bigrams([ids], ["xy xy x", "y ab"], tokenizer)
    assert (counts[ids[2], ids[3]], counts[ids[0], ids[1]], sum(counts.values())) == (2, 1, 3)
    found = slices([ids], [[9.0, 1.0, 3.0, 5.0, 7.0, 7.0]], counts, rare=2)
    sizes = {name: (count, round(math.log(estimate.value), 6)) for name, (count, estimate) in found.items()}
    assert sizes["distance", None] == sizes["distance", 4] == (2, 2)
    assert sizes["other", None] == (4, 7)
    assert (sizes["frequency", 1], sizes["frequency", 0], sizes["other", 1]) == ((1, 1), (1, 3), (1, 5))
    assert pooled_mean([[1.0], [2.0], [3.0]]) == pytest.approx((2, -0.484, 4.484), abs=1e-3)
