"""Projections and norms that run natively on a CPU, and as transformers wrote them anywhere else."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from read_twice.core.native_layers import NativeParts
from read_twice.hybrids.subclass import Fast, fast_class
from read_twice.kernels.dispatch import differentiable
from read_twice.kernels.layer_ops.native import norm_native
from read_twice.kernels.layer_ops.op import is_plain_inference, linear, norm, runs_natively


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
        eps, groups = this.variance_epsilon, norm_groups(self)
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
