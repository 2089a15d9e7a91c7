"""The state of each kind of layer. Every tensor has the batch first, and is never written to.

All are float32, except the keys and values of a model that has `config.window_dtype`.

States are flattened to plain tensors in two places only: around a block, because gradient checkpointing follows no
containers, and in a file.
"""

from collections.abc import Sequence
from typing import NamedTuple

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
    """Linear attention's running totals over the features of its keys."""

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
    """A Mamba-2 layer."""

    tail: Tensor  # [batch, kernel - 1, channels]
    matrix: Tensor  # [batch, heads, state size, width]


ANY_LENGTH = -1  # in the shape of a state that grows
LayerState = ConvState | Window | KeyValues | LinearState | HybridState | SSMState

# Saved states use these names.
STATE_KINDS: dict[str, type[LayerState]] = {
    "conv": ConvState,
    "window": Window,
    "full": KeyValues,
    "linear": LinearState,
    "hybrid": HybridState,
    "ssm": SSMState,
}


def linear_state_shapes(heads: int, feature_dim: int, width: int) -> list[tuple[int, ...]]:
    """The shapes of a `LinearState` without the batch."""
    features = feature_count(feature_dim)
    return [(heads, features, width), (heads, features)]


def kind_of(state: LayerState) -> str:
    return next(name for name, kind in STATE_KINDS.items() if isinstance(state, kind))


def flatten_state(state: LayerState) -> tuple[Tensor, ...]:
    if not isinstance(state, HybridState):
        return tuple(state)
    branch = () if state.branch is None else (*state.branch.keyed, *state.branch.plain)
    return *state.window, *state.sinks, *branch


def unflatten_state(kind: str, tensors: Sequence[Tensor]) -> LayerState:
    if kind != "hybrid":
        return STATE_KINDS[kind](*tensors)  # type: ignore[arg-type]
    window, sinks, rest = Window(*tensors[:2]), Sinks(*tensors[2:4]), tensors[4:]
    branch = BranchState(LinearState(*rest[:2]), LinearState(*rest[2:])) if rest else None
    return HybridState(window, sinks, branch)
