"""Calls the projection, the norm and the convolution in csrc/."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from read_twice.kernels.extension import addresses, described, load, new_floats, packed, strided
from read_twice.kernels.spans import check_shapes

MAX_NATIVE_ROWS = 64  # beyond this, torch's matrix product is as quick on most processors
KINDS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

NativeDense = tuple[tuple[int, int], tuple[int, int], int, int]  # a `Dense` in csrc/dense.h


class UnreadableError(ValueError):
    """Native code cannot use a parameter as it is. Raised before anything is computed."""


def readable(tensor: Tensor | None) -> bool:
    """Whether native code can read a parameter in place: it is not quantised, sharded, offloaded or strided."""
    return tensor is None or (
        type(tensor) in (nn.Parameter, Tensor) and tensor.is_cpu and tensor.dtype in KINDS and tensor.is_contiguous()
    )


def native_weights(tensor: Tensor | None, size: int) -> tuple[int, int]:
    """A `Weights` in csrc/linear.h."""
    if tensor is None:
        return 0, 0
    if not readable(tensor) or tensor.numel() != size:
        raise UnreadableError(
            f"A parameter of shape {tuple(tensor.shape)} should be {size} contiguous floats on the CPU."
        )
    return tensor.data_ptr(), KINDS[tensor.dtype]


def dense_native(x: Tensor, dense: NativeDense) -> Tensor:
    x, (_, _, inputs, outputs) = packed(x), dense
    if x.shape[-1] != inputs:
        raise ValueError(f"A projection of {inputs} inputs got a tensor of shape {tuple(x.shape)}.")
    output = new_floats((*x.shape[:-1], outputs))
    load().linear(**addresses(x=x, out=output), dense=dense, rows=x.numel() // inputs, threads=torch.get_num_threads())
    return output


def linear_native(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    inputs, outputs = x.shape[-1], weight.shape[0]
    return dense_native(x, (native_weights(weight, outputs * inputs), native_weights(bias, outputs), inputs, outputs))


def _norm(eps: float, groups: int, args: Sequence[Any], out: Tensor, *gradients: Tensor | None) -> None:
    x, gate, weight = args
    check_shapes(gate=(gate, x.shape), out=(out, (*x.shape[:2], x.shape[2] // groups * groups)))
    x, gate = strided(x), None if gate is None else strided(gate)
    (batch, length, width), (d_x, d_gate, d_weight) = x.shape, gradients
    load().norm(
        **described(x=x, gate=gate), **addresses(out=out, d_x=d_x, d_gate=d_gate, d_weight=d_weight),
        weight=native_weights(weight, width), batch=batch, length=length, width=width, groups=groups, eps=eps,
        threads=torch.get_num_threads() if d_weight is None else len(d_weight),
    )  # fmt: skip


def norm_native(eps: float, groups: int, *args: Any) -> tuple[Tensor]:
    _norm(eps, groups, args, output := new_floats(args[0].shape), None, None, None)
    return (output,)


def norm_native_backward(eps: float, groups: int, args: Sequence[Any], d_output: Tensor) -> tuple[Tensor | None, ...]:
    d_x, d_gate = new_floats(args[0].shape), None if args[1] is None else new_floats(args[1].shape)
    d_weight = d_x.new_zeros(torch.get_num_threads(), d_x.shape[2])
    _norm(eps, groups, args, packed(d_output), d_x, d_gate, d_weight)
    return d_x, d_gate, d_weight.sum(0)


def _conv(args: Sequence[Any], out: Tensor, *gradients: Tensor | None) -> None:
    x, tail, weight, bias, positions = args
    (batch, length, channels), kernel = x.shape, weight.shape[-1]
    check_shapes(tail=(tail, (batch, kernel - 1, channels)), positions=(positions, (batch, length)), out=(out, x.shape))
    x, tail = strided(x), strided(tail)
    positions = None if positions is None else positions.to("cpu", torch.int64).contiguous()
    d_joined, d_taps = gradients
    load().conv(
        **described(x=x, tail=tail), **addresses(positions=positions, out=out, d_joined=d_joined, d_taps=d_taps),
        weight=native_weights(weight, channels * kernel), bias=native_weights(bias, channels),
        batch=batch, length=length, channels=channels, kernel=kernel, threads=torch.get_num_threads(),
    )  # fmt: skip


def conv_native(*args: Any) -> tuple[Tensor]:
    _conv(args, output := new_floats(args[0].shape), None, None)
    return (output,)


def conv_native_backward(args: Sequence[Any], d_output: Tensor) -> tuple[Tensor | None, ...]:
    d_output, (batch, length, channels), memory = packed(d_output), d_output.shape, args[1].shape[1]
    d_joined = new_floats((batch, memory + length, channels), zeroed=True)
    d_taps = d_output.new_zeros(memory + 2, channels)
    _conv(args, d_output, d_joined, d_taps)
    d_bias = None if args[3] is None else d_taps[-1]
    return d_joined[:, memory:], d_joined[:, :memory], d_taps[:-1].flip(0).T[:, None].contiguous(), d_bias, None
