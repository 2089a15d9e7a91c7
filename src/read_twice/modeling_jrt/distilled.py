"""The mixer of a distilled Transformer: its own attention on a window and sinks, beside a linear branch.

While the window and the sinks cover the input, it is exactly the teacher's layer. After that, a sink is scored as if it
lay just behind the window, so no distance is longer than the teacher has seen.

The branch maps each head's query and key, before rotation, to unit vectors, and runs prefix linear attention on them,
with a learned strength for each key. A quadratic kernel gives a matching token only a few percent of the weight, so its
output is mostly the mean value. The branch therefore keeps that mean too, subtracts it, and amplifies what is left,
under a gate. Its share of the output grows with the share of tokens that have left the window. The encoder has maps of
its own, and writes the prefix into the same state.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization as init

from read_twice.configuration.jrt import JRTConfig, LayerSettings
from read_twice.kernels.extension import described, new_floats
from read_twice.kernels.prefix_attention.op import absorb, attend, attend_grouped, empty_state
from read_twice.kernels.window_attention.op import SinkInputs, attend_window
from read_twice.runtime.attention import (
    Attention,
    Heads,
    NativeAttention,
    blank_window,
    joined_and_after,
    kept_after,
    rotate,
)
from read_twice.runtime.block import Mixed
from read_twice.runtime.layer_states import BranchState, HybridState, LinearState, Sinks, Window, linear_state_shapes
from read_twice.runtime.layers import project
from read_twice.runtime.layout import Layout
from read_twice.runtime.native_layers import Arguments, NativeParts, StateCall, SteppedState, require_state_shape

SHARPNESS = 32.0  # the kernel's argument for a perfect match; large, so that its square term dominates
MAX_GAIN = 32.0
GATE_OFFSET = 4.0  # gates start nearly shut


class Written(NamedTuple):
    """What tokens add to a branch's state, in float32."""

    keys: Tensor  # [batch, length, groups, feature_dim]
    strength: Tensor  # [batch, length, groups, 1]
    values: Tensor  # [batch, length, groups, width]


class Branched(NamedTuple):
    """A layer's output before its projection, the branch's state, and how to get that for a shortened layout."""

    output: Tensor
    state: BranchState
    rewind: Callable[[Layout], BranchState]


class PerHead(nn.Module):
    """A separate affine map for each head, in float32. It starts as the identity where it is square."""

    def __init__(self, heads: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(heads, inputs, outputs))
        self.bias = nn.Parameter(torch.empty(heads, outputs))

    def initialise(self) -> None:
        _, inputs, outputs = self.weight.shape
        if inputs == outputs:
            init.copy_(self.weight, torch.eye(inputs, device=self.weight.device))
        else:
            init.normal_(self.weight, std=inputs**-0.5)
        init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.float().flatten(0, 1).transpose(0, 1)
        output = torch.baddbmm(self.bias.float()[:, None], rows, self.weight.float())
        return output.transpose(0, 1).unflatten(0, x.shape[:2]).float()


class Writer(nn.Module):
    """Gives each token a unit key, a strength and a value. The encoder and the decoder each have one."""

    def __init__(self, config: JRTConfig, layer: LayerSettings) -> None:
        super().__init__()
        self.keys = PerHead(layer.key_value_heads, layer.head_dim, layer.feature_dim)
        self.values = PerHead(layer.key_value_heads, layer.head_dim, layer.head_dim)
        self.strength = nn.Linear(config.hidden_size, layer.key_value_heads)

    def forward(self, x: Tensor, k: Tensor, v: Tensor) -> Written:
        strength = 2 * project(self.strength, x).float().sigmoid()[..., None]
        return Written(F.normalize(self.keys(k), dim=-1, eps=1e-6) * strength, strength, self.values(v))


