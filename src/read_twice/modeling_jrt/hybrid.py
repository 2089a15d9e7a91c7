"""The mixer of a converted Transformer: its own attention on a window and sinks, beside prefix linear attention."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from read_twice.configuration.jrt import JRTConfig, LayerSettings
from read_twice.core.block import Mixed, Shapes
from read_twice.core.layers import RMSNorm, output_projection, project
from read_twice.core.layout import Layout
from read_twice.kernels.window_attention.op import SinkInputs, attend_window
from read_twice.modeling_jrt.branch import Heads, LinearBranch
from read_twice.modeling_jrt.rotary import Rotary, rotate
from read_twice.modeling_jrt.window import blank_window, joined_and_after, window_after
from read_twice.state.layers import HybridState, Sinks, Window


class Attended(NamedTuple):
    """Softmax attention's results, in float32.

    Attributes:
        output: [batch, length, heads, width], before the output projection.
        sink_share: [batch, length, heads], of the attention that went to sinks outside the window.
        state: the window and the sinks after the call. It has no branch.
        rewind: gives them for a shortened layout.
    """

    output: Tensor
    sink_share: Tensor
    state: HybridState
    rewind: Callable[[Layout], HybridState]


class HybridAttention(nn.Module):
    state_kind = "hybrid"

    def __init__(self, config: JRTConfig, layer: LayerSettings) -> None:
        super().__init__()
        self.window, self.sinks, self.head_dim = layer.sliding_window, config.num_sink_tokens, layer.head_dim
        self.rotary, self.window_dtype = Rotary(config), getattr(torch, config.window_dtype or "float32")
        heads, groups = config.num_attention_heads, layer.key_value_heads
        self.query_heads = heads
        self.q_proj = nn.Linear(config.hidden_size, heads * self.head_dim, bias=config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, groups * self.head_dim, bias=config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, groups * self.head_dim, bias=config.attention_bias)
        branches = 2 * config.num_hidden_layers
        self.o_proj = output_projection(heads * self.head_dim, config.hidden_size, config.attention_out_bias, branches)
        self.use_qk_norm = config.use_qk_norm
        if self.use_qk_norm:
            self.q_norm = RMSNorm(self.head_dim, config.rms_norm_eps)
            self.k_norm = RMSNorm(self.head_dim, config.rms_norm_eps)
        self.branch = LinearBranch(config, layer) if layer.use_linear_branch else None
        window, sinks = (self.window - 1, groups, self.head_dim), (self.sinks, groups, self.head_dim)
        self.state_shapes: Shapes = [window, window, sinks, sinks, *(self.branch.state_shapes if self.branch else ())]

    def heads(self, x: Tensor) -> Heads:
        q, k, v = (project(p, x).unflatten(-1, (-1, self.head_dim)) for p in (self.q_proj, self.k_proj, self.v_proj))
        if self.use_qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        return Heads(x, q, k, v)

    def exact(self, heads: Heads, layout: Layout, state: HybridState | None, window: int) -> Attended:
        """Softmax attention over `window` tokens and the sinks."""
        device = heads.x.device
        rotation = self.rotary.table(layout, device)
        # A sink is seen from no further than just behind the window, so no distance is new to the teacher's weights.
        sink_rotation = self.rotary.table(layout, device, limit=window + self.sinks - 1)
        as_stored = (part.to(self.window_dtype).float() for part in (rotate(heads.k, rotation), heads.v))
        new = Window(*as_stored)  # [batch, length, groups, width]
        before = state or _empty_hybrid_state(new, layout, window, self.sinks, self.window_dtype)

        joined, after = joined_and_after(before.window, new, layout)
        sinks = _fill_sinks(before.sinks, new, layout)
        documents = None if layout.documents is None else layout.documents.to(device)
        output, sink_share = attend_window(
            rotate(heads.q, rotation),
            joined.keys.float(),
            joined.values.float(),
            layout.positions.to(device),
            SinkInputs(rotate(heads.q, sink_rotation), sinks.keys, sinks.values, documents),
        )
        assert sink_share is not None

        def state_after(part: Layout) -> HybridState:
            return HybridState(window_after(joined, part), _fill_sinks(before.sinks, new, part), None)

        return Attended(output, sink_share, HybridState(after, sinks, None), state_after)

    def forward(self, x: Tensor, layout: Layout, state: HybridState | None) -> Mixed:
        heads = self.heads(x)
        if layout.noted_heads is not None:
            layout.noted_heads.append((heads.q, heads.k))
        exact = self.exact(heads, layout, state, self.window)
        if self.branch is None:
            return Mixed(self._project_out(exact.output, heads), exact.state, exact.rewind)
        branch = self.branch(heads, exact.output, exact.sink_share, layout, None if state is None else state.branch)

        def state_after(part: Layout) -> HybridState:
            return exact.rewind(part)._replace(branch=branch.rewind(part))

        after = HybridState(exact.state.window, exact.state.sinks, branch.state)
        return Mixed(self._project_out(branch.output, heads), after, state_after)

    def _project_out(self, output: Tensor, heads: Heads) -> Tensor:
        return project(self.o_proj, output.flatten(2).to(heads.v.dtype))


def _empty_hybrid_state(new: Window, layout: Layout, window: int, sinks: int, dtype: torch.dtype) -> HybridState:
    size = new.keys.shape[2:]
    no_sinks = Sinks(*(part.new_zeros(layout.sequences, sinks, *size) for part in new))
    return HybridState(blank_window(new.keys.device, layout.batch, (window - 1, *size), dtype), no_sinks, None)


def _fill_sinks(before: Sinks, new: Window, layout: Layout) -> Sinks:
    """`before`, with those of each document's first tokens that this call has read."""
    count, device = before.keys.shape[1], new.keys.device
    may_look = new.keys.is_cpu and not torch.compiler.is_compiling()
    if may_look and layout.fewest_read() >= count:
        return before
    rows, starts, sizes = layout.document_spans.to(device)[..., None].unbind(1)  # each [sequences, 1]
    offsets = torch.arange(count, device=device) - layout.past.to(device)[rows]  # [sequences, sinks], within this call
    is_read = ((offsets >= 0) & (offsets < sizes))[..., None, None]
    columns = (starts + offsets).clamp(0, layout.length - 1)
    keys = torch.where(is_read, new.keys[rows, columns], before.keys)
    return Sinks(keys, torch.where(is_read, new.values[rows, columns], before.values))
