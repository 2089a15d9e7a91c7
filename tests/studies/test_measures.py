"""What the studies measure of a model."""

import torch
from helpers import byte_tokenizer, close, text_model, tokens

from read_twice.documents.answers import first_lines
from read_twice.studies.measures import token_losses


@torch.no_grad()
def test_measures_stop_at_a_newline_and_use_no_prefix():
    model, tokenizer, ids = text_model("hybrid"), byte_tokenizer(), tokens(1, 30)
    logits = model(ids, prefix_lengths=[0]).logits
    close(
        torch.tensor(token_losses(model, ids[0].tolist())).mean(),
        torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:]),
    )
    a, b, newline, c = tokenizer.encode("ab\nc")
    bias = [[[a], 100.0], [[a, b], 200.0], [[b, newline], 200.0], [[newline, c], 200.0]]
    assert (
        first_lines(model, tokenizer, [tokenizer.encode(text) for text in ("y?", "why?")], 9, sequence_bias=bias)
        == ["ab"] * 2
    )
