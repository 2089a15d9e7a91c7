"""The mixer of a converted Transformer: its own attention on a window and sinks, beside prefix linear attention."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from read_twice.core.layers import output_projection, project
from read_twice.core.layout import Layout
from read_twice.kernels.spans import States
from read_twice.modeling_jrt.branch import Heads, LinearBranch
from read_twice.modeling_jrt.sinks import attend_with_sinks, keep_sinks
from read_twice.modeling_jrt.window import Rotary, rotate

WINDOW_PARTS = 4  # of the state: the window's keys and values, then the sinks'


class HybridAttention(nn.Module):
    def __init__(self, config: Any, layer: SimpleNamespace) -> None:
        super().__init__()
        self.window, self.sinks, self.head_dim = layer.sliding_window, config.num_sink_tokens, config.head_dim
        self.rotary = Rotary(config)
        heads, groups = config.num_attention_heads, config.num_key_value_heads or config.num_attention_heads
        self.q_proj = nn.Linear(config.hidden_size, heads * self.head_dim, bias=config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, groups * self.head_dim, bias=config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, groups * self.head_dim, bias=config.attention_bias)
        branches = 2 * config.num_hidden_layers
        self.o_proj = output_projection(heads * self.head_dim, config.hidden_size, config.attention_out_bias, branches)
        self.branch = LinearBranch(config, layer, groups) if layer.use_linear_branch else None

    def heads(self, x: Tensor) -> Heads:
        parts = (project(p, x).unflatten(-1, (-1, self.head_dim)) for p in (self.q_proj, self.k_proj, self.v_proj))
        return Heads(x, *parts)

    def exact(self, heads: Heads, layout: Layout, state: States, window: int) -> tuple[Tensor, Tensor, Any]:
        """Softmax attention: its output, the sinks' share of it, and a function that gives the state for a layout.

        A sink is seen from no further than just behind the window, so no distance is new to the teacher's weights.
        """
        turn = self.rotary.table(layout, heads.x.device)
        near = self.rotary.table(layout, heads.x.device, window + self.sinks - 1)
        new = rotate(heads.k, turn).float(), heads.v.float()
        sizes = [(layout.batch, window - 1)] * 2 + [(layout.sequences, self.sinks)] * 2
        before = state or tuple(new[0].new_zeros(*size, *new[0].shape[2:]) for size in sizes)
        joined = [torch.cat(pair, dim=1) for pair in zip(before[:2], new, strict=True)]
        is_past_sinks = not torch.compiler.is_compiling() and heads.x.is_cpu and int(layout.past.min()) >= self.sinks

        def sinks_after(part: Layout) -> "list[Tensor]":
            pairs = zip(before[2:], new, strict=True)
            return [old if is_past_sinks else keep_sinks(old, x, part) for old, x in pairs]

        def state_after(part: Layout) -> States:
            if part.length == 1 and part.lengths is None and not torch.compiler.is_compiling():
                return *(x[:, 1:] for x in joined), *sinks_after(part)  # saves a second copy of a long window
            return *map(part.tail, before, new), *sinks_after(part)

        sink_keys, sink_values = sinks_after(layout)
        q, sink_q = rotate(heads.q, turn), rotate(heads.q, near)
        return *attend_with_sinks(q, joined[0], joined[1], sink_q, sink_keys, sink_values, layout), state_after

    def forward(self, x: Tensor, layout: Layout, state: States) -> tuple[Tensor, States]:
        heads = self.heads(x)
        output, sink_share, window_after = self.exact(heads, layout, state[:WINDOW_PARTS], self.window)
        if self.branch is None:
            layout.on_rewind(window_after)
            end: States = ()
        else:
            output, end, branch_after = self.branch(heads, output, sink_share, layout, state[WINDOW_PARTS:])
            layout.on_rewind(lambda part: (*window_after(part), *branch_after(part)))
        return project(self.o_proj, output.flatten(2).to(heads.v.dtype)), (*window_after(layout), *end)