class LinearBranch(nn.Module):
    def __init__(self, config: JRTConfig, layer: LayerSettings) -> None:
        super().__init__()
        heads = config.num_attention_heads
        groups = layer.key_value_heads
        width = layer.head_dim
        self.feature_dim = layer.feature_dim
        self.per_group = heads // groups
        self.covered = layer.sliding_window + config.num_sink_tokens
        self.state_shapes = linear_state_shapes(groups, self.feature_dim, width) + linear_state_shapes(groups, 1, width)
        self.queries = PerHead(heads, width, self.feature_dim)
        self.decoder = Writer(config, layer)
        self.encoder = Writer(config, layer) if layer.use_encoder else None
        self.gates = nn.Linear(config.hidden_size, 2 * heads)
        self.evidence = PerHead(heads, 3, 2)
        self.readout = PerHead(heads, width, width)

    def query(self, q: Tensor) -> Tensor:
        return F.normalize(self.queries(q), dim=-1, eps=1e-6) * (SHARPNESS * self.feature_dim**0.5)

    def mix(
        self, x: Tensor, exact: Tensor, sink_share: Tensor, found: Tensor, mean: Tensor, positions: Tensor
    ) -> Tensor:
        """Adds to the softmax output in proportion to the share of the tokens that it no longer sees."""
        mean = mean.repeat_interleave(self.per_group, dim=2)
        recalled = self.readout(found - mean)
        sizes = (0.5 * (part.square().mean(-1) + 1e-6).log() for part in (recalled, exact))
        logits = project(self.gates, x).float().unflatten(-1, (-1, 2))
        logits = logits + self.evidence(torch.stack([sink_share, *sizes], dim=-1))
        forgotten = (1 - self.covered / (positions.to(x.device) + 1)).clamp(min=0)
        gain, blend = ((logits - GATE_OFFSET).sigmoid() * forgotten[..., None, None]).split(1, dim=-1)
        return exact + MAX_GAIN * gain * recalled + blend * (mean - exact)

    def _start(self, x: Tensor, k: Tensor, v: Tensor, layout: Layout) -> BranchState:
        groups, width = v.shape[2:]
        empty = BranchState(
            keyed=LinearState(*empty_state(layout.sequences, groups, self.feature_dim, width, x.device)),
            plain=LinearState(*empty_state(layout.sequences, groups, 1, width, x.device)),
        )
        if self.encoder is None or layout.prefix is None:
            return empty
        written = self.encoder(*(part[:, : layout.prefix_width] for part in (x, k, v)))
        return _absorb_written(written, empty, layout.prefix.to(x.device))

    def read(self, x: Tensor, k: Tensor, v: Tensor, layout: Layout) -> BranchState:
        """The state that `forward` leaves from a fresh start, without its outputs."""
        return _absorb_written(self.decoder(x, k, v), self._start(x, k, v, layout), layout.spans_on(x))

    def forward(
        self, heads: Heads, exact: Tensor, sink_share: Tensor, layout: Layout, state: BranchState | None
    ) -> Branched:
        """`exact` is the softmax output, and `sink_share` how much of it came from sinks."""
        start = state or self._start(heads.x, heads.k, heads.v, layout)
        spans = layout.spans_on(heads.x)
        keys, strength, values = written = self.decoder(heads.x, heads.k, heads.v)
        found, keyed = attend_grouped(self.query(heads.q), keys, values, start.keyed, spans)
        mean, plain = attend(torch.full_like(strength, SHARPNESS), strength, values, start.plain, spans)
        output = self.mix(heads.x, exact, sink_share, found, mean, layout.positions)

        def state_after(part: Layout) -> BranchState:
            return _absorb_written(written, start, part.spans_on(values))

        return Branched(output, BranchState(LinearState(*keyed), LinearState(*plain)), state_after)


def _absorb_written(written: Written, state: BranchState, spans: Tensor | None) -> BranchState:
    keyed = absorb(written.keys, written.values, state.keyed, spans)
    plain = absorb(written.strength, written.values, state.plain, spans)
    return BranchState(LinearState(*keyed), LinearState(*plain))


class Attended(NamedTuple):
    """Softmax attention's results, in float32.

    Attributes:
        output: [batch, length, heads, width], before the output projection.
        sink_share: [batch, length, heads], of the attention that went to sinks outside the window.
        state: the window and the sinks after the call. It has no branch.
        rewind: gives them for a shortened layout.
    """

    output: Tensor
    sink_share: Tensor
    state: HybridState
    rewind: Callable[[Layout], HybridState]


