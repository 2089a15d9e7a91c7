"""Describes each JRT mixer and its state to csrc/jrt_layer.h."""

from typing import Any

import torch

from read_twice.core.layers import ShortConv
from read_twice.core.layout import Layout
from read_twice.core.native_layers import Arguments, NativeParts, StateCall, SteppedState, require_state_shape
from read_twice.kernels.extension import address, described, new_floats
from read_twice.modeling_jrt.branch import GATE_OFFSET, MAX_GAIN, SHARPNESS, LinearBranch, PerHead, Writer
from read_twice.modeling_jrt.hybrid import HybridAttention
from read_twice.modeling_jrt.window import blank_window, grown
from read_twice.state.layers import BranchState, ConvState, HybridState, LayerState, LinearState, Sinks, Window
from read_twice.state.windows import GrowingWindow

CPU = torch.device("cpu")


class NativeConv:
    kernel, takes_prompts, rates = "conv_layer", False, ()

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


class NativeLinearAttention:
    kernel, takes_prompts, rates = "linear_layer", False, ()

    def __init__(self, mixer: Any, parts: NativeParts, width: int) -> None:
        self.shapes, heads = mixer.state_shapes, mixer.heads
        keys, values = heads * mixer.feature_dim, heads * self.shapes[0][2]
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


class NativeWindow:
    """For `SlidingAttention`, and for `HybridAttention` with or without its branch."""

    kernel = "window_layer"

    def __init__(self, mixer: Any, parts: NativeParts, width: int) -> None:
        self.shapes, self.rotary, self.is_hybrid = mixer.state_shapes, mixer.rotary, type(mixer) is HybridAttention
        self.memory, groups, size = self.shapes[0]
        self.heads, self.sinks = mixer.query_heads, self.shapes[2][0] if self.is_hybrid else 0
        has_norms, self.has_branch = self.is_hybrid and mixer.use_qk_norm, len(self.shapes) > 4
        self.takes_prompts, self.rates = not self.has_branch, self.rotary.rates.values
        self.dtype = mixer.window_dtype if self.is_hybrid else torch.float32
        self.fixed = dict(
            q=parts.dense(mixer, "q_proj", width, self.heads * size),
            k=parts.dense(mixer, "k_proj", width, groups * size),
            v=parts.dense(mixer, "v_proj", width, groups * size),
            out=parts.dense(mixer, "o_proj", self.heads * size, width),
            q_norm=parts.norm(mixer, "q_norm", size) if has_norms else None,
            k_norm=parts.norm(mixer, "k_norm", size) if has_norms else None,
            branch=self._branch(parts.child(mixer, "branch", LinearBranch), parts, width) if self.has_branch else None,
            width=size, turned=2 * len(self.rotary.rates.values), memory=self.memory, sinks=self.sinks,
            eps=mixer.q_norm.eps if has_norms else 0.0, is_narrow=self.dtype == torch.bfloat16,
        )  # fmt: skip

    def _branch(self, branch: Any, parts: NativeParts, width: int) -> Arguments:
        (_, groups, size), dim, writer = self.shapes[0], branch.feature_dim, parts.child(branch, "decoder", Writer)

        def per_head(parent: Any, name: str, heads: int, inputs: int, outputs: int) -> Arguments:
            module = parts.child(parent, name, PerHead)
            weight = parts.weights(module, "weight", heads * inputs * outputs)
            return {"weight": weight, "bias": parts.weights(module, "bias", heads * outputs)}

        return dict(
            strength=parts.dense(writer, "strength", width, groups),
            gates=parts.dense(branch, "gates", width, 2 * self.heads),
            queries=per_head(branch, "queries", self.heads, size, dim),
            keys=per_head(writer, "keys", groups, size, dim),
            values=per_head(writer, "values", groups, size, size),
            evidence=per_head(branch, "evidence", self.heads, 3, 2),
            readout=per_head(branch, "readout", self.heads, size, size),
            dim=dim, covered=branch.covered, sharpness=SHARPNESS, max_gain=MAX_GAIN, gate_offset=GATE_OFFSET,
        )  # fmt: skip

    def begin(self, layout: Layout, state: Any, in_place: bool) -> StateCall:
        window = GrowingWindow(self._window(layout, state), layout.length)
        sinks = self._sinks(layout, state) if self.is_hybrid else None
        branch = None
        if self.has_branch:
            branch = SteppedState((*state.branch.keyed, *state.branch.plain), layout.batch, self.shapes[4:], in_place)
        keys, values = window.before if self.memory else window.joined()  # an empty one has no address
        sink_keys, sink_values = sinks or (None, None)
        rotation, sink_rotation = (None, None) if in_place else self._rotations(layout)  # a decoder makes its own
        noted_q, noted_k = self._noted(layout)
        arguments = dict(
            described(keys=keys, values=values, sink_keys=sink_keys, sink_values=sink_values),
            rotation=rotation, sink_rotation=sink_rotation,
            positions=layout.positions.data_ptr(), lengths=address(layout.lengths), noted_q=noted_q, noted_k=noted_k,
            keyed=branch and branch.addresses("sums", "norms"),
            plain=branch and branch.addresses("sums", "norms", first=2),
        )  # fmt: skip

        def state_after(tokens: int) -> LayerState:
            after = window.after(tokens) if in_place else grown(window, layout)
            if sinks is None:
                return after
            if branch is None:
                return HybridState(after, sinks, None)
            return HybridState(after, sinks, BranchState(LinearState(*branch.new[:2]), LinearState(*branch.new[2:])))

        return StateCall(arguments, state_after)

    def _rotations(self, layout: Layout) -> tuple[tuple[int, int], ...]:
        """For the window and for the sinks. The layout holds the tables."""
        limit = self.memory + self.sinks if self.sinks else None
        if limit not in layout.rotation_addresses:
            tables = self.rotary.table(layout, CPU), self.rotary.table(layout, CPU, limit)
            layout.rotation_addresses[limit] = tuple((cos.data_ptr(), sin.data_ptr()) for cos, sin in tables)
        return layout.rotation_addresses[limit]

    def _window(self, layout: Layout, state: Any) -> Window:
        if state is None:
            return blank_window(CPU, layout.batch, self.shapes[0], self.dtype)
        window: Window = state.window if self.is_hybrid else state
        require_state_shape(window.keys, layout.batch, self.shapes[0], self.dtype)
        require_state_shape(window.values, layout.batch, self.shapes[0], self.dtype)
        return window

    def _sinks(self, layout: Layout, state: HybridState | None) -> Sinks:
        """The kernel writes to them while some row has read fewer tokens than there are sinks."""
        if state is None:
            return Sinks(*(new_floats((layout.batch, *self.shapes[2]), zeroed=True) for _ in range(2)))
        keys, values = state.sinks
        require_state_shape(keys, layout.batch, self.shapes[2])
        require_state_shape(values, layout.batch, self.shapes[2])
        if layout.fewest_read() >= self.sinks and keys.is_contiguous() and values.is_contiguous():
            return state.sinks
        return Sinks(*(part.clone(memory_format=torch.contiguous_format) for part in state.sinks))

    def _noted(self, layout: Layout) -> tuple[int, int]:
        if layout.noted_heads is None:
            return 0, 0
        _, groups, size = self.shapes[0]
        q, k = (new_floats((layout.batch, layout.length, heads, size)) for heads in (self.heads, groups))
        layout.noted_heads.append((q, k))
        return q.data_ptr(), k.data_ptr()
