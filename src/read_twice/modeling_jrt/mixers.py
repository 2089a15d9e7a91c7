"""The paper's mixers, and the MLP that follows each."""

from torch import Tensor, nn
from torch.nn import functional as F

from read_twice.configuration.jrt import JRTConfig, LayerSettings
from read_twice.core.block import Mixed, Shapes
from read_twice.core.layers import Constant, ShortConv, output_projection, project
from read_twice.core.layout import Layout
from read_twice.kernels.prefix_attention.features import feature_count
from read_twice.kernels.prefix_attention.op import absorb, attend, empty_state
from read_twice.kernels.window_attention.op import attend_window
from read_twice.modeling_jrt.rotary import Rotary, rotate
from read_twice.modeling_jrt.window import blank_window, joined_and_after, window_after
from read_twice.state.layers import ConvState, LinearState, Window


def linear_state_shapes(heads: int, feature_dim: int, width: int) -> Shapes:
    features = feature_count(feature_dim)
    return [(heads, features, width), (heads, features)]


class SwiGLU(nn.Module):
    def __init__(self, config: JRTConfig, inner: int) -> None:
        super().__init__()
        hidden, self.inner = config.hidden_size, inner
        self.gate_proj = nn.Linear(hidden, inner, bias=config.mlp_in_bias)
        self.up_proj = nn.Linear(hidden, inner, bias=config.mlp_in_bias)
        self.down_proj = output_projection(inner, hidden, config.mlp_out_bias, 2 * config.num_hidden_layers)

    def forward(self, x: Tensor) -> Tensor:
        return project(self.down_proj, F.silu(project(self.gate_proj, x)) * project(self.up_proj, x))


class GatedConv(nn.Module):
    """out_proj(silu(conv(u)) * g), where u and g are the halves of in_proj(x)."""

    state_kind = "conv"

    def __init__(self, config: JRTConfig, layer: LayerSettings) -> None:
        super().__init__()
        self.state_shapes: Shapes = [(layer.conv_kernel - 1, layer.conv_size)]
        self.in_proj = nn.Linear(config.hidden_size, 2 * layer.conv_size, bias=layer.conv_bias)
        self.conv = ShortConv(layer.conv_size, layer.conv_kernel, bias=False)
        branches = 2 * config.num_hidden_layers
        self.out_proj = output_projection(layer.conv_size, config.hidden_size, layer.conv_bias, branches)

    def forward(self, x: Tensor, layout: Layout, state: ConvState | None) -> Mixed:
        u, gate = project(self.in_proj, x).chunk(2, dim=-1)
        mixed, tail = self.conv(u, None if state is None else state.tail, layout)

        def state_after(part: Layout) -> ConvState:
            return ConvState(part.tail(tail, u))

        return Mixed(project(self.out_proj, mixed * gate), state_after(layout), state_after)


class SlidingAttention(nn.Module):
    """Softmax attention over the last `sliding_window` tokens."""

    state_kind = "window"

    def __init__(self, config: JRTConfig, layer: LayerSettings) -> None:
        super().__init__()
        self.query_heads = config.num_attention_heads
        self.state_shapes: Shapes = [(layer.sliding_window - 1, self.query_heads, layer.head_dim)] * 2
        self.rotary = Rotary(config)
        size = self.query_heads * layer.head_dim
        self.q_proj = nn.Linear(config.hidden_size, size, bias=config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, size, bias=config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, size, bias=config.attention_bias)
        branches = 2 * config.num_hidden_layers
        self.o_proj = output_projection(size, config.hidden_size, config.attention_out_bias, branches)

    def forward(self, x: Tensor, layout: Layout, state: Window | None) -> Mixed:
        q, k, v = (project(p, x).unflatten(-1, (self.query_heads, -1)) for p in (self.q_proj, self.k_proj, self.v_proj))
        rotation = self.rotary.table(layout, x.device)
        q, k = rotate(q, rotation), rotate(k, rotation)
        before = state or blank_window(k.device, layout.batch, self.state_shapes[0])
        joined, after = joined_and_after(before, Window(k, v), layout)
        output, _ = attend_window(q, joined.keys, joined.values, layout.positions.to(x.device))
        return Mixed(project(self.o_proj, output.flatten(2)), after, lambda part: window_after(joined, part))


class PrefixLinearAttention(nn.Module):
    """Taylor linear attention whose state starts as the encoder's sum over the prefix. Without an encoder: Based."""

    state_kind = "linear"

    def __init__(self, config: JRTConfig, layer: LayerSettings) -> None:
        super().__init__()
        self.heads, self.feature_dim = layer.linear_num_heads, layer.feature_dim
        self.state_shapes = linear_state_shapes(self.heads, layer.feature_dim, layer.linear_head_dim)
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

    def _starting_state(self, x: Tensor, k: Tensor, v: Tensor, layout: Layout) -> LinearState:
        state = empty_state(layout.sequences, self.heads, k.shape[-1], v.shape[-1], x.device)
        if self.use_encoder and layout.prefix is not None:
            encoded = self._project(self.encoder_k_proj, self.encoder_v_proj, x[:, : layout.prefix_width], layout)
            state = absorb(*encoded, state, layout.prefix.to(x.device))
        return LinearState(*state)

    def forward(self, x: Tensor, layout: Layout, state: LinearState | None) -> Mixed:
        q = project(self.q_proj, x).unflatten(-1, (self.heads, -1))
        k, v = self._project(self.k_proj, self.v_proj, x, layout)
        before = state or self._starting_state(x, k, v, layout)
        start = before.sums.float(), before.norms.float()  # FSDP narrows a block's inputs
        decay = None if self.log_decay is None else self.log_decay.on(x.device)
        output, end = attend(q, k, v, start, layout.spans_on(v), decay)
        if decay is not None:
            output = output * project(self.decay_proj, x)[..., None]

        def state_after(part: Layout) -> LinearState:
            return LinearState(*absorb(k, v, start, part.spans_on(v), decay))

        return Mixed(project(self.o_proj, output.flatten(2)), LinearState(*end), state_after)
