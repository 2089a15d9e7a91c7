"""The entry point of a quantised projection.

Inference on a CPU rounds the input to eight bits as well, and multiplies integers. Inference elsewhere keeps a float
copy of the weights. Training unpacks them for the length of one product.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from read_twice.kernels.dispatch import Operator, example_tensors, needs_gradient
from read_twice.kernels.layer_ops.native import NativeDense, UnreadableError, dense_native, native_weights
from read_twice.kernels.layer_ops.op import linear, natively_or_plainly, runs_natively
from read_twice.kernels.quantized.format import GROUP_INPUTS, Packing, pack_weight, unpack_weight

INTEGER_KINDS = {8: 3, 4: 4}  # by bits, as in csrc/linear.h


def rounded_inputs(x: Tensor) -> Tensor:
    """What the native product takes x to be: each 32 numbers are integers up to 127 times one scale."""
    groups = F.pad(x.float(), (0, -x.shape[-1] % GROUP_INPUTS)).unflatten(-1, (-1, GROUP_INPUTS))
    peaks = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    return ((groups * (127 / peaks)).round() * (peaks / 127)).flatten(-2)[..., : x.shape[-1]]


def quantized_dense(stored: Tensor, bias: Tensor | None, packing: Packing) -> NativeDense:
    is_whole = type(stored) in (Tensor, torch.nn.Parameter) and stored.is_cpu and stored.is_contiguous()
    if not (is_whole and stored.dtype == torch.uint8 and stored.shape == packing.shape):
        raise UnreadableError(f"A quantised weight should be {packing.shape} contiguous bytes on the CPU.")
    weights = stored.data_ptr(), INTEGER_KINDS[packing.bits]
    return weights, native_weights(bias, packing.outputs), packing.inputs, packing.outputs


def _each_product(is_native: bool, x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    products = []
    for bits in INTEGER_KINDS:
        stored = pack_weight(weight, bits)
        packing = Packing(bits, weight.shape[1], weight.shape[0])
        if is_native:
            products.append(dense_native(x, quantized_dense(stored, None, packing)))
        else:
            products.append(F.linear(rounded_inputs(x), unpack_weight(stored, packing)))
    return tuple(products)


INTEGER_PRODUCTS = Operator(
    "A quantised projection",
    {"torch": functools.partial(_each_product, False), "cpu": functools.partial(_each_product, True)},
    lambda device, dtype, length: tuple(
        example_tensors(device, ((min(length, 5), 70), dtype, False), ((67, 70), dtype, False))
    ),
)
integer_products_agree = functools.cache(INTEGER_PRODUCTS.passes_on_cpu)


class _Unpacking(torch.autograd.Function):
    """Unpacks again for the backward pass, so that no float copy of the weight outlives a product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stored: Tensor, packing: Packing) -> Tensor:
        ctx.packing = packing
        ctx.save_for_backward(stored)
        return linear(x, unpack_weight(stored, packing).to(x.dtype), None)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        return d_output @ unpack_weight(ctx.saved_tensors[0], ctx.packing).to(d_output.dtype), None, None


class FloatCopy:
    """A matrix as it was last unpacked. It is no part of its module's copies or files."""

    def __init__(self) -> None:
        self.kept: tuple[tuple[Any, ...], Tensor] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return FloatCopy, ()

    def of(self, stored: Tensor, packing: Packing, dtype: torch.dtype) -> Tensor:
        stamp = (stored.data_ptr(), stored.device, stored.is_inference() or stored._version, dtype)
        kept = self.kept
        if kept is None or kept[0] != stamp:
            self.kept = kept = stamp, unpack_weight(stored, packing).to(dtype).contiguous()
        return kept[1]


def quantized_linear(
    x: Tensor, stored: Tensor, bias: Tensor | None, packing: Packing, copy: FloatCopy | None = None
) -> Tensor:
    """x W^T + bias, for the matrix that `stored` holds."""
    if torch.compiler.is_compiling():
        return F.linear(x, unpack_weight(stored, packing).to(x.dtype), bias)

    def in_floats() -> Tensor:
        if copy is None or torch.is_grad_enabled():
            output = _Unpacking.apply(x, stored, packing)
        else:
            output = linear(x, copy.of(stored, packing, x.dtype), None)
        return output if bias is None else output + bias.to(output.dtype)

    is_inference = not needs_gradient(x, bias) and not torch.is_autocast_enabled("cpu")
    if is_inference and x.numel() and runs_natively(x, bias) and integer_products_agree():
        dense = quantized_dense(stored, bias, packing)
        return natively_or_plainly(lambda: dense_native(x, dense).to(x.dtype), in_floats, x)
    return in_floats()
