"""The paper's mixers. Each maps (x, layout, state) to (output, state); an empty state is a fresh start."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from read_twice.core.layers import Constant, ShortConv, output_projection, project
from read_twice.core.layout import Layout
from read_twice.kernels.prefix_attention.op import State, absorb, attend, empty_state
from read_twice.kernels.spans import States
from read_twice.modeling_jrt.window import Rotary, attend_window, rotate


class GatedConv(nn.Module):
    """project(out_proj, silu(conv(u)) * g), where u and g are the halves of project(in_proj, x)."""

    def __init__(self, config: Any, layer: SimpleNamespace) -> None:
        super().__init__()
        self.in_proj = nn.Linear(config.hidden_size, 2 * layer.conv_size, bias=layer.conv_bias)
        self.conv = ShortConv(layer.conv_size, layer.conv_kernel, bias=False)
        branches = 2 * config.num_hidden_layers
        self.out_proj = output_projection(layer.conv_size, config.hidden_size, layer.conv_bias, branches)

    def forward(self, x: Tensor, layout: Layout, state: States) -> tuple[Tensor, States]:
        u, gate = project(self.in_proj, x).chunk(2, dim=-1)
        mixed, tail = self.conv(u, state[0] if state else None, layout)

        def state_after(part: Layout) -> States:
            return (part.tail(tail, u),)

        layout.on_rewind(state_after)
        return project(self.out_proj, mixed * gate), state_after(layout)


class SlidingAttention(nn.Module):
    """Softmax attention over the last `sliding_window` tokens."""

    def __init__(self, config: Any, layer: SimpleNamespace) -> None:
        super().__init__()
        self.heads, self.memory = config.num_attention_heads, layer.sliding_window - 1
        self.rotary = Rotary(config)
        size = self.heads * config.head_dim
        self.q_proj = nn.Linear(config.hidden_size, size, bias=config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, size, bias=config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, size, bias=config.attention_bias)
        branches = 2 * config.num_hidden_layers
        self.o_proj = output_projection(size, config.hidden_size, config.attention_out_bias, branches)

    def forward(self, x: Tensor, layout: Layout, state: States) -> tuple[Tensor, States]:
        q, k, v = (project(p, x).unflatten(-1, (self.heads, -1)) for p in (self.q_proj, self.k_proj, self.v_proj))
        turn = self.rotary.table(layout, x.device)
        q, k = rotate(q, turn), rotate(k, turn)
        keys, values = state or (t.new_zeros(t.shape[0], self.memory, *t.shape[2:]) for t in (k, v))

        def state_after(part: Layout) -> States:
            return part.tail(keys, k), part.tail(values, v)

        layout.on_rewind(state_after)
        return project(self.o_proj, attend_window(q, k, v, keys, values, layout).flatten(2)), state_after(layout)


class PrefixLinearAttention(nn.Module):
    """Taylor linear attention whose state starts as the encoder's sum over the prefix. Without an encoder: Based."""

    def __init__(self, config: Any, layer: SimpleNamespace) -> None:
        super().__init__()
        self.heads = layer.linear_num_heads
        self.log_decay = None if layer.linear_log_decay is None else Constant(layer.linear_log_decay)
        self.use_encoder, self.use_official_mask = layer.use_encoder, layer.use_encoder and layer.use_official_mask
        key_size, value_size = self.heads * layer.feature_dim, self.heads * layer.linear_head_dim
        self.q_proj = nn.Linear(config.hidden_size, key_size, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, key_size, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, value_size, bias=False)
        if self.use_encoder:
            self.encoder_k_proj = nn.Linear(config.hidden_size, key_size, bias=False)
            self.encoder_v_proj = nn.Linear(config.hidden_size, value_size, bias=False)
        if self.log_decay is not None:
            self.decay_proj = nn.Linear(config.hidden_size, self.heads, bias=False)
        self.o_proj = output_projection(value_size, config.hidden_size, False, 2 * config.num_hidden_layers)

    def _project(self, k_proj: nn.Module, v_proj: nn.Module, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        k = project(k_proj, x)
        if layout.key_mask is not None and self.use_official_mask:
            k = k * layout.key_mask[:, : x.shape[1], None].to(x.device)
        return k.unflatten(-1, (self.heads, -1)), project(v_proj, x).unflatten(-1, (self.heads, -1))

    def _starting_state(self, x: Tensor, k: Tensor, v: Tensor, layout: Layout) -> State:
        state = empty_state(layout.sequences, self.heads, k.shape[-1], v.shape[-1], x.device)
        if not self.use_encoder or layout.prefix is None:
            return state
        encoded = self._project(self.encoder_k_proj, self.encoder_v_proj, x[:, : layout.prefix_width], layout)
        return absorb(*encoded, state, layout.prefix.to(x.device))

    def forward(self, x: Tensor, layout: Layout, state: States) -> tuple[Tensor, States]:
        q = project(self.q_proj, x).unflatten(-1, (self.heads, -1))
        k, v = self._project(self.k_proj, self.v_proj, x, layout)
        start = (state[0].float(), state[1].float()) if state else self._starting_state(x, k, v, layout)
        decay = None if self.log_decay is None else self.log_decay.on(x.device)
        layout.on_rewind(lambda part: absorb(k, v, start, part.spans_on(v), decay))
        output, end = attend(q, k, v, start, layout.spans_on(v), decay)
        if decay is not None:
            output = output * project(self.decay_proj, x)[..., None]
        return project(self.o_proj, output.flatten(2)), end
