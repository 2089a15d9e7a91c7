"""Runs a whole layer as one native call, wherever that would skip nothing: no adapter, hook, offloading or gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from read_twice.core.block import Mixed, RecurrentBlock, Shapes
from read_twice.core.layers import RMSNorm, is_stock
from read_twice.core.layout import Layout
from read_twice.core.quantized_layers import QuantizedLinear
from read_twice.kernels.dispatch import Operator
from read_twice.kernels.layer_ops.native import NativeDense, UnreadableError, native_weights
from read_twice.kernels.layer_ops.op import is_plain_inference, runs_natively
from read_twice.kernels.quantized.format import Packing
from read_twice.kernels.quantized.op import integer_products_agree, quantized_dense
from read_twice.state.layers import LayerState

# From (hidden, layout, state) to the layer's result, or to None for a call that it leaves to the modules.
NativeLayer = Callable[[Tensor, Layout, Any], Mixed | None]


class CallQueue:
    """A step's native calls, which need only each other's addresses, and so can run after all have been prepared.

    Each call streams its weights through the processor's caches. Python between them would start cold every time.
    """

    def __init__(self) -> None:
        self.calls: list[tuple[Callable[..., None], tuple[Any, ...], object]] = []

    def add(self, kernel: Callable[..., None], arguments: tuple[Any, ...], memory: object) -> None:
        """`memory` holds whatever the arguments point to."""
        self.calls.append((kernel, arguments, memory))

    def flush(self) -> None:
        calls, self.calls = self.calls, []
        for kernel, arguments, _ in calls:
            kernel(*arguments)

    def as_residual(self, output: Tensor, dtype: torch.dtype) -> Tensor:
        """The float32 output of the last call, in `dtype`."""
        if dtype == torch.float32:
            return output
        self.flush()
        return output.to(dtype)


class NativeParts:
    """Describes one layer's modules to native code. Raises UnreadableError for any that must run as a module.

    It reads modules' own dictionaries, because `nn.Module.__getattr__` would cost more than all the checks.

    Attributes:
        queue: where the layer's calls go.
        held: the memory that the descriptions point to.
        float_types: those of the projections that are not quantised.
    """

    linear_class: type = nn.Linear

    def __init__(self, queue: CallQueue | None = None) -> None:
        self.queue = queue or CallQueue()
        self.held: list[Tensor] = []
        self.float_types: set[torch.dtype] = set()

    @staticmethod
    def child(parent: nn.Module, name: str, kind: type) -> Any:
        module: Any = parent._modules[name]
        if not is_stock(module, kind):
            raise UnreadableError(f"{name} has an adapter, a hook or another class.")
        return module

    def weights(self, module: nn.Module, name: str, size: int) -> tuple[int, int]:
        if name not in module._parameters:
            raise UnreadableError(f"{name} is computed, or held elsewhere.")
        described = native_weights(tensor := module._parameters[name], size)
        if tensor is not None:
            self.held.append(tensor.data)
        return described

    def norm(self, parent: nn.Module, name: str, size: int) -> tuple[int, int]:
        return self.weights(self.child(parent, name, RMSNorm), "weight", size)

    def dense(self, parent: nn.Module, name: str, inputs: int, outputs: int | None = None) -> NativeDense:
        is_quantized = type(parent._modules[name]) is QuantizedLinear and integer_products_agree()
        module = self.child(parent, name, QuantizedLinear if is_quantized else self.linear_class)
        outputs = outputs or module.out_features
        bias = self.weights(module, "bias", outputs)
        if is_quantized:
            self.held.append(stored := module._parameters["weight"].data)
            return quantized_dense(stored, module._parameters["bias"], Packing(module.packing.bits, inputs, outputs))
        weight = self.weights(module, "weight", inputs * outputs)
        self.float_types.add(self.held[-1].dtype)
        return weight, bias, inputs, outputs


class LayerRunner:
    """Takes a call through layers. No result may be read until `finish`."""

    def run(self, block: RecurrentBlock, hidden: Tensor, layout: Layout, state: LayerState | None) -> Mixed:
        return block.run(hidden, layout, state)

    def finish(self) -> None:
        pass


class NativeLayers(LayerRunner):
    """The native form of each layer, made when first needed. One `generate` call keeps it for all its steps."""

    def __init__(self, operators: Sequence[Operator]) -> None:
        """`operators` are those inside the layers, which must have passed their check on first use."""
        self.operators, self.is_checked, self.queue = operators, False, CallQueue()
        self.layers: dict[RecurrentBlock, NativeLayer | None] = {}
        self.hooks_made = RemovableHandle.next_id

    def serves(self, hidden: Tensor, layout: Layout) -> bool:
        """Whether this call may run natively at all."""
        if not (is_plain_inference() and runs_natively(hidden)) or layout.packed or layout.is_recorded:
            return False
        if not self.is_checked and any(each.choose(hidden.device)[0] != "cpu" for each in self.operators):
            return False
        self.is_checked = True
        if self.hooks_made != RemovableHandle.next_id:  # someone has added a hook since
            self.layers, self.hooks_made = {}, RemovableHandle.next_id
        return True

    def run(self, block: RecurrentBlock, hidden: Tensor, layout: Layout, state: LayerState | None) -> Mixed:
        if block not in self.layers:
            self.layers[block] = _native_form(block, NativeParts(self.queue))
        native = self.layers[block]
        mixed = native(hidden, layout, state) if native is not None and hidden.is_cpu else None
        if mixed is not None:
            return mixed
        self.queue.flush()
        return block.run(hidden, layout, state)

    def finish(self) -> None:
        self.queue.flush()


def _native_form(block: RecurrentBlock, parts: NativeParts) -> NativeLayer | None:
    if "native_form" not in vars(type(block)) or not is_stock(block, type(block)):  # a subclass may compute otherwise
        return None
    try:
        return block.native_form(parts)
    except UnreadableError:
        return None


def require_state_shape(tensor: Tensor, batch: int, shape: tuple[int, ...]) -> None:
    if not (tensor.is_cpu and tensor.dtype == torch.float32 and tensor.shape == (batch, *shape)):
        raise ValueError(f"A state of shape {tuple(tensor.shape)} on {tensor.device} does not fit this layer.")


class SteppedState:
    """A state's tensors, and new ones for native code to fill."""

    def __init__(self, tensors: Sequence[Tensor], batch: int, shapes: Shapes) -> None:
        for tensor, shape in zip(tensors, shapes, strict=True):
            require_state_shape(tensor, batch, shape)
        self.old = [tensor.contiguous() for tensor in tensors]
        self.new = [torch.empty_like(tensor) for tensor in self.old]

    @property
    def addresses(self) -> tuple[int, ...]:
        """Of the old tensors, and then of the new."""
        return tuple([tensor.data_ptr() for tensor in self.old + self.new])

    def addresses_of(self, *indices: int) -> tuple[int, ...]:
        return tuple([tensors[index].data_ptr() for tensors in (self.old, self.new) for index in indices])
