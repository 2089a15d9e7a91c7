"""The parts of a model that users write: a feature map, a forget gate, or a whole mixer. They run in torch."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from read_twice.configuration.base import RecurrentConfig
from read_twice.configuration.gated_ssm import GATED_SSM_TYPES
from read_twice.configuration.jrt import LAYER_TYPES, TAYLOR
from read_twice.configuration.registry import REGISTERED, require_part
from read_twice.kernels.spans import list_spans
from read_twice.runtime.block import Mixed, Shapes
from read_twice.runtime.layer_states import MixerState
from read_twice.runtime.layout import Layout
from read_twice.support.checks import require


class Part(nn.Module):
    """What the three have in common. Its weights start as its constructor leaves them."""

    role: ClassVar[str]  # the field of the config that names it
    registered_as: str


class FeatureMap(Part):
    """Takes the place of linear attention's Taylor features. `JRTConfig(feature_map=...)` names it.

    Attributes:
        features: the width of its output, and so the rows of each head's state. By default `feature_dim`.
    """

    role = "feature_map"

    def __init__(self, heads: int, feature_dim: int) -> None:
        """Each layer makes one, for its queries and its keys alike.

        Args:
            heads: of linear attention.
            feature_dim: the width of a head's query or key.
        """
        super().__init__()
        self.features = feature_dim

    def forward(self, x: Tensor) -> Tensor:
        """Returns [batch, length, heads, features]. Attention divides by a sum of products, so keep those positive.

        Args:
            x: [batch, length, heads, feature_dim]. Each token must be mapped by itself.
        """
        raise NotImplementedError


class Gate(Part):
    """Changes each token's forget gate, in Mamba-2 and gated delta layers. `GatedSSMConfig(gate=...)` names it."""

    role = "gate"

    def __init__(self, hidden_size: int, heads: int) -> None:
        """Each layer with forget gates makes one.

        Args:
            hidden_size: the width of the layer's input.
            heads: of the layer.
        """
        super().__init__()

    def forward(self, x: Tensor, log_gate: Tensor) -> Tensor:
        """Returns the logarithm of the share of its state that each head keeps at each token, which is at most 0.

        Args:
            x: the layer's input after its norm, [batch, length, hidden]. Each token must be treated by itself.
            log_gate: what the layer would use, [batch, length, heads], in float32.
        """
        raise NotImplementedError


class Mixer(Part):
    """A new kind of layer, which `layer_types` names. The model takes care of padding, packing and the cache.

    Attributes:
        state_shape: of one row's state, which starts as zeros.
    """

    role = "layer_types"
    state_shape: tuple[int, ...]

    def __init__(self, config: RecurrentConfig) -> None:
        """Each layer of this kind makes one.

        Args:
            config: the model's.
        """
        super().__init__()

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a causal output, shaped like `x`, and the state after the last token.

        Args:
            x: the layer's input after its norm, [batch, length, hidden]. A row is one document, without padding.
            state: the state before the first token, [batch, *state_shape], in float32.
        """
        raise NotImplementedError


def register(name: str, part: type[Part]) -> None:
    """Lets a config name a part of your own. A model that uses it is saved with its code.

    Args:
        name: what the config calls it. A later call with this name replaces the earlier one.
        part: a subclass of `FeatureMap`, `Gate` or `Mixer`.
    """
    is_part = isinstance(part, type) and issubclass(part, FeatureMap | Gate | Mixer)
    require(is_part, f"Register a subclass of FeatureMap, Gate or Mixer, not {part!r}.")
    is_free = isinstance(name, str) and name not in ("", TAYLOR, *LAYER_TYPES, *GATED_SSM_TYPES)
    require(is_free, f"{name!r} cannot name a part; choose a word that is not a built-in one's.")
    REGISTERED[name] = part


def new_part(name: str, role: str, *arguments: Any) -> Any:
    require_part(name, role)
    part = REGISTERED[name](*arguments)
    part.registered_as = name
    for module in part.modules():
        module._is_hf_initialized = True  # or the model would start its projections anew
    return part


def require_result(part: Part, what: str, found: Tensor, shape: tuple[int, ...]) -> None:
    if found.shape != shape:
        raise ValueError(f"{type(part).__name__} gave {what} of shape {tuple(found.shape)} instead of {tuple(shape)}.")


def changed_gate(gate: Gate, x: Tensor, log_gate: Tensor) -> Tensor:
    changed = gate(x, log_gate).float()
    require_result(gate, "gates", changed, log_gate.shape)
    if not torch.compiler.is_compiling() and bool((changed > 0).any()):
        raise ValueError(f"{type(gate).__name__} must return a logarithm of at most 0, as `logsigmoid` does.")
    return changed


def mapped_features(feature_map: FeatureMap, x: Tensor) -> Tensor:
    features = feature_map(x)
    if features.shape != (*x.shape[:3], feature_map.features):
        raise ValueError(
            f"{type(feature_map).__name__} gave features of shape {tuple(features.shape)} for {tuple(x.shape)}. Only "
            f"the last size may differ, and `self.features`, now {feature_map.features}, must be that size."
        )
    return features


class RegisteredMixer(nn.Module):
    """Runs a user's `Mixer` in a block. Where rows are padded or packed, it runs each document alone."""

    state_kind = "mixer"

    def __init__(self, config: RecurrentConfig, name: str) -> None:
        super().__init__()
        self.part = new_part(name, Mixer.role, config)
        require(hasattr(self.part, "state_shape"), f"{type(self.part).__name__} must set `self.state_shape`.")
        self.state_shapes: Shapes = [tuple(self.part.state_shape)]

    def forward(self, x: Tensor, layout: Layout, state: MixerState | None) -> Mixed:
        shape = (layout.sequences, *self.state_shapes[0])
        start = x.new_zeros(shape, dtype=torch.float32) if state is None else state.state.float()

        def run(part: Layout) -> "tuple[Tensor, MixerState]":
            if part.spans is None:
                output, end = self._read(x, start)
                return output, MixerState(end)
            output = torch.zeros_like(x)
            ends = list(start.split(1))
            for index, (row, first, length) in enumerate(list_spans(part.spans, *x.shape[:2])):
                if length:
                    place = slice(row, row + 1), slice(first, first + length)
                    output[place], ends[index] = self._read(x[place], ends[index])
            return output, MixerState(torch.cat(ends))

        output, after = run(layout)
        return Mixed(output, after, lambda part: run(part)[1])

    def _read(self, x: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
        output, end = self.part(x, start.clone())  # copies of a cache share `start`
        require_result(self.part, "an output", output, x.shape)
        require_result(self.part, "a state", end, start.shape)
        return output, end.float()
