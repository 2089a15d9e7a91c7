"""The state of each kind of layer. Every tensor has the batch first, and no state is ever written to.

A window is a view into a longer buffer, and new tokens go just past its end, where no view can see them yet. The right
to write there is a note on the keys, which the first call to continue the window takes. Any other copy of the state
finds no note, and moves to a buffer of its own. So copies, rolled-back states and other threads keep what they had.

All are float32, except the keys and values of a model that has `config.window_dtype`.

States are flattened to plain tensors in two places only: around a block, because gradient checkpointing follows no
containers, and in a file.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from read_twice.kernels.prefix_attention.features import feature_count


class ConvState(NamedTuple):
    """A short convolution's last inputs."""

    tail: Tensor  # [batch, kernel - 1, channels]


class Window(NamedTuple):
    """The tokens that the next query can still see, oldest first. Zeros stand before a document's start."""

    keys: Tensor  # [batch, window - 1, key-value heads, width], rotated
    values: Tensor  # likewise


class KeyValues(NamedTuple):
    """All the tokens read, oldest first. Rows end together, so a shorter one has unused slots at its start."""

    keys: Tensor  # [batch, tokens, key-value heads, width], rotated
    values: Tensor  # likewise


class Sinks(NamedTuple):
    """A document's first tokens, which stay visible after they have left the window."""

    keys: Tensor  # [batch, sinks, key-value heads, width], rotated
    values: Tensor  # likewise


class LinearState(NamedTuple):
    """Linear attention's running totals over the features of its keys.

    Taylor's features are the upper triangle of the outer product of [1, k], row by row: 153 for `feature_dim` 16.
    """

    sums: Tensor  # [batch, heads, features, width]
    norms: Tensor  # [batch, heads, features]


class BranchState(NamedTuple):
    """A hybrid layer's linear branch: values under their keys, and under no key, which gives their mean."""

    keyed: LinearState
    plain: LinearState


class HybridState(NamedTuple):
    window: Window
    sinks: Sinks
    branch: BranchState | None


class SSMState(NamedTuple):
    """A Mamba-2 or gated delta layer."""

    tail: Tensor  # [batch, kernel - 1, channels]
    matrix: Tensor  # [batch, heads, state size, width]


class ParallelState(NamedTuple):
    """A layer with both kinds of mixer."""

    recurrent: SSMState
    attention: KeyValues


class MixerState(NamedTuple):
    """A layer of a kind that the user registered."""

    state: Tensor  # [batch, *state_shape]


class NoState(NamedTuple):
    """A layer that is only an MLP."""


ANY_LENGTH = -1  # in the shape of a state that grows
LayerState = (
    ConvState | Window | KeyValues | LinearState | HybridState | SSMState | ParallelState | MixerState | NoState
)

# Saved states use these names.
STATE_KINDS: dict[str, type[LayerState]] = {
    "conv": ConvState,
    "window": Window,
    "full": KeyValues,
    "linear": LinearState,
    "hybrid": HybridState,
    "ssm": SSMState,
    "parallel": ParallelState,
    "mixer": MixerState,
    "none": NoState,
}


def linear_state_shapes(heads: int, feature_dim: int, width: int) -> list[tuple[int, ...]]:
    """The shapes of a `LinearState` without the batch."""
    features = feature_count(feature_dim)
    return [(heads, features, width), (heads, features)]


def kind_of(state: LayerState) -> str:
    return next(name for name, kind in STATE_KINDS.items() if isinstance(state, kind))


def key_values_of(state: LayerState) -> KeyValues | None:
    """The part of a state that grows, if it has one."""
    if isinstance(state, ParallelState):
        return state.attention
    return state if isinstance(state, KeyValues) else None


def with_key_values(state: LayerState, change: Callable[[KeyValues], KeyValues]) -> LayerState:
    """The state with that part changed."""
    if isinstance(state, ParallelState):
        return state._replace(attention=change(state.attention))
    return change(state) if isinstance(state, KeyValues) else state


def flatten_state(state: LayerState) -> tuple[Tensor, ...]:
    if isinstance(state, ParallelState):
        return *state.recurrent, *state.attention
    if not isinstance(state, HybridState):
        return tuple(state)
    branch = () if state.branch is None else (*state.branch.keyed, *state.branch.plain)
    return *state.window, *state.sinks, *branch


def unflatten_state(kind: str, tensors: Sequence[Tensor]) -> LayerState:
    if kind == "parallel":
        return ParallelState(SSMState(*tensors[:2]), KeyValues(*tensors[2:]))
    if kind != "hybrid":
        return STATE_KINDS[kind](*tensors)  # type: ignore[arg-type]
    window = Window(*tensors[:2])
    sinks = Sinks(*tensors[2:4])
    rest = tensors[4:]
    branch = BranchState(LinearState(*rest[:2]), LinearState(*rest[2:])) if rest else None
    return HybridState(window, sinks, branch)


ROOM = "_read_twice_room"  # tokens free after the window
SPARE_SHARE = 4  # a new buffer has a quarter of the window to spare
LARGEST_BUFFER = 3  # times the window; a state does not hold on to a longer call's


class GrowingWindow:
    """A layer's keys and values with room after them for one call's tokens, which the caller must then write.

    Attributes:
        before: the keys and values as they were, in their buffer.
        keeps_all: whether they are full attention's, from which no token ever leaves.
    """

    def __init__(self, state: Window | KeyValues, length: int) -> None:
        room = state.keys.__dict__.pop(ROOM, 0)
        is_locked = state.keys.is_inference() and not torch.is_inference_mode_enabled()
        self.keeps_all = isinstance(state, KeyValues)
        self.before = Window(*state)
        if room < length or is_locked:
            kept = state.keys.shape[1] + (length if self.keeps_all else 0)
            room = length + max(1, kept // SPARE_SHARE)
            self.before = Window(*(_in_new_buffer(part, room) for part in state))
        self.length = length
        self.room = room

    def joined(self) -> Window:
        """The earlier tokens, then the call's."""
        return self._view(0, self.length)

    def after(self, tokens: int) -> Window | KeyValues:
        """The state once every row has read this many of the call's tokens."""
        state = KeyValues(*self._view(0, tokens)) if self.keeps_all else self._view(tokens, 0)
        keys = state.keys
        holds_a_large_buffer = keys.untyped_storage().nbytes() > LARGEST_BUFFER * keys.nbytes
        if not self.keeps_all and (self.length > 1 or not keys.numel()) and holds_a_large_buffer:
            return Window(keys.clone(), state.values.clone())
        keys.__dict__[ROOM] = self.room - tokens
        return state

    def _view(self, later: int, longer: int) -> Window:
        """Another view of the buffers, which starts `later` and is `longer`, both in tokens."""
        keys, values = self.before
        batch, memory, groups, width = keys.shape
        strides = keys.stride()
        place = (batch, memory + longer, groups, width), strides, keys.storage_offset() + later * strides[1]
        return Window(keys.as_strided(*place), values.as_strided(*place))


def _in_new_buffer(part: Tensor, room: int) -> Tensor:
    batch, memory, *rest = part.shape
    return part.new_empty(batch, memory + room, *rest)[:, :memory].copy_(part)


def alone_in_memory(tensor: Tensor) -> Tensor:
    """The tensor without the rest of its buffer, which pickling would store too."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
