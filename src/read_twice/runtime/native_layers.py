"""Runs a whole layer as one native call, wherever that skips nothing: no edit, adapter, hook, offload or gradient."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from read_twice.kernels.dispatch import Operator, warn_once
from read_twice.kernels.extension import load, packed
from read_twice.kernels.layer_ops.native import MAX_NATIVE_ROWS, NativeDense, UnreadableError, native_weights
from read_twice.kernels.layer_ops.op import is_plain_inference, runs_natively, torch_is_quick
from read_twice.kernels.mirror import Survey, survey
from read_twice.kernels.quantized.format import Packing
from read_twice.kernels.quantized.op import integer_products_agree, quantized_dense
from read_twice.runtime.block import Mixed, RecurrentBlock, Shapes
from read_twice.runtime.layer_states import LayerState, NoState, ParallelState
from read_twice.runtime.layers import FusedSwiGLU, RMSNorm, SquaredReLU, SwiGLU, is_stock
from read_twice.runtime.layout import Layout
from read_twice.runtime.quantization import QuantizedLinear
from read_twice.support.authorship import is_users_code

Arguments = dict[str, Any]  # of a native kernel, by the names of its fields


def say_why_slower(reason: str) -> None:
    warn_once(f"The model runs in Python, which is slower than its native steps, because {reason}.")


def is_mirrored(module: nn.Module, kind: type, surveyed: Survey, methods: tuple[str, ...] = ()) -> bool:
    """Whether calling the module runs only what native code was written for. It says so if the user's code is why not.

    `surveyed` is the survey of `kind`. With `methods`, the module may be of a subclass, and only those count.
    """
    own = type(module)
    is_replaced = own is not kind and (not methods or any(getattr(own, n) is not getattr(kind, n) for n in methods))
    assigned = None if module.__dict__.keys().isdisjoint(surveyed.methods) else _assigned(module, surveyed.methods)
    if not (is_replaced or assigned or surveyed.edit):
        return is_stock(module, own)
    if is_replaced and is_users_code(own):
        say_why_slower(f"it uses {own.__name__}")
    elif surveyed.edit is not None:
        say_why_slower(f"{surveyed.edit} has changed")
    elif assigned and is_users_code(getattr(value := module.__dict__[assigned], "__func__", value)):
        say_why_slower(f"{kind.__name__}.{assigned} was assigned")
    return False


def _assigned(module: nn.Module, methods: Sequence[str]) -> str:
    return next(name for name in methods if name in module.__dict__)


class CallQueue:
    """A step's native calls, which need only each other's addresses, and so can run after all have been prepared.

    Each call streams its weights through the processor's caches. Python between them would start cold every time.
    """

    def __init__(self) -> None:
        self.calls: list[tuple[Callable[..., None], Arguments, object]] = []

    def add(self, kernel: Callable[..., None], arguments: Arguments, memory: object) -> None:
        """`memory` holds whatever the arguments point to."""
        self.calls.append((kernel, arguments, memory))

    def flush(self) -> None:
        calls = self.calls
        self.calls = []
        for kernel, arguments, _ in calls:
            kernel(**arguments)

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

    def __init__(self, queue: CallQueue | None = None, surveys: dict[type, Survey] | None = None) -> None:
        """The layers of one call share `surveys`, so that each class is looked at once."""
        self.surveys = {} if surveys is None else surveys
        self.queue = queue or CallQueue()
        self.held: list[Tensor] = []
        self.float_types: set[torch.dtype] = set()

    def mirrors(self, module: nn.Module, kind: type) -> bool:
        if kind not in self.surveys:
            self.surveys[kind] = survey(kind)
        return is_mirrored(module, kind, self.surveys[kind])

    def child(self, parent: nn.Module, name: str, kind: type) -> Any:
        module: Any = parent._modules[name]
        if not self.mirrors(module, kind):
            raise UnreadableError(f"{name} has an adapter, a hook or other code.")
        return module

    @staticmethod
    def require_absent(part: nn.Module | None) -> None:
        """For a part that the user may have added."""
        if part is not None:
            say_why_slower(f"it uses {type(part).__name__}")
            raise UnreadableError("A part of the user's has no native form.")

    def weights(self, module: nn.Module, name: str, size: int) -> tuple[int, int]:
        if name not in module._parameters:
            raise UnreadableError(f"{name} is computed, or held elsewhere.")
        described = native_weights(tensor := module._parameters[name], size)
        if tensor is not None:
            self.held.append(tensor.data)
        return described

    def norm(
        self, parent: nn.Module, name: str, size: int, groups: int = 1, like: str | None = None
    ) -> tuple[int, int]:
        """Native code gives it `groups`, and the epsilon of the norm that `like` names."""
        module = self.child(parent, name, RMSNorm)
        if module.groups != groups or module.eps != getattr(parent._modules[like or name], "eps", None):
            say_why_slower(f"the settings of {name} have changed")
            raise UnreadableError(f"{name} has other settings.")
        stored = self.weights(module, "weight", size)
        if not module.is_zero_centered:
            return stored
        self.held.append(1 + self.held[-1].float())
        return native_weights(self.held[-1], size)

    def dense(self, parent: nn.Module, name: str, inputs: int, outputs: int | None = None) -> NativeDense:
        is_quantized = type(parent._modules[name]) is QuantizedLinear and integer_products_agree()
        module = self.child(parent, name, QuantizedLinear if is_quantized else nn.Linear)
        outputs = outputs or module.out_features
        bias = self.weights(module, "bias", outputs)
        if is_quantized:
            self.held.append(stored := module._parameters["weight"].data)
            return quantized_dense(stored, module._parameters["bias"], Packing(module.packing.bits, inputs, outputs))
        weight = self.weights(module, "weight", inputs * outputs)
        self.float_types.add(self.held[-1].dtype)
        return weight, bias, inputs, outputs


class StateCall(NamedTuple):
    """The arguments that describe a layer's state, and what gives that state after some tokens.

    The latter holds on to the arguments' memory.
    """

    arguments: Arguments
    state_after: Callable[[int], LayerState]


class NativeMixer:
    """Describes a mixer's weights and state to csrc/layer.h. A mixer's `native_form` makes one.

    Attributes:
        kernel: the name of the native function for a block with this mixer.
        fixed: the arguments that describe its weights.
        takes_prompts: whether it reads several tokens a row, and from a fresh start.
        takes_padding: whether rows may then differ in length.
        rates: those of its rotary positions, if it has any.
    """

    kernel: str
    fixed: Arguments
    takes_prompts = False
    takes_padding = False
    rates: Sequence[float] = ()

    def begin(self, layout: Layout, state: Any, in_place: bool) -> StateCall:
        """Describes the state. `in_place` gives a copy, which many calls advance by up to `layout.length` in all."""
        raise NotImplementedError


class NativeNoMixer(NativeMixer):
    """Stands in for the mixer of a block that is only an MLP."""

    kernel = "mlp_layer"
    takes_prompts = True
    takes_padding = True

    def __init__(self) -> None:
        self.fixed = {}

    def begin(self, layout: Layout, state: Any, in_place: bool) -> StateCall:
        return StateCall({}, lambda _: NoState())


class NativeParallel(NativeMixer):
    """A block's Mamba-2 mixer and its attention, whose outputs are added."""

    kernel = "parallel_layer"
    takes_prompts = True

    def __init__(self, block: RecurrentBlock, recurrent: NativeMixer, attention: NativeMixer) -> None:
        self.recurrent = recurrent
        self.attention = attention
        self.rates = attention.rates
        multipliers = [(place.input_multiplier, place.output_multiplier) for place in block.places]
        self.fixed = dict(of_recurrent=multipliers[0], of_attention=multipliers[1])

    def begin(self, layout: Layout, state: ParallelState | None, in_place: bool) -> StateCall:
        recurrent = self.recurrent.begin(layout, state and state.recurrent, in_place)
        attention = self.attention.begin(layout, state and state.attention, in_place)
        arguments = dict(
            recurrent=self.recurrent.fixed | recurrent.arguments, attention=self.attention.fixed | attention.arguments
        )

        def state_after(tokens: int) -> LayerState:
            parts: Any = recurrent.state_after(tokens), attention.state_after(tokens)
            return ParallelState(*parts)

        return StateCall(arguments, state_after)


