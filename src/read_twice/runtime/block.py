"""The one kind of block, of both models, and what its mixer returns."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from read_twice.configuration.base import RecurrentConfig
from read_twice.runtime.hooks import hooks_in_callers_columns
from read_twice.runtime.layer_states import LayerState, NoState, ParallelState, flatten_state, unflatten_state
from read_twice.runtime.layers import RMSNorm, multiplied
from read_twice.runtime.layout import Layout
from read_twice.support.checks import require

Rewind = Callable[[Layout], LayerState]
Shapes = list[tuple[int, ...]]  # of a flattened state's tensors, without the batch


class Mixed(NamedTuple):
    """A mixer maps (x, layout, state) to this. A state of None is a fresh start.

    Attributes:
        output: [batch, length, hidden].
        state: the state after all the call's tokens.
        rewind: gives the state after fewer of them, from `layout.shortened`.
    """

    output: Tensor
    state: LayerState
    rewind: Rewind | None


class MixerPlace(NamedTuple):
    """A mixer's name in its block, and what multiplies its input and its output there."""

    name: str
    input_multiplier: float = 1.0
    output_multiplier: float = 1.0


class BlockNames(NamedTuple):
    """What a model's checkpoints and adapters call a block's other modules."""

    norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"


class RecurrentBlock(GradientCheckpointingLayer):
    """One layer: x += mixer(norm(x)), and then x += mlp(norm(x)). It may lack either part.

    A mixer maps (x, layout, state) to `Mixed`. It names its `state_kind` and `state_shapes`, and may have a
    `native_form`. A block may also have two, a recurrent one and then attention, whose outputs are added.
    """

    def __init__(
        self,
        config: RecurrentConfig,
        new_norm: Callable[[], RMSNorm],
        mixers: Sequence[tuple[MixerPlace, Any]],
        mlp: nn.Module | None,
        names: BlockNames,
    ) -> None:
        super().__init__()
        self.width = config.hidden_size
        self.residual_in_fp32 = config.residual_in_fp32
        self.places = [place for place, _ in mixers]
        self.names = names
        self.has_mlp = mlp is not None
        self.state_shapes: Shapes = [shape for _, mixer in mixers for shape in mixer.state_shapes]
        self.state_kind: str = mixers[0][1].state_kind if len(mixers) == 1 else "parallel" if mixers else "none"

        modules = [(names.norm, new_norm()), *((place.name, mixer) for place, mixer in mixers)] if mixers else []
        modules += [] if mlp is None else [(names.mlp_norm, new_norm()), (names.mlp, mlp)]
        for name, module in modules:
            require(not hasattr(self, name), f"A layer would have two parts named {name}; change `module_names`.")
            self.add_module(name, module)

    @property
    def mixers(self) -> list[Any]:
        return [getattr(self, place.name) for place in self.places]

    def advance(self, hidden: Tensor, layout: Layout, state: LayerState | None) -> Mixed:
        residual = hidden.float() if self.residual_in_fp32 else hidden
        parts: list[Mixed] = []
        if self.places:
            normed = getattr(self, self.names.norm)(hidden)
            states = state if isinstance(state, ParallelState) else [state] * len(self.places)
            for place, mixer, own in zip(self.places, self.mixers, states, strict=True):
                parts.append(mixer(multiplied(normed, place.input_multiplier), layout, own))
                residual = residual + multiplied(parts[-1].output, place.output_multiplier)
        if self.has_mlp:
            residual = residual + getattr(self, self.names.mlp)(getattr(self, self.names.mlp_norm)(residual))
        rewinds: list[Any] = [part.rewind for part in parts]
        after = _joined_state([part.state for part in parts])
        return Mixed(residual, after, lambda shorter: _joined_state([rewind(shorter) for rewind in rewinds]))

    def run(self, hidden: Tensor, layout: Layout, state: LayerState | None) -> Mixed:
        """`advance` as a call of the module, so that hooks, sharding and checkpointing apply."""
        tensors = () if state is None else (tensor.to(hidden.device) for tensor in flatten_state(state))
        with hooks_in_callers_columns(self, layout):
            hidden, *after, rewind = self(hidden, layout, *tensors)
        return Mixed(hidden, unflatten_state(self.state_kind, after), rewind)

    def forward(self, hidden: Tensor, layout: Layout, *tensors: Tensor) -> tuple[Any, ...]:
        """Checkpointing passes gradients only through tensors that are arguments and results in their own right."""
        state = unflatten_state(self.state_kind, tensors) if tensors else None
        with hooks_in_callers_columns(self, layout):  # again, since checkpointing repeats only this method
            hidden, after, rewind = self.advance(hidden, layout, state)
        return hidden, *flatten_state(after), rewind if layout.is_recorded else None


def _joined_state(states: Sequence[Any]) -> LayerState:
    """A block's state, from those of its mixers."""
    if len(states) == 1:
        return states[0]
    return ParallelState(*states) if states else NoState()