class HybridAttention(Attention):
    """Softmax attention over a window and a document's first tokens, to which any `LinearBranch` adds the rest."""

    def __init__(self, config: JRTConfig, layer: LayerSettings) -> None:
        super().__init__(config, config.attention_settings(layer))
        self.window = layer.sliding_window
        self.sinks = config.num_sink_tokens
        self.branch = LinearBranch(config, layer) if layer.use_linear_branch else None
        self.state_kind = "hybrid"
        self.state_shapes += [(self.sinks, layer.key_value_heads, layer.head_dim)] * 2
        self.state_shapes += self.branch.state_shapes if self.branch else []

    def exact(self, heads: Heads, layout: Layout, state: HybridState | None, window: int) -> Attended:
        """Softmax attention over `window` tokens and the sinks."""
        device = heads.x.device
        rotation = self.rotary.table(layout, device)
        # A sink is seen from no further than just behind the window, so no distance is new to the teacher's weights.
        sink_rotation = self.rotary.table(layout, device, limit=window + self.sinks - 1)
        as_stored = (part.to(self.window_dtype).float() for part in (rotate(heads.k, rotation), heads.v))
        new = Window(*as_stored)  # [batch, length, groups, width]
        before = state or _empty_hybrid_state(new, layout, window, self.sinks, self.window_dtype)

        joined, after = joined_and_after(before.window, new, layout)
        sinks = _fill_sinks(before.sinks, new, layout)
        documents = None if layout.documents is None else layout.documents.to(device)
        output, sink_share = attend_window(
            rotate(heads.q, rotation),
            joined.keys.float(),
            joined.values.float(),
            layout.positions.to(device),
            SinkInputs(rotate(heads.q, sink_rotation), sinks.keys, sinks.values, documents),
        )
        assert sink_share is not None

        def state_after(part: Layout) -> HybridState:
            return HybridState(kept_after(joined, part), _fill_sinks(before.sinks, new, part), None)

        return Attended(output, sink_share, HybridState(after, sinks, None), state_after)

    def forward(self, x: Tensor, layout: Layout, state: HybridState | None) -> Mixed:  # type: ignore[override]
        heads = self.heads(x)
        exact = self.exact(heads, layout, state, self.window)
        if self.branch is None:
            return Mixed(self._project_out(exact.output, heads), exact.state, exact.rewind)
        branch = self.branch(heads, exact.output, exact.sink_share, layout, None if state is None else state.branch)

        def state_after(part: Layout) -> HybridState:
            return exact.rewind(part)._replace(branch=branch.rewind(part))

        after = HybridState(exact.state.window, exact.state.sinks, branch.state)
        return Mixed(self._project_out(branch.output, heads), after, state_after)

    def _project_out(self, output: Tensor, heads: Heads) -> Tensor:
        return project(self.o_proj, output.flatten(2).to(heads.v.dtype))

    def native_form(self, parts: NativeParts, width: int) -> "NativeHybridAttention":
        return NativeHybridAttention(self, parts, width)


def _empty_hybrid_state(new: Window, layout: Layout, window: int, sinks: int, dtype: torch.dtype) -> HybridState:
    size = new.keys.shape[2:]
    no_sinks = Sinks(*(part.new_zeros(layout.sequences, sinks, *size) for part in new))
    return HybridState(blank_window(new.keys.device, layout.batch, (window - 1, *size), dtype), no_sinks, None)


def _fill_sinks(before: Sinks, new: Window, layout: Layout) -> Sinks:
    """`before`, with those of each document's first tokens that this call has read."""
    count = before.keys.shape[1]
    device = new.keys.device
    may_look = new.keys.is_cpu and not torch.compiler.is_compiling()
    if may_look and layout.fewest_read() >= count:
        return before
    rows, starts, sizes = layout.document_spans.to(device)[..., None].unbind(1)  # each [sequences, 1]
    offsets = torch.arange(count, device=device) - layout.past.to(device)[rows]  # [sequences, sinks], within this call
    is_read = ((offsets >= 0) & (offsets < sizes))[..., None, None]
    columns = (starts + offsets).clamp(0, layout.length - 1)
    keys = torch.where(is_read, new.keys[rows, columns], before.keys)
    return Sinks(keys, torch.where(is_read, new.values[rows, columns], before.values))


