"""The constraint on the names of tools."""

import pytest
import torch
from helpers import byte_tokenizer, hub_tokenizer, tiny_teacher

from read_twice import ToolNameLogitsProcessor
from read_twice.chat.calls import parse_calls


@pytest.mark.parametrize("name", [None, "openai-community/gpt2"])
def test_the_constraint_allows_exactly_the_pools_names(name):
    tokenizer = hub_tokenizer(name) if name else byte_tokenizer()
    processor = ToolNameLogitsProcessor(tokenizer, [["math.sum", "math.sum_all", "go"]], 1)

    def allows(text):
        ids = torch.tensor([[0, *tokenizer.encode(text), tokenizer.eos_token_id]])
        blank = torch.zeros(1, len(tokenizer) + 3)
        return all(processor(ids[:, :t], blank)[0, ids[0, t]] == 0 for t in range(1, ids.shape[1]))

    for text in ("", "[]", " [go()]", r"[math.sum(a=f(1), b='\'), stop('), math.sum_all(c=[{1: (2,)}]), go()]"):
        assert allows(text), text
    for text in ("[stop()]", "[go(), stop()]", "[math.su(a=1)]", "[math.sum_al", "[gone()]", "[go()] go()", "Sure"):
        assert not allows(text), text


def test_the_constraint_follows_each_row_through_beams():
    tokenizer, pools = byte_tokenizer(), [["aa"], ["bb", "bc"]]
    model, ids = tiny_teacher("llama", vocab_size=259, eos_token_id=257), torch.tensor([[5, 6], [7, 8]])
    bias = [[[token], -99.0] for token in (*tokenizer.encode(" \n\t`[],"), 256, 257, 258)] + [
        [tokenizer.encode(")"), 99.0]
    ]
    processor = ToolNameLogitsProcessor(tokenizer, pools, 2)
    output = model.generate(ids, max_new_tokens=4, num_beams=2, sequence_bias=bias, logits_processor=[processor])
    for text, pool in zip(tokenizer.batch_decode(output[:, 2:]), pools, strict=True):
        assert parse_calls(text)[0].name in pool
