"""Runs a distilled model's trunk with both the teacher's full attention and the window's at hand in every layer."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from torch import Tensor, nn

from read_twice.core.block import Mixed
from read_twice.core.layout import Layout
from read_twice.modeling_jrt.distilled import Heads, HybridAttention
from read_twice.modeling_jrt.model import JRTForCausalLM


class ProbedAttention(NamedTuple):
    """One layer's softmax attention before its output projection, [1, tokens, heads, width]."""

    heads: Heads
    full: Tensor
    windowed: Tensor
    sink_share: Tensor


Choice = Callable[[int, ProbedAttention], Tensor]


class _ProbedMixer(nn.Module):
    def __init__(self, mixer: HybridAttention, index: int, choose: Choice) -> None:
        super().__init__()
        self.mixer, self.index, self.choose = mixer, index, choose

    def forward(self, x: Tensor, layout: Layout, state: None) -> Mixed:
        heads = self.mixer.heads(x)
        full = self.mixer.exact(heads, layout, None, window=layout.length)
        windowed = self.mixer.exact(heads, layout, None, self.mixer.window)
        chosen = self.choose(self.index, ProbedAttention(heads, full.output, windowed.output, windowed.sink_share))
        return Mixed(self.mixer.o_proj(chosen.flatten(2).to(x.dtype)), windowed.state, None)


def probe(model: JRTForCausalLM, ids: Tensor, choose: Choice) -> Tensor:
    """The last hidden states of one sequence, when layer i goes on with `choose(i, attention)`."""
    with ExitStack() as restore:
        for index, block in enumerate(model.model.layers):
            restore.callback(setattr, block, "mixer", block.mixer)
            block.mixer = _ProbedMixer(block.mixer, index, choose)
        return model.model(ids[None].to(model.device), prefix_lengths=[0], use_cache=False).last_hidden_state[0]
