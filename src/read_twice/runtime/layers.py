"""Small modules that both models use."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules import module as all_modules
from transformers import initialization as init

from read_twice.kernels.layer_ops.op import conv, gated, linear, norm
from read_twice.runtime.layout import Layout
from read_twice.support.authorship import module_name_of


def is_stock(module: nn.Module, kind: type) -> bool:
    """Whether calling the module would run `kind.forward` and nothing else: no adapter, hook or offloading."""
    if type(module) is not kind or "forward" in module.__dict__:
        return False
    if kind in (nn.Linear, nn.Embedding) and module_name_of(kind.forward) != kind.__module__:  # assigned
        return False
    has_own_hooks = (
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )
    has_global_hooks = (
        all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    )
    return not (has_own_hooks or has_global_hooks)


def project(module: nn.Module, x: Tensor) -> Tensor:
    """module(x), by the native kernel if that skips nothing. Quantisers only recognise `nn.Linear` itself."""
    if torch.compiler.is_compiling() or not x.is_cpu or not is_stock(module, nn.Linear):
        return module(x)
    return linear(x, module.weight, module.bias)  # type: ignore[arg-type]


class Constant:
    """Numbers kept on their last device, because a copy to a GPU waits. A buffer would be rounded with the weights."""

    def __init__(self, values: Sequence[float]) -> None:
        self.values = values
        self._tensor: Tensor | None = None

    def on(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
        if self._tensor is not None and self._tensor.device == device:
            return self._tensor
        with nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False):
            tensor = torch.tensor(self.values, dtype=dtype, device=device)
        if not torch.compiler.is_compiling():
            self._tensor = tensor
        return tensor


class RMSNorm(nn.Module):
    """Normalises each of `groups` equal slices in float32, after multiplying by silu(gate) if one is given.

    One that `is_zero_centered` multiplies by one plus its weight.
    """

    def __init__(self, size: int, eps: float, groups: int = 1, is_zero_centered: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size) if is_zero_centered else torch.ones(size))
        self.eps = eps
        self.groups = groups
        self.is_zero_centered = is_zero_centered

    def initialise(self) -> None:
        init.constant_(self.weight, 0.0 if self.is_zero_centered else 1.0)

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        weight = self.weight
        scale = 1 + weight.float() if self.is_zero_centered else weight
        return norm(x, gate, scale, self.eps, self.groups).to(weight.dtype)


class ShortConv(nn.Module):
    """A causal depthwise convolution followed by silu. Its state is the last `kernel - 1` inputs."""

    def __init__(self, channels: int, kernel: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, kernel))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(torch.empty(channels)) if bias else None)
        self.memory = kernel - 1

    def initialise(self) -> None:
        bound = self.weight.shape[-1] ** -0.5
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.zeros_(self.bias)

    def forward(self, x: Tensor, tail: Tensor | None, layout: Layout) -> tuple[Tensor, Tensor]:
        """Returns the output and the tail that it started from."""
        if tail is None:
            tail = x.new_zeros(x.shape[0], self.memory, x.shape[2])
        positions = layout.positions.to(x.device) if layout.packed else None
        return conv(x, tail, self.weight, self.bias, positions).to(x.dtype), tail


def output_projection(inputs: int, outputs: int, bias: bool, branches: int) -> nn.Linear:
    """A projection into the residual stream, which starts smaller the more branches add to that stream."""
    projection = nn.Linear(inputs, outputs, bias=bias)
    projection.init_scale = branches**-0.5
    return projection


def multiplied(x: Tensor, multiplier: float) -> Tensor:
    return x if multiplier == 1 else x * multiplier


@dataclass(frozen=True)
class MLPSettings:
    """An MLP's sizes, and which of its projections have biases. `branches` is as in `output_projection`."""

    hidden_size: int
    inner_size: int
    in_bias: bool
    out_bias: bool
    branches: int
    gate_multiplier: float = 1.0
    output_multiplier: float = 1.0

    def way_in(self, copies: int = 1) -> nn.Linear:
        return nn.Linear(self.hidden_size, copies * self.inner_size, bias=self.in_bias)

    def way_out(self) -> nn.Linear:
        return output_projection(self.inner_size, self.hidden_size, self.out_bias, self.branches)


class SwiGLU(nn.Module):
    """down_proj(silu(gate_proj(x)) * up_proj(x))"""

    def __init__(self, settings: MLPSettings) -> None:
        super().__init__()
        self.settings = settings
        self.gate_proj = settings.way_in()
        self.up_proj = settings.way_in()
        self.down_proj = settings.way_out()

    def forward(self, x: Tensor) -> Tensor:
        gates = multiplied(project(self.gate_proj, x), self.settings.gate_multiplier)
        output = project(self.down_proj, gated(project(self.up_proj, x), gates))
        return multiplied(output, self.settings.output_multiplier)


class FusedSwiGLU(nn.Module):
    """A SwiGLU in which one projection gives the gates, and then the values."""

    def __init__(self, settings: MLPSettings) -> None:
        super().__init__()
        self.settings = settings
        self.input_linear = settings.way_in(copies=2)
        self.output_linear = settings.way_out()

    def forward(self, x: Tensor) -> Tensor:
        gates, values = project(self.input_linear, x).chunk(2, dim=-1)
        output = project(self.output_linear, gated(values, multiplied(gates, self.settings.gate_multiplier)))
        return multiplied(output, self.settings.output_multiplier)


class SquaredReLU(nn.Module):
    """down_proj(relu(up_proj(x))^2)"""

    def __init__(self, settings: MLPSettings) -> None:
        super().__init__()
        self.settings = settings
        self.up_proj = settings.way_in()
        self.down_proj = settings.way_out()

    def forward(self, x: Tensor) -> Tensor:
        output = project(self.down_proj, F.relu(project(self.up_proj, x)).square())
        return multiplied(output, self.settings.output_multiplier)
