"""One token a row through a whole Mamba-2 mixer, in one native call."""

import math
from typing import Any

import torch
from torch import Tensor

from read_twice.core.layers import is_stock
from read_twice.hybrids.layers import FastNorm, HybridParts, may_run, norm_groups, norms_before_gate
from read_twice.kernels.extension import addresses, load, new_floats, packed
from read_twice.kernels.layer_ops.native import (
    MAX_STREAMED_ROWS,
    UnreadableError,
    native_weights,
)


def mixer_step(mixer: Any, hidden: Tensor, cache: Any) -> Tensor | None:
    """A Mamba-2 mixer's output for one token a row, or None if the modules must run."""
    (batch, length, width), layer = hidden.shape, mixer.layer_idx
    if length != 1 or cache is None or batch > MAX_STREAMED_ROWS or not may_run(hidden):
        return None
    inputs, state = cache.get_conv_state(layer), cache.get_recurrent_state(layer)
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
    rows, window, output = packed(hidden), packed(inputs), new_floats(hidden.shape)
    places = addresses(hidden=rows, out=output, inputs=window, state=state)
    load().mixer_step(**described, **places, batch=batch, threads=torch.get_num_threads())
    if window is not inputs:
        inputs.copy_(window)
    cache.increase_count(layer, 0)
    return output.to(hidden.dtype)


def _described_mixer(mixer: Any, width: int) -> dict[str, Any]:
    heads, groups, size, kernel = mixer.num_heads, mixer.n_groups, mixer.ssm_state_size, mixer.conv_kernel_size
    inner, conv, norm = heads * mixer.head_dim, mixer._modules["conv1d"], mixer._modules["norm"]
    channels = inner + 2 * groups * size
    has_norm = vars(mixer).get("mamba_rms_norm", True)
    if has_norm and not (isinstance(norm, FastNorm) and is_stock(norm, type(norm))):
        raise UnreadableError("norm has an adapter, a hook or another class.")
    parts, (min_step, max_step) = HybridParts(), mixer.time_step_limit or (0.0, math.inf)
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
