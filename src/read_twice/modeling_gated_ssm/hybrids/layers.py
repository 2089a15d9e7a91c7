"""Projections, norms and gated MLPs that run natively on a CPU, and as transformers wrote them anywhere else."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from read_twice.kernels.dispatch import differentiable
from read_twice.kernels.extension import addresses, load, new_floats, packed
from read_twice.kernels.layer_ops.native import (
    MAX_NATIVE_ROWS,
    NativeDense,
    UnreadableError,
    norm_native,
)
from read_twice.kernels.layer_ops.op import is_plain_inference, linear, norm, runs_natively, torch_is_quick
from read_twice.modeling_gated_ssm.hybrids.backbone import Fast, fast_class
from read_twice.runtime.layers import is_stock
from read_twice.runtime.native_layers import NativeParts


class FastLinear(Fast):
    def forward(self: Any, input: Tensor) -> Tensor:  # named as in `nn.Linear`
        return linear(input, self.weight, self.bias)


class FastNorm(Fast):
    """An RMS norm, or a Mamba-2 mixer's, which is by group and has a gate."""

    def forward(self, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
        this: Any = self
        weight = this.weight
        if hidden_states.dim() != 3 or not runs_natively(hidden_states, weight):
            return super().forward(hidden_states) if gate is None else super().forward(hidden_states, gate)
        eps = this.variance_epsilon
        groups = norm_groups(self)
        if gate is not None and norms_before_gate(self):
            output = norm(hidden_states, None, weight, eps, groups) * F.silu(gate)
        elif not torch.is_grad_enabled():  # `norm` would make its checks again, which a decode step feels
            (output,) = norm_native(eps, groups, hidden_states, gate, weight)
        else:
            output = norm(hidden_states, gate, weight, eps, groups)
        return output.to(torch.promote_types(hidden_states.dtype, weight.dtype))


class FastCentredNorm(Fast):
    """Qwen's, whose weight is stored less one."""

    def forward(self, x: Tensor) -> Tensor:
        this: Any = self
        if not runs_natively(x, this.weight):
            return super().forward(x)
        rows = x.reshape(1, -1, x.shape[-1])
        return norm(rows, None, 1 + this.weight.float(), this.eps, 1).view(x.shape).to(x.dtype)


def gated(values: Tensor, gate: Tensor) -> Tensor:
    """values silu(gate). On a CPU it keeps only those two for the backward pass, and not silu(gate) as well."""
    if not runs_natively(values):
        return values * F.silu(gate)
    return differentiable(_gate, _gate, _gate_backward, values, gate)[0]


def _gate(values: Tensor, gate: Tensor) -> tuple[Tensor]:
    return (F.silu(gate).mul_(values),)


def _gate_backward(inputs: tuple[Tensor, Tensor], d_output: Tensor) -> tuple[Tensor, Tensor]:
    values, gate = inputs
    return F.silu(gate).mul_(d_output), torch.ops.aten.silu_backward((d_output * values).to(gate.dtype), gate)


def norm_groups(module: Any) -> int:
    fields = vars(module)
    return len(module.weight) // fields["group_size"] if "group_size" in fields else fields.get("n_groups", 1)


def norms_before_gate(module: nn.Module) -> bool:
    return vars(module).get("norm_before_gate", False)


class HybridParts(NativeParts):
    """Describes a switched hybrid's modules to csrc/hybrid_step.h."""

    linear_class = fast_class(FastLinear, nn.Linear)


def may_run(x: Tensor) -> bool:
    """Whether one native call may stand in for several modules."""
    return is_plain_inference() and runs_natively(x)


SILU_CLASSES = ("SiLU", "SiLUActivation")  # torch's and transformers'


def _keeps_pace(dtype: torch.dtype) -> bool:
    """With torch, on many rows. In float32 that holds on AMD's processors, for which its MKL is not tuned."""
    return not torch_is_quick(dtype) or (dtype == torch.float32 and load().is_amd())


class FastMLP(Fast):
    """One with a silu gate. Granite's holds its gate and its values in one matrix, and Falcon-H1's has multipliers."""

    def forward(self, x: Tensor) -> Tensor:
        activation: Any = self._modules.get("act_fn", self._modules.get("activation"))
        if type(activation).__name__ not in SILU_CLASSES or not x.is_cpu or torch.compiler.is_compiling():
            return super().forward(x)
        if not is_stock(activation, type(activation)):  # it has a hook
            return super().forward(x)
        are_few = x.numel() <= MAX_NATIVE_ROWS * x.shape[-1]
        if may_run(x) and x.numel() and (are_few or _keeps_pace(x.dtype)):
            with suppress(UnreadableError):
                return self._in_one_call(x)
        return self._through_modules(x)

    def _through_modules(self: Any, x: Tensor) -> Tensor:
        if hasattr(self, "input_linear"):
            gate, values = self.input_linear(x).chunk(2, dim=-1)
            return self.output_linear(gated(values, gate))
        if hasattr(self, "gate_multiplier"):
            inner = gated(self.up_proj(x), self.gate_proj(x) * self.gate_multiplier)
            return self.down_proj(inner) * self.down_multiplier
        return self.down_proj(gated(self.up_proj(x), self.gate_proj(x)))

    def _in_one_call(self, x: Tensor) -> Tensor:
        width = x.shape[-1]
        gate, up, down = self._described(width)
        rows = packed(x)
        output = new_floats(x.shape)
        fields = vars(self)
        load().gated_mlp(
            **addresses(x=rows, out=output), gate=gate, up=up, down=down,
            gate_multiplier=fields.get("gate_multiplier", 1.0), down_multiplier=fields.get("down_multiplier", 1.0),
            rows=x.numel() // width, threads=torch.get_num_threads(),
        )  # fmt: skip
        return output.to(x.dtype)

    def _described(self, width: int) -> tuple[NativeDense, NativeDense, NativeDense]:
        modules: Any = self._modules
        dense = HybridParts().dense
        if "gate_proj" in modules:
            gate = dense(self, "gate_proj", width)
            inner = gate[-1]
            return gate, dense(self, "up_proj", width, inner), dense(self, "down_proj", inner, width)
        (address, kind), bias, _, both = dense(self, "input_linear", width)
        if bias[0]:
            raise UnreadableError("input_linear has a bias.")
        inner = both // 2
        second_half = address + modules["input_linear"]._parameters["weight"].nbytes // 2
        gate = ((address, kind), bias, width, inner)
        up = ((second_half, kind), bias, width, inner)
        return gate, up, dense(self, "output_linear", inner, width)
