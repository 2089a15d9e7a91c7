"""The one kind of block, of both models, and what its mixer returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from read_twice.configuration.base import RecurrentConfig
from read_twice.runtime.layer_states import LayerState, flatten_state, unflatten_state
from read_twice.runtime.layers import RMSNorm, SwiGLU
from read_twice.runtime.layout import Layout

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


class RecurrentBlock(GradientCheckpointingLayer):
    """One layer: x += mixer(norm(x)), and then x += mlp(norm(x)) if it has an MLP.

    A mixer maps (x, layout, state) to `Mixed`. It names its `state_kind` and `state_shapes`, and may have a
    `native_form`. `norm_name` is what the family's checkpoints call the first norm.
    """

    def __init__(self, config: RecurrentConfig, eps: float, mixer: Any, mlp: SwiGLU | None, norm_name: str) -> None:
        super().__init__()
        self.width = config.hidden_size
        self.residual_in_fp32 = config.residual_in_fp32
        self.state_kind: str = mixer.state_kind
        self.state_shapes: Shapes = mixer.state_shapes
        self.norm_name = norm_name
        self.has_mlp = mlp is not None

        self.add_module(norm_name, RMSNorm(config.hidden_size, eps))
        self.mixer = mixer
        if mlp is not None:
            self.post_attention_layernorm = RMSNorm(config.hidden_size, eps)
            self.mlp = mlp

    def advance(self, hidden: Tensor, layout: Layout, state: LayerState | None) -> Mixed:
        mixed, after, rewind = self.mixer(getattr(self, self.norm_name)(hidden), layout, state)
        hidden = (hidden.float() if self.residual_in_fp32 else hidden) + mixed
        if self.has_mlp:
            hidden = hidden + self.mlp(self.post_attention_layernorm(hidden))
        return Mixed(hidden, after, rewind)

    def run(self, hidden: Tensor, layout: Layout, state: LayerState | None) -> Mixed:
        """`advance` as a call of the module, so that hooks, sharding and checkpointing apply."""
        tensors = () if state is None else (tensor.to(hidden.device) for tensor in flatten_state(state))
        hidden, *after, rewind = self(hidden, layout, *tensors)
        return Mixed(hidden, unflatten_state(self.state_kind, after), rewind)

    def forward(self, hidden: Tensor, layout: Layout, *tensors: Tensor) -> tuple[Any, ...]:
        """Checkpointing passes gradients only through tensors that are arguments and results in their own right."""
        state = unflatten_state(self.state_kind, tensors) if tensors else None
        hidden, after, rewind = self.advance(hidden, layout, state)
        return hidden, *flatten_state(after), rewind if layout.is_recorded else None
