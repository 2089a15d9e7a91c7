"""The mixers of transformers' hybrids, with our convolution and scan on transformers' cache."""

import math
import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.integrations.accelerate import force_accelerate_hooks

from read_twice.kernels.extension import addresses, load, new_floats, packed
from read_twice.kernels.layer_ops.native import (
    MAX_STREAMED_ROWS,
    UnreadableError,
    native_weights,
)
from read_twice.kernels.layer_ops.op import conv
from read_twice.kernels.ssd_scan.op import scan
from read_twice.modeling_gated_ssm.hybrids.backbone import NO_BOUNDARIES, Boundaries, Fast
from read_twice.modeling_gated_ssm.hybrids.layers import (
    FastNorm,
    HybridParts,
    gated,
    may_run,
    norm_groups,
    norms_before_gate,
)
from read_twice.runtime.layers import is_stock
from read_twice.runtime.layout import real_first, take
from read_twice.support.checks import require


def convolve(mixer: Any, x: Tensor, cache: Any, boundaries: Boundaries) -> Tensor:
    """silu of the mixer's convolution over x, [batch, length, channels], which continues the cache and updates it."""
    batch, _, channels = x.shape
    weight = mixer.conv1d.weight
    bias = mixer.conv1d.bias
    kernel = weight.shape[-1]
    stored = None if cache is None else cache.get_conv_state(mixer.layer_idx)  # [batch, channels, earlier tokens]
    earlier = x[:, :0] if stored is None else stored.transpose(1, 2)
    places = None
    if (skipped := boundaries.skipped(x)) is not None:
        earlier, x, places = _padding_first(earlier, x, skipped)
        if stored is not None:
            stored.copy_(earlier.transpose(1, 2))
    tail = torch.cat([x.new_zeros(batch, kernel - 1, channels), earlier], dim=1)[:, earlier.shape[1] :]
    if cache is not None:
        cache.update_conv_state(x.transpose(1, 2), mixer.layer_idx, conv_kernel_size=kernel)
    if places is None:
        positions = None if boundaries.positions is None else boundaries.positions.to(x.device)
        return conv(x, tail, weight, bias, positions).to(x.dtype)
    return take(conv(x, tail, weight, bias, None), places).to(x.dtype)


