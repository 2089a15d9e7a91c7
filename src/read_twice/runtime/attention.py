"""Softmax attention over a sliding window or over all earlier tokens, with its rotary positions and its native form."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from read_twice.configuration.base import AttentionSettings, RecurrentConfig
from read_twice.kernels.extension import address, described
from read_twice.kernels.window_attention.full import attend_full
from read_twice.kernels.window_attention.op import attend_window
from read_twice.runtime.block import Mixed, Shapes
from read_twice.runtime.layer_states import ANY_LENGTH, GrowingWindow, KeyValues, Window
from read_twice.runtime.layers import Constant, RMSNorm, multiplied, output_projection, project
from read_twice.runtime.layout import Layout, take
from read_twice.runtime.native_layers import NativeMixer, NativeParts, StateCall, require_state_shape

CPU = torch.device("cpu")


class Rotary:
    """Rotary positions: components m and m + len(rates) of each head turn by position * rates[m]."""

    def __init__(self, rates: Sequence[float]) -> None:
        self.rates = Constant(rates)

    def table(self, layout: Layout, device: torch.device, limit: int | None = None) -> tuple[Tensor, Tensor]:
        """Cosines and signed sines of each token's position, capped at `limit`. The layers of one call share them."""
        if (key := (limit, str(device))) not in layout.rotations:
            # A float32 angle is off by a hundredth of a radian within 100,000 tokens. Apple's GPUs have nothing wider.
            exact = torch.float32 if device.type == "mps" else torch.float64
            positions = layout.positions if limit is None else layout.positions.clamp(max=limit)
            angles = positions.to(device, exact)[..., None, None] * self.rates.on(device, exact)
            cos = angles.cos().float()
            sin = angles.sin().float()
            layout.rotations[key] = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)
        return layout.rotations[key]


