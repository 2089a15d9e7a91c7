"""Decoding token by token gives the text of decoding all at once."""

import pytest
from tokenizer_helpers import STYLES, styled_tokenizer

from read_twice.text.detokenizer import Detokenizer


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("style", STYLES)
def test_the_pieces_add_up_to_the_whole(style, skips):
    tokenizer = styled_tokenizer(style)
    words = tokenizer.encode("the thing  é 日本 the", add_special_tokens=False)
    ids = [*words, tokenizer.eos_token_id, *words]
    decoded = Detokenizer(tokenizer, skips)
    for token in ids:
        decoded.add([token])
    decoded.add([], is_last=True)
    assert decoded.text == tokenizer.decode(ids, skip_special_tokens=skips, clean_up_tokenization_spaces=False)