class NativeHybridAttention(NativeAttention):
    """`HybridAttention` for csrc/layer.h. With a branch it reads one token a row."""

    def __init__(self, mixer: HybridAttention, parts: NativeParts, width: int) -> None:
        super().__init__(mixer, parts, width)
        self.has_branch = mixer.branch is not None
        self.takes_prompts = not self.has_branch
        self.fixed["sinks"] = mixer.sinks
        if self.has_branch:
            self.fixed["branch"] = self._branch(parts.child(mixer, "branch", LinearBranch), parts, width)

    def _branch(self, branch: Any, parts: NativeParts, width: int) -> Arguments:
        _, groups, size = self.mixer.state_shapes[0]
        dim = branch.feature_dim
        writer = parts.child(branch, "decoder", Writer)

        def per_head(parent: Any, name: str, heads: int, inputs: int, outputs: int) -> Arguments:
            module = parts.child(parent, name, PerHead)
            weight = parts.weights(module, "weight", heads * inputs * outputs)
            return {"weight": weight, "bias": parts.weights(module, "bias", heads * outputs)}

        return dict(
            strength=parts.dense(writer, "strength", width, groups),
            gates=parts.dense(branch, "gates", width, 2 * self.mixer.query_heads),
            queries=per_head(branch, "queries", self.mixer.query_heads, size, dim),
            keys=per_head(writer, "keys", groups, size, dim),
            values=per_head(writer, "values", groups, size, size),
            evidence=per_head(branch, "evidence", self.mixer.query_heads, 3, 2),
            readout=per_head(branch, "readout", self.mixer.query_heads, size, size),
            dim=dim, covered=branch.covered, sharpness=SHARPNESS, max_gain=MAX_GAIN, gate_offset=GATE_OFFSET,
        )  # fmt: skip

    def begin(self, layout: Layout, state: Any, in_place: bool) -> StateCall:
        window = super().begin(layout, None if state is None else state.window, in_place)
        sinks = self._sinks(layout, state)
        arguments = window.arguments | described(sink_keys=sinks.keys, sink_values=sinks.values)
        if not in_place:
            arguments["sink_rotation"] = self.rotation_addresses(layout, limit=self.mixer.window + self.mixer.sinks - 1)
        branch = None
        if self.has_branch:
            sums = (*state.branch.keyed, *state.branch.plain)
            branch = SteppedState(sums, layout.batch, self.mixer.state_shapes[4:], in_place)
            arguments["keyed"] = branch.addresses("sums", "norms")
            arguments["plain"] = branch.addresses("sums", "norms", first=2)

        def state_after(tokens: int) -> HybridState:
            after = Window(*window.state_after(tokens))
            if branch is None:
                return HybridState(after, sinks, None)
            return HybridState(after, sinks, BranchState(LinearState(*branch.new[:2]), LinearState(*branch.new[2:])))

        return StateCall(arguments, state_after)

    def _sinks(self, layout: Layout, state: HybridState | None) -> Sinks:
        """The kernel writes to them while some row has read fewer tokens than there are sinks."""
        if state is None:
            return Sinks(*(new_floats((layout.batch, *self.mixer.state_shapes[2]), zeroed=True) for _ in range(2)))
        keys, values = state.sinks
        require_state_shape(keys, layout.batch, self.mixer.state_shapes[2])
        require_state_shape(values, layout.batch, self.mixer.state_shapes[2])
        if layout.fewest_read() >= self.mixer.sinks and keys.is_contiguous() and values.is_contiguous():
            return state.sinks
        return Sinks(*(part.clone(memory_format=torch.contiguous_format) for part in state.sinks))
