"""Describes the Mamba-2 mixer to csrc/ssm_mixer.h, which takes rows without padding."""

import math
from typing import Any

from read_twice.kernels.extension import new_floats
from read_twice.runtime.layer_states import SSMState
from read_twice.runtime.layers import ShortConv
from read_twice.runtime.layout import Layout
from read_twice.runtime.native_layers import NativeMixer, NativeParts, StateCall, SteppedState


class NativeSSMMixer(NativeMixer):
    kernel = "ssm_layer"
    takes_prompts = True

    def __init__(self, mixer: Any, gate: Any, parts: NativeParts, width: int) -> None:
        conv = parts.child(mixer, "conv1d", ShortConv)
        self.shapes = mixer.state_shapes
        (memory, channels), (heads, state_size, head_dim) = self.shapes
        inner = heads * head_dim
        min_step, max_step = gate.time_step_limit or (0.0, math.inf)
        self.fixed = dict(
            in_=parts.dense(mixer, "in_proj", width, inner + channels + heads),
            out=parts.dense(mixer, "out_proj", inner, width),
            conv_weight=parts.weights(conv, "weight", channels * (memory + 1)),
            conv_bias=parts.weights(conv, "bias", channels),
            a_log=parts.weights(gate, "A_log", heads),
            dt_bias=parts.weights(gate, "dt_bias", heads),
            skip=parts.weights(mixer, "D", heads),
            norm=parts.norm(mixer, "norm", inner),
            heads=heads, head_dim=head_dim, groups=mixer.groups, size=state_size, kernel=memory + 1,
            eps=mixer.norm.eps, min_step=min_step, max_step=max_step,
        )  # fmt: skip

    def begin(self, layout: Layout, state: SSMState | None, in_place: bool) -> StateCall:
        before = state or [new_floats((layout.batch, *shape), zeroed=True) for shape in self.shapes]
        step = SteppedState(before, layout.batch, self.shapes, in_place)
        return StateCall(step.addresses("tail", "state"), lambda _: SSMState(*step.new))
