"""Calls csrc/ssm_step.h: rows without padding through a whole Mamba-2 block."""

import math
from typing import Any

from read_twice.core.layers import ShortConv
from read_twice.core.layout import Layout
from read_twice.core.native_layers import NativeLayer, NativeParts, StateCall, SteppedState
from read_twice.kernels.extension import new_floats
from read_twice.modeling_gated_ssm.mixer import GateBias, SSMMixer
from read_twice.state.layers import SSMState


class NativeSSMStep(NativeLayer):
    kernel, takes_prompts, takes_padding = "ssm_step", True, False

    def __init__(self, block: Any, parts: NativeParts) -> None:
        super().__init__(block, parts)
        mixer = parts.child(block, "mixer", SSMMixer)
        conv, gate = parts.child(mixer, "conv1d", ShortConv), parts.child(mixer, "gate_bias", GateBias)
        (memory, channels), (heads, size, head_dim) = self.shapes = mixer.state_shapes
        width, inner = block.width, heads * head_dim
        min_step, max_step = gate.time_step_limit or (0.0, math.inf)
        self.fixed = dict(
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

    def begin(self, layout: Layout, state: SSMState | None, in_place: bool) -> StateCall:
        before = state or [new_floats((layout.batch, *shape), zeroed=True) for shape in self.shapes]
        step = SteppedState(before, layout.batch, self.shapes, in_place)
        return StateCall(self.fixed | step.addresses("tail", "state"), lambda _: SSMState(*step.new))
