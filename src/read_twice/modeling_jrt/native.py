"""Describes the gated convolution and linear attention to csrc/layer.h, for decode steps."""

from typing import Any

from read_twice.kernels.extension import address
from read_twice.runtime.attention import CPU
from read_twice.runtime.layer_states import ConvState, LinearState
from read_twice.runtime.layers import ShortConv
from read_twice.runtime.layout import Layout
from read_twice.runtime.native_layers import NativeMixer, NativeParts, StateCall, SteppedState


class NativeConv(NativeMixer):
    kernel = "conv_layer"

    def __init__(self, mixer: Any, parts: NativeParts, width: int) -> None:
        ((memory, channels),) = self.shapes = mixer.state_shapes
        self.fixed = dict(
            in_=parts.dense(mixer, "in_proj", width, 2 * channels),
            out=parts.dense(mixer, "out_proj", channels, width),
            taps=parts.weights(parts.child(mixer, "conv", ShortConv), "weight", channels * (memory + 1)),
            kernel=memory + 1,
        )

    def begin(self, layout: Layout, state: ConvState, in_place: bool) -> StateCall:
        step = SteppedState(state, layout.batch, self.shapes, in_place)
        return StateCall(step.addresses("tail"), lambda _: ConvState(*step.new))


class NativeLinearAttention(NativeMixer):
    kernel = "linear_layer"

    def __init__(self, mixer: Any, parts: NativeParts, width: int) -> None:
        parts.require_absent(mixer.feature_map)
        self.shapes = mixer.state_shapes
        heads = mixer.heads
        keys = heads * mixer.feature_dim
        values = heads * self.shapes[0][2]
        self.log_decay = None if mixer.log_decay is None else mixer.log_decay.on(CPU)
        self.fixed = dict(
            q=parts.dense(mixer, "q_proj", width, keys),
            k=parts.dense(mixer, "k_proj", width, keys),
            v=parts.dense(mixer, "v_proj", width, values),
            decay=None if self.log_decay is None else parts.dense(mixer, "decay_proj", width, heads),
            out=parts.dense(mixer, "o_proj", values, width),
            log_decay=address(self.log_decay),
            heads=heads,
        )

    def begin(self, layout: Layout, state: LinearState, in_place: bool) -> StateCall:
        step = SteppedState(state, layout.batch, self.shapes, in_place)
        return StateCall({"state": step.addresses("sums", "norms")}, lambda _: LinearState(*step.new))
