"""Describes the mixers with a forget gate to csrc/gated_mixers.h, which takes rows without padding."""

import math
from typing import Any

from read_twice.kernels.extension import address, new_floats
from read_twice.kernels.layer_ops.native import native_weights
from read_twice.runtime.attention import CPU
from read_twice.runtime.layer_states import SSMState
from read_twice.runtime.layers import ShortConv
from read_twice.runtime.layout import Layout
from read_twice.runtime.native_layers import NativeMixer, NativeParts, StateCall, SteppedState


class NativeGatedMixer(NativeMixer):
    """What both have: the convolution, the gate, the state, the norm of `norm_size` weights, and the way out."""

    takes_prompts = True

    def __init__(
        self, mixer: Any, gate: Any, parts: NativeParts, width: int, norm_size: int | None, norm_groups: int
    ) -> None:
        parts.require_absent(mixer.token_gate)
        conv = parts.child(mixer, "conv1d", ShortConv)
        self.shapes = mixer.state_shapes
        (memory, channels), (heads, state_size, head_dim) = self.shapes
        min_step, max_step = gate.time_step_limit or (0.0, math.inf)
        self.core = dict(
            out=parts.dense(mixer, "out_proj", heads * head_dim, width),
            conv_weight=parts.weights(conv, "weight", channels * (memory + 1)),
            conv_bias=parts.weights(conv, "bias", channels),
            a_log=parts.weights(gate, "A_log", heads),
            dt_bias=parts.weights(gate, "dt_bias", heads),
            norm=None if norm_size is None else parts.norm(mixer, "norm", norm_size, norm_groups),
            eps=0.0 if norm_size is None else mixer.norm.eps,
            heads=heads, head_dim=head_dim, groups=mixer.groups, size=state_size, kernel=memory + 1,
            min_step=min_step, max_step=max_step,
        )  # fmt: skip

    def begin(self, layout: Layout, state: SSMState | None, in_place: bool) -> StateCall:
        before = state or [new_floats((layout.batch, *shape), zeroed=True) for shape in self.shapes]
        step = SteppedState(before, layout.batch, self.shapes, in_place)
        return StateCall({"core": self.core | step.addresses("tail", "state")}, lambda _: SSMState(*step.new))


class NativeSSMMixer(NativeGatedMixer):
    kernel = "ssm_layer"

    def __init__(self, mixer: Any, gate: Any, parts: NativeParts, width: int) -> None:
        inner = mixer.projected_parts[0]
        super().__init__(mixer, gate, parts, width, None if mixer.gated_norm == "none" else inner, mixer.groups)
        self.multipliers = None if mixer.multipliers is None else mixer.multipliers.on(CPU)
        self.fixed = dict(
            in_=parts.dense(mixer, "in_proj", width, sum(mixer.projected_parts)),
            skip=parts.weights(mixer, "D", mixer.heads),
            multipliers=address(self.multipliers),
            norms_first=mixer.gated_norm == "before_gate",
        )


class NativeDeltaMixer(NativeGatedMixer):
    kernel = "delta_layer"

    def __init__(self, mixer: Any, gate: Any, parts: NativeParts, width: int) -> None:
        (_, channels), (heads, state_size, head_dim) = mixer.state_shapes
        super().__init__(mixer, gate, parts, width, head_dim, 1)
        self.unit_scales = mixer.unit_scales.on(CPU)
        self.fixed = dict(
            qkv=parts.dense(mixer, "in_proj_qkv", width, channels),
            z=parts.dense(mixer, "in_proj_z", width, heads * head_dim),
            b=parts.dense(mixer, "in_proj_b", width, heads),
            a=parts.dense(mixer, "in_proj_a", width, heads),
            unit_scales=native_weights(self.unit_scales, 2 * mixer.groups * state_size),
            unit_eps=mixer.unit_eps,
        )