# The names of each MLP's projections, by their part in csrc/mlp.h.
MLP_PROJECTIONS: dict[type, dict[str, str]] = {
    SwiGLU: {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"},
    FusedSwiGLU: {"gate": "input_linear", "down": "output_linear"},
    SquaredReLU: {"up": "up_proj", "down": "down_proj"},
}


def _native_mlp(block: RecurrentBlock, parts: NativeParts) -> Arguments:
    kind = next((each for each in MLP_PROJECTIONS if isinstance(block._modules[block.names.mlp], each)), SwiGLU)
    mlp = parts.child(block, block.names.mlp, kind)
    settings = mlp.settings
    width = block.width
    inner = settings.inner_size
    sizes = {"gate": (width, 2 * inner if kind is FusedSwiGLU else inner), "up": (width, inner), "down": (inner, width)}
    projections = {part: parts.dense(mlp, name, *sizes[part]) for part, name in MLP_PROJECTIONS[kind].items()}
    multipliers = dict(gate_multiplier=settings.gate_multiplier, output_multiplier=settings.output_multiplier)
    return dict.fromkeys(sizes) | projections | multipliers


def _native_mixer(block: RecurrentBlock, name: str, parts: NativeParts) -> NativeMixer:
    mixer: Any = block._modules[name]
    kind = next((each for each in type(mixer).__mro__ if "native_form" in vars(each)), None)
    if kind is None:
        for part in filter(is_users_code, map(type, mixer.modules())):
            say_why_slower(f"it uses {part.__name__}")
        raise UnreadableError("The mixer has no native form.")
    return parts.child(block, name, kind).native_form(parts, block.width)


class NativeLayer:
    """A block as one native call."""

    def __init__(self, block: RecurrentBlock, parts: NativeParts) -> None:
        self.parts = parts
        self.width = block.width
        self.residual_in_fp32 = block.residual_in_fp32
        names = block.names
        mixers = [_native_mixer(block, place.name, parts) for place in block.places]
        first_norm = names.norm if mixers else names.mlp_norm
        self.fixed = dict(
            norm=parts.norm(block, names.norm, self.width) if mixers else None,
            mlp_norm=parts.norm(block, names.mlp_norm, self.width, like=first_norm) if block.has_mlp else None,
            mlp=_native_mlp(block, parts) if block.has_mlp else None,
            width=self.width,
            eps=block._modules[first_norm].eps,
            mixer_multiplier=block.places[0].output_multiplier if len(mixers) == 1 else 1.0,
        )
        self.mixer: NativeMixer
        if len(mixers) == 1 and block.places[0].input_multiplier == 1:
            self.mixer = mixers[0]
        elif [mixer.kernel for mixer in mixers] == ["ssm_layer", "attention_layer"]:
            self.mixer = NativeParallel(block, *mixers)
        elif not mixers:
            self.mixer = NativeNoMixer()
        else:
            raise UnreadableError("These mixers have no native form together.")

    def begin(self, layout: Layout, state: Any, in_place: bool) -> StateCall:
        call = self.mixer.begin(layout, state, in_place)
        return StateCall({"block": self.fixed, "mixer": self.mixer.fixed | call.arguments}, call.state_after)

    def suits(self, rows: int) -> bool:
        return rows <= MAX_NATIVE_ROWS or not any(map(torch_is_quick, self.parts.float_types))

    def __call__(self, hidden: Tensor, layout: Layout, state: LayerState | None) -> Mixed | None:
        """Runs the block, or returns None for a call that it leaves to the modules."""
        batch = layout.batch
        length = layout.length
        is_step = length == 1 and state is not None and layout.lengths is None
        is_taken = is_step or (self.mixer.takes_prompts and (self.mixer.takes_padding or layout.lengths is None))
        if not (is_taken and hidden.shape == (batch, length, self.width) and self.suits(batch * length)):
            return None
        rows = packed(hidden)
        queue = self.parts.queue
        output = torch.empty_like(rows)
        call = self.begin(layout, state, in_place=False)
        sizes = {"batch": batch, "length": length, "threads": torch.get_num_threads()}
        arguments = call.arguments | sizes | {"hidden": rows.data_ptr(), "out": output.data_ptr()}
        queue.add(getattr(load(), self.mixer.kernel), arguments, (rows, output, call))
        if not is_step:  # its results may be copied
            queue.flush()
        output = queue.as_residual(output, torch.float32 if self.residual_in_fp32 else hidden.dtype)
        return Mixed(output, call.state_after(length), None)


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
        self.operators = operators
        self.is_checked = False
        self.queue = CallQueue()
        self.surveys: dict[type, Survey] = {}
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
            self.layers = {}
            self.hooks_made = RemovableHandle.next_id
        return True

    def form_of(self, block: RecurrentBlock) -> NativeLayer | None:
        if block not in self.layers:
            self.layers[block] = _native_form(block, NativeParts(self.queue, self.surveys))
        return self.layers[block]

    def run(self, block: RecurrentBlock, hidden: Tensor, layout: Layout, state: LayerState | None) -> Mixed:
        native = self.form_of(block)
        mixed = native(hidden, layout, state) if native is not None and hidden.is_cpu else None
        if mixed is not None:
            return mixed
        self.queue.flush()
        return block.run(hidden, layout, state)

    def finish(self) -> None:
        self.queue.flush()


def _native_form(block: RecurrentBlock, parts: NativeParts) -> NativeLayer | None:
    if not parts.mirrors(block, RecurrentBlock):
        return None
    try:
        return NativeLayer(block, parts)
    except UnreadableError:
        return None


def require_state_shape(tensor: Tensor, batch: int, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> None:
    if not (tensor.is_cpu and tensor.dtype == dtype and tensor.shape == (batch, *shape)):
        raise ValueError(f"A state of shape {tuple(tensor.shape)} on {tensor.device} does not fit this layer.")


class SteppedState:
    """A state's tensors, and new ones for native code to fill. In place, both are one copy."""

    def __init__(self, tensors: Sequence[Tensor], batch: int, shapes: Shapes, in_place: bool) -> None:
        for tensor, shape in zip(tensors, shapes, strict=True):
            require_state_shape(tensor, batch, shape)
        if in_place:
            self.old = self.new = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        else:
            self.old = [tensor.contiguous() for tensor in tensors]
            self.new = [torch.empty_like(tensor) for tensor in self.old]

    def addresses(self, *names: str, first: int = 0) -> Arguments:
        """Of the old tensors from `first` on under these names, and of the new ones under "new_" and the same."""
        old = {name: self.old[index].data_ptr() for index, name in enumerate(names, first)}
        return old | {f"new_{name}": self.new[index].data_ptr() for index, name in enumerate(names, first)}
