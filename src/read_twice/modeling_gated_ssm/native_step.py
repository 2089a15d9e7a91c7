"""Calls csrc/ssm_step.h: one token a row through a whole Mamba-2 block."""

import math
from typing import Any

import torch
from torch import Tensor

from read_twice.core.block import Mixed
from read_twice.core.layers import ShortConv
from read_twice.core.layout import Layout
from read_twice.core.native_layers import NativeParts, SteppedState
from read_twice.kernels.extension import load, packed
from read_twice.kernels.layer_ops.native import MAX_STREAMED_ROWS
from read_twice.kernels.native_arguments import SsmWeights
from read_twice.modeling_gated_ssm.mixer import GateBias, SSMMixer
from read_twice.state.layers import SSMState


class NativeSSMStep:
    def __init__(self, block: Any, parts: NativeParts) -> None:
        mixer = parts.child(block, "mixer", SSMMixer)
        conv, gate = parts.child(mixer, "conv1d", ShortConv), parts.child(mixer, "gate_bias", GateBias)
        (memory, channels), (heads, size, head_dim) = self.shapes = mixer.state_shapes
        width, inner = block.width, heads * head_dim
        self.parts, self.width, self.residual_in_fp32 = parts, width, block.residual_in_fp32
        min_step, max_step = gate.time_step_limit or (0.0, math.inf)
        self.fixed = SsmWeights(
            in_=parts.dense(mixer, "in_proj", width, inner + channels + heads),
            out_projection=parts.dense(mixer, "out_proj", inner, width),
            norm=parts.norm(block, "norm", width),
            conv_weight=parts.weights(conv, "weight", channels * (memory + 1)),
            conv_bias=parts.weights(conv, "bias", channels),
            a_log=parts.weights(gate, "A_log", heads),
            dt_bias=parts.weights(gate, "dt_bias", heads),
            skip=parts.weights(mixer, "D", heads),
            gated_norm=parts.norm(mixer, "norm", inner),
            heads=heads, head_dim=head_dim, groups=mixer.groups, size=size, kernel=memory + 1,
            eps=block.norm.eps, gated_eps=mixer.norm.eps, min_step=min_step, max_step=max_step,
        )  # fmt: skip

    def __call__(self, hidden: Tensor, layout: Layout, state: SSMState | None) -> Mixed | None:
        batch = layout.batch
        if state is None or layout.lengths is not None or batch > MAX_STREAMED_ROWS:
            return None
        if hidden.shape != (batch, 1, self.width):
            return None
        rows, step = packed(hidden), SteppedState(state, batch, self.shapes)
        output = torch.empty_like(rows)
        old_tail, old_matrix, new_tail, new_matrix = step.addresses
        addresses = rows.data_ptr(), old_tail, old_matrix, output.data_ptr(), new_tail, new_matrix
        queue = self.parts.queue
        queue.add(load().ssm_step, (*self.fixed, *addresses, batch, torch.get_num_threads()), (rows, output, step))
        output = queue.as_residual(output, torch.float32 if self.residual_in_fp32 else hidden.dtype)
        return Mixed(output, SSMState(*step.new), None)