def rotate(x: Tensor, table: tuple[Tensor, Tensor]) -> Tensor:
    cos, sin = table
    width = cos.shape[-1]
    if width < x.shape[-1]:
        return torch.cat([rotate(x[..., :width], table), x[..., width:]], dim=-1) if width else x
    return torch.addcmul(x * cos, x.roll(width // 2, -1), sin).to(x.dtype)


class Heads(NamedTuple):
    """A layer's input, and its queries, keys and values before rotation."""

    x: Tensor  # [batch, length, hidden]
    q: Tensor  # [batch, length, heads, width]
    k: Tensor  # [batch, length, groups, width]
    v: Tensor  # like k
    gate: Tensor | None = None  # like q


class Attention(nn.Module):
    """y_i = sum_j softmax_j(q_i . k_j / sqrt(head_dim)) v_j, with rotary positions on q and k.

    In a "full_attention" layer j runs over the whole document up to i, and the state grows. Otherwise it runs over the
    last `sliding_window` tokens. Some hybrids scale the scores otherwise, or multiply y by a gate.
    """

    def __init__(self, config: RecurrentConfig, settings: AttentionSettings) -> None:
        super().__init__()
        self.is_full = settings.window is None
        self.is_gated = settings.is_gated
        self.query_heads = settings.heads
        self.head_dim = settings.head_dim
        self.query_multiplier = 1.0 if settings.score_scale is None else settings.score_scale * self.head_dim**0.5
        self.rotary = Rotary(settings.rotary_rates)
        self.window_dtype = getattr(torch, config.window_dtype or "float32")
        self.state_kind = "full" if self.is_full else "window"
        kept_tokens = ANY_LENGTH if settings.window is None else settings.window - 1
        self.state_shapes: Shapes = [(kept_tokens, settings.key_value_heads, self.head_dim)] * 2

        query_size = self.query_heads * self.head_dim
        key_size = settings.key_value_heads * self.head_dim
        self.q_proj = nn.Linear(config.hidden_size, query_size * (2 if self.is_gated else 1), bias=settings.in_bias)
        self.k_proj = nn.Linear(config.hidden_size, key_size, bias=settings.in_bias)
        self.v_proj = nn.Linear(config.hidden_size, key_size, bias=settings.in_bias)
        branches = 2 * config.num_hidden_layers
        self.o_proj = output_projection(query_size, config.hidden_size, settings.out_bias, branches)
        self.use_qk_norm = settings.qk_norm_eps is not None
        if settings.qk_norm_eps is not None:
            self.q_norm = RMSNorm(self.head_dim, settings.qk_norm_eps, is_zero_centered=settings.zero_centered_norm)
            self.k_norm = RMSNorm(self.head_dim, settings.qk_norm_eps, is_zero_centered=settings.zero_centered_norm)

    def heads(self, x: Tensor) -> Heads:
        q = project(self.q_proj, x).unflatten(-1, (self.query_heads, -1))
        k = project(self.k_proj, x).unflatten(-1, (-1, self.head_dim))
        v = project(self.v_proj, x).unflatten(-1, (-1, self.head_dim))
        gate = None
        if self.is_gated:
            q, gate = q.chunk(2, dim=-1)
        if self.use_qk_norm:
            q = self.q_norm(q)
            k = self.k_norm(k)
        return Heads(x, q, k, v, gate)

    def blank_state(self, batch: int, device: torch.device) -> Window | KeyValues:
        """The keys and values before a document's start."""
        kept_tokens, *head_shape = self.state_shapes[0]
        if self.is_full:
            return KeyValues(*blank_window(device, batch, (0, *head_shape), self.window_dtype))
        return blank_window(device, batch, (kept_tokens, *head_shape), self.window_dtype)

    def forward(self, x: Tensor, layout: Layout, state: Window | KeyValues | None) -> Mixed:
        _, q, k, v, gate = self.heads(x)
        rotation = self.rotary.table(layout, x.device)
        q = rotate(multiplied(q, self.query_multiplier), rotation)
        before = state or self.blank_state(layout.batch, x.device)
        joined, after = joined_and_after(before, Window(rotate(k, rotation), v), layout)

        keys, values = (part.float() for part in joined)
        positions = layout.positions.to(x.device)
        if self.is_full:
            starts_at_first_key = state is None and not layout.packed
            output = attend_full(q, keys, values, None if starts_at_first_key else positions)
        else:
            output, _ = attend_window(q, keys, values, positions)
        if gate is not None:
            output = output * gate.sigmoid()
        return Mixed(
            project(self.o_proj, output.flatten(2)), after, lambda part: kept_after(joined, part, self.is_full)
        )

    def native_form(self, parts: NativeParts, width: int) -> "NativeAttention":
        return NativeAttention(self, parts, width)


# How a call's keys and values join the state


def blank_window(device: torch.device, batch: int, shape: tuple[int, ...], dtype: torch.dtype) -> Window:
    """A window of zeros, which takes no memory."""
    zeros = torch.zeros((), dtype=dtype, device=device).expand(batch, *shape)
    return Window(zeros, zeros.detach())


def joined_and_after(before: Window | KeyValues, new: Window, layout: Layout) -> tuple[Window, Any]:
    """Returns the earlier keys and values followed by the call's, and the state after the call."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        joined = Window(*(torch.cat([old, added.to(old.dtype)], dim=1) for old, added in zip(before, new, strict=True)))
        return joined, kept_after(joined, layout, isinstance(before, KeyValues))
    growing = GrowingWindow(before, layout.length)
    joined = growing.joined()
    for whole, added in zip(joined, new, strict=True):
        whole[:, -layout.length :] = added
    return joined, grown(growing, layout)


def grown(growing: GrowingWindow, layout: Layout) -> Window | KeyValues:
    """The state after a call whose tokens were written in place. It stays in its buffer where it can."""
    # A compiled step leaves a contiguous window. One graph serves it and a prompt's only if that is contiguous too.
    must_be_contiguous = layout.length > 1 and layout.hands_out_state and not growing.keeps_all
    if layout.lengths is not None or must_be_contiguous:
        return kept_after(growing.joined(), layout, growing.keeps_all)
    return growing.after(layout.length)


def kept_after(joined: Window, layout: Layout, keeps_all: bool = False) -> Any:
    """The state that `joined` leaves, with each row's last real token in the last slot."""
    earlier = joined.keys.shape[1] - layout.length
    if not keeps_all:
        return Window(*(layout.last(part, earlier).to(part.dtype) for part in joined))
    if layout.lengths is None:
        return KeyValues(*joined)
    slots = earlier + layout.length if torch.compiler.is_compiling() else int((layout.past + layout.lengths).max())
    places = (earlier + layout.lengths - slots)[:, None] + torch.arange(slots, device=layout.lengths.device)
    is_unused = torch.arange(slots, device=places.device) < (slots - layout.past - layout.lengths)[:, None]
    kept = (take(part, places.clamp(min=0)) for part in joined)
    return KeyValues(*(part.masked_fill(is_unused[..., None, None].to(part.device), 0) for part in kept))


class NativeAttention(NativeMixer):
    """`Attention` for csrc/layer.h. A distilled model's subclass adds sinks and a branch."""

    kernel = "attention_layer"
    takes_prompts = True
    takes_padding = True

    def __init__(self, mixer: Any, parts: NativeParts, width: int) -> None:
        self.mixer = mixer
        self.rates = mixer.rotary.rates.values
        _, groups, head_dim = mixer.state_shapes[0]
        self.fixed = dict(
            q=parts.dense(mixer, "q_proj", width, mixer.query_heads * head_dim * (2 if mixer.is_gated else 1)),
            k=parts.dense(mixer, "k_proj", width, groups * head_dim),
            v=parts.dense(mixer, "v_proj", width, groups * head_dim),
            out=parts.dense(mixer, "o_proj", mixer.query_heads * head_dim, width),
            q_norm=parts.norm(mixer, "q_norm", head_dim) if mixer.use_qk_norm else None,
            k_norm=parts.norm(mixer, "k_norm", head_dim, like="q_norm") if mixer.use_qk_norm else None,
            eps=mixer.q_norm.eps if mixer.use_qk_norm else 0.0,
            width=head_dim,
            turned=2 * len(self.rates),
            is_bf16=mixer.window_dtype == torch.bfloat16,
            is_full=mixer.is_full,
            query_multiplier=mixer.query_multiplier,
            sinks=0, sink_keys=None, sink_values=None, sink_rotation=None, branch=None, keyed=None, plain=None,
        )  # fmt: skip

    def begin(self, layout: Layout, state: Any, in_place: bool) -> StateCall:
        mixer = self.mixer
        state = state or mixer.blank_state(layout.batch, CPU)
        kept_tokens, *head_shape = mixer.state_shapes[0]
        memory = state.keys.shape[1] if mixer.is_full else kept_tokens
        for part in state:
            require_state_shape(part, layout.batch, (memory, *head_shape), mixer.window_dtype)

        growing = GrowingWindow(state, layout.length)
        keys, values = growing.before if memory else growing.joined()  # an empty tensor has no address
        arguments = dict(
            described(keys=keys, values=values),
            memory=memory,
            rotation=None if in_place else self.rotation_addresses(layout),  # a decoder makes its own
            positions=layout.positions.data_ptr(),
            lengths=address(layout.lengths),
        )
        return StateCall(arguments, lambda tokens: growing.after(tokens) if in_place else grown(growing, layout))

    def rotation_addresses(self, layout: Layout, limit: int | None = None) -> tuple[int, int]:
        """Where `Rotary.table` lies. The layout keeps it alive."""
        cos, sin = self.mixer.rotary.table(layout, CPU, limit)
        return cos.data_ptr(), sin.data_ptr()