def _padding_first(earlier: Tensor, x: Tensor, skipped: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Both again, with the padding as zeros before all else, and the column of the new x at which each token lies.

    Real tokens only move right, and earlier ones follow them, so each still has its true neighbours.
    """
    count = earlier.shape[1]
    order = real_first(torch.nn.functional.pad(skipped, (count, 0)))  # flagged columns first
    joined = take(torch.cat([earlier, x.masked_fill(skipped[..., None], 0)], dim=1), order)
    places = (order.argsort(dim=1)[:, count:] - count).clamp(min=0)
    return joined[:, :count], joined[:, count:], places


def recur(run: Callable[[slice, Tensor | None], tuple[Tensor, Tensor]], length: int, cache: Any, layer: int) -> Tensor:
    """The output of a recurrence that continues the cache and updates it.

    `run` maps some columns and the state before them to their output and the state after. Assisted decoding asks the
    cache to keep the state after each of the last few tokens, so that it can take them back.
    """
    if cache is None:
        return run(slice(None), None)[0]
    state = cache.get_recurrent_state(layer)
    kept = min(cache.get_recurrent_states_to_keep(layer), length)
    if state is not None and torch.is_grad_enabled():
        state = state.clone()  # the cache will overwrite it before the backward pass
    outputs = []
    states = []
    for start, stop in pairwise(sorted({0, *range(length - kept, length + 1)})):
        output, state = run(slice(start, stop), state)
        outputs.append(output)
        states.append(state.contiguous())
    cache.update_recurrent_state(states if kept else states[0], layer)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def mixer_step(mixer: Any, hidden: Tensor, cache: Any) -> Tensor | None:
    """A Mamba-2 mixer's output for one token a row, or None if the modules must run."""
    batch, length, width = hidden.shape
    layer = mixer.layer_idx
    if length != 1 or cache is None or batch > MAX_STREAMED_ROWS or not may_run(hidden):
        return None
    inputs = cache.get_conv_state(layer)
    state = cache.get_recurrent_state(layer)
    if inputs is None or state is None or cache.is_recording_past(layer):
        return None
    fits = inputs.shape == (batch, mixer.conv_dim, mixer.conv_kernel_size) and inputs.is_cpu
    fits &= state.shape == (batch, mixer.num_heads, mixer.head_dim, mixer.ssm_state_size) and state.is_cpu
    if not (fits and state.dtype == torch.float32 and state.is_contiguous()):
        return None
    try:
        described = _described_mixer(mixer, width)
    except UnreadableError:
        return None
    rows = packed(hidden)
    window = packed(inputs)
    output = new_floats(hidden.shape)
    places = addresses(hidden=rows, out=output, inputs=window, state=state)
    load().mixer_step(**described, **places, batch=batch, threads=torch.get_num_threads())
    if window is not inputs:
        inputs.copy_(window)
    cache.increase_count(layer, 0)
    return output.to(hidden.dtype)


def _described_mixer(mixer: Any, width: int) -> dict[str, Any]:
    heads = mixer.num_heads
    groups = mixer.n_groups
    size = mixer.ssm_state_size
    kernel = mixer.conv_kernel_size
    inner = heads * mixer.head_dim
    conv = mixer._modules["conv1d"]
    norm = mixer._modules["norm"]
    channels = inner + 2 * groups * size
    has_norm = vars(mixer).get("mamba_rms_norm", True)
    if has_norm and not (isinstance(norm, FastNorm) and is_stock(norm, type(norm))):
        raise UnreadableError("norm has an adapter, a hook or another class.")
    parts = HybridParts()
    min_step, max_step = mixer.time_step_limit or (0.0, math.inf)
    return dict(
        in_=parts.dense(mixer, "in_proj", width, inner + channels + heads),
        out_projection=parts.dense(mixer, "out_proj", inner, width),
        conv_weight=parts.weights(conv, "weight", channels * kernel),
        conv_bias=parts.weights(conv, "bias", channels),
        a_log=parts.weights(mixer, "A_log", heads),
        dt_bias=parts.weights(mixer, "dt_bias", heads),
        skip=parts.weights(mixer, "D", heads),
        multipliers=native_weights(mixer._buffers.get("mup_vector"), inner + channels + heads),
        norm=parts.weights(norm, "weight", inner) if has_norm else None,
        heads=heads, head_dim=mixer.head_dim, groups=groups, size=size, kernel=kernel,
        norm_groups=norm_groups(norm), norms_before_gate=norms_before_gate(norm),
        input_multiplier=vars(mixer).get("ssm_in_multiplier", 1.0),
        eps=norm.variance_epsilon if has_norm else 0.0, min_step=min_step, max_step=max_step,
    )  # fmt: skip


class FastMixer(Fast):
    @force_accelerate_hooks("conv1d")  # whose weights are read without calling it
    def forward(
        self,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        boundaries: Boundaries = NO_BOUNDARIES,
        **kwargs: Any,
    ) -> Tensor:
        if boundaries is NO_BOUNDARIES:  # as when a layer is called without its backbone
            require(kwargs.get("seq_idx") is None, "Give `seq_idx` to the whole model, not to one of its layers.")
            boundaries = boundaries if attention_mask is None else Boundaries(attention_mask != 0)
        if (skipped := boundaries.skipped(hidden_states)) is not None:
            hidden_states = hidden_states.masked_fill(skipped[..., None], 0)
        return self.mix(hidden_states, kwargs.get("cache_params") if cache is None else cache, boundaries)

    def mix(self, hidden: Tensor, cache: Any, boundaries: Boundaries) -> Tensor:
        raise NotImplementedError


class FastMamba2(FastMixer):
    """Falcon-H1 differs from the other five families by its multipliers, and in that its norm is optional."""

    def mix(self: Any, hidden: Tensor, cache: Any, boundaries: Boundaries) -> Tensor:
        if boundaries is NO_BOUNDARIES and (stepped := mixer_step(self, hidden, cache)) is not None:
            return stepped
        if hasattr(self, "mup_vector"):
            projected = self.in_proj(hidden * self.ssm_in_multiplier) * self.mup_vector
        else:
            projected = self.in_proj(hidden)
        gate, inputs, dt = projected.split([self.intermediate_size, self.conv_dim, self.num_heads], dim=-1)
        output = self._scan(convolve(self, inputs, cache, boundaries), dt, cache, boundaries)
        output = self.norm(output, gate) if getattr(self, "mamba_rms_norm", True) else gated(output, gate)
        return self.out_proj(output.to(hidden.dtype))

    def _scan(self: Any, mixed: Tensor, dt: Tensor, cache: Any, boundaries: Boundaries) -> Tensor:
        heads = self.num_heads
        groups = self.n_groups
        size = self.ssm_state_size
        x, b, c = mixed.split([self.intermediate_size, groups * size, groups * size], dim=-1)
        x = x.unflatten(-1, (heads, -1))
        b = b.unflatten(-1, (groups, -1))
        c = c.unflatten(-1, (groups, -1))
        steps = F.softplus(dt.float() + self.dt_bias)
        if self.time_step_limit is not None:
            steps = steps.clamp(*self.time_step_limit)
        if (skipped := boundaries.skipped(x)) is not None:
            steps = steps.masked_fill(skipped[..., None], 0)
        rate = self.A_log.float().exp()
        skip = self.D.float()
        spans = None if boundaries.spans is None else boundaries.spans.to(x.device)

        def run(part: slice, state: Tensor | None) -> tuple[Tensor, Tensor]:
            """transformers' state is [batch, heads, width, size], and ours its transpose."""
            sequences = len(x if spans is None else spans)
            start = steps.new_zeros(sequences, heads, size, self.head_dim) if state is None else state.float().mT
            output, end = scan(x[:, part], steps[:, part], rate, b[:, part], c[:, part], skip, start, spans)
            return output, end.mT

        return recur(run, x.shape[1], cache, self.layer_idx).flatten(2)


class FastDeltaNet(FastMixer):
    """Qwen3-Next's and Qwen3.5's. The delta rule itself stays transformers', and so runs fla's kernels where it can."""

    def mix(self: Any, hidden: Tensor, cache: Any, boundaries: Boundaries) -> Tensor:
        inputs, gate, strength, dt = self._project(hidden)
        query, key, value = convolve(self, inputs, cache, boundaries).split([self.key_dim] * 2 + [self.value_dim], -1)
        query = query.unflatten(-1, (-1, self.head_k_dim))
        key = key.unflatten(-1, (-1, self.head_k_dim))
        value = value.unflatten(-1, (-1, self.head_v_dim))
        log_decay = -self.A_log.float().exp() * F.softplus(dt.float() + self.dt_bias)
        beta = strength.sigmoid()
        if (skipped := boundaries.skipped(hidden)) is not None:
            log_decay = log_decay.masked_fill(skipped[..., None], 0)
            beta = beta.masked_fill(skipped[..., None], 0)
        terms = query, key, value, log_decay, beta

        def run(part: slice, state: Tensor | None) -> tuple[Tensor, Tensor]:
            return self._delta_rule(*(term[:, part] for term in terms), state)

        if boundaries.spans is None:
            output = recur(run, hidden.shape[1], cache, self.layer_idx)
        else:
            sizes = boundaries.spans[:, 2].tolist()
            documents = zip(*(term.flatten(0, 1)[None].split(sizes, dim=1) for term in terms), strict=True)
            output = torch.cat([self._delta_rule(*document, None)[0] for document in documents], dim=1)
        output = self.norm(output.reshape(-1, self.head_v_dim), gate.reshape(-1, self.head_v_dim))
        return self.out_proj(output.reshape(*hidden.shape[:2], -1))

    def _project(self: Any, hidden: Tensor) -> tuple[Tensor, ...]:
        """The convolution's inputs, the output gate, the write strengths and dt."""
        if hasattr(self, "in_proj_qkv"):
            return self.in_proj_qkv(hidden), self.in_proj_z(hidden), self.in_proj_b(hidden), self.in_proj_a(hidden)
        *inputs, gate, b, a = self.fix_query_key_value_ordering(self.in_proj_qkvz(hidden), self.in_proj_ba(hidden))
        return torch.cat([part.flatten(2) for part in inputs], dim=-1), gate, b, a

    def _delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        family = sys.modules[type(self).__module__]
        is_step = state is not None and query.shape[1] == 1
        rule = family.torch_recurrent_gated_delta_rule if is_step else family.torch_chunk_gated_delta_rule
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return rule(query, key, value, g=log_decay, beta=beta, **options)
