"""A gated MLP: one native call where that skips nothing, and otherwise with less kept for the backward pass."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from read_twice.core.layers import is_stock
from read_twice.hybrids.layers import HybridParts, gated, may_run
from read_twice.hybrids.subclass import Fast
from read_twice.kernels.extension import addresses, load, new_floats, packed
from read_twice.kernels.layer_ops.native import (
    MAX_NATIVE_ROWS,
    NativeDense,
    UnreadableError,
)
from read_twice.kernels.layer_ops.op import torch_is_quick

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
        rows, output, fields = packed(x), new_floats(x.shape), vars(self)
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
        inner, second_half = both // 2, address + modules["input_linear"]._parameters["weight"].nbytes // 2
        gate, up = ((address, kind), bias, width, inner), ((second_half, kind), bias, width, inner)
        return gate, up, dense(self, "output_linear", inner, width)
