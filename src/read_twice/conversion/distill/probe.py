"""Runs a hybrid model's trunk with both the teacher's full attention and the window's at hand in every layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from read_twice.modeling_jrt.branch import Heads


class Attention(NamedTuple):
    """One layer's softmax attention before its output projection, [1, tokens, heads, width]."""

    heads: Heads
    full: Tensor
    windowed: Tensor
    sink_share: Tensor


def probe(model: Any, ids: Tensor, choose: Callable[[int, Attention], Tensor]) -> Tensor:
    """The last hidden states of one sequence, when layer i goes on with `choose(i, attention)`."""
    backbone = model.model
    hidden = backbone.embed_tokens(ids[None].to(model.device))
    layout = backbone.lay_out(hidden, None, None, None)
    for index, block in enumerate(backbone.layers):
        mixer = block.mixer
        heads = mixer.heads(block.input_layernorm(hidden))
        full = mixer.exact(heads, layout, (), len(ids))[0]
        chosen = choose(index, Attention(heads, full, *mixer.exact(heads, layout, (), mixer.window)[:2]))
        hidden = hidden + mixer.o_proj(chosen.flatten(2).to(hidden.dtype))
        hidden = hidden + block.mlp(block.post_attention_layernorm(hidden))
    return backbone.norm(hidden)[0]
