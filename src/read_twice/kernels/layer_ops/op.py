"""Entry points for a layer's small steps. They run natively wherever the sequence operators do."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from read_twice.kernels.dispatch import VARIABLE, Kernel, Operator, differentiable, example_tensors
from read_twice.kernels.extension import builds, load
from read_twice.kernels.layer_ops.native import (
    MAX_NATIVE_ROWS,
    conv_native,
    conv_native_backward,
    linear_native,
    norm_native,
    norm_native_backward,
    readable,
)
from read_twice.kernels.layer_ops.onednn import MIN_WEIGHTS, TrainedProjection
from read_twice.kernels.layer_ops.plain import conv_plain, norm_plain


def _step_example(device: torch.device, dtype: torch.dtype, length: int) -> tuple[Tensor, ...]:
    shapes = (2, min(length, 10), 70), (2, min(length, 10), 70), (2, 5, 70), (70,), (70, 1, 6), (9, 70)
    return tuple(example_tensors(device, *((shape, dtype, False) for shape in shapes)))


def _each_step(norm: Kernel, conv: Kernel, linear: Callable[..., Tensor], *example: Tensor) -> tuple[Tensor, ...]:
    x, gate, tail, vector, taps, matrix = example
    products = (linear(x, weight, None) for weight in (matrix, matrix.bfloat16(), matrix.half()))
    return norm(1e-5, 2, x, gate, vector)[0], conv(x, tail, taps, vector, None)[0], *products


LAYER_STEPS = Operator(
    "A layer's norm, convolution or projection",
    {
        "torch": functools.partial(_each_step, norm_plain, conv_plain, lambda x, w, _: F.linear(x, w.float())),
        "cpu": functools.partial(_each_step, norm_native, conv_native, linear_native),
    },
    _step_example,
    steps=(norm_plain, conv_plain),
)


def runs_natively(x: Tensor, *parameters: Tensor | None) -> bool:
    return (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and type(x) is Tensor
        and os.environ.get(VARIABLE, "") in ("", "cpu")
        and all(map(readable, parameters))
        and bool(builds())
        and LAYER_STEPS.passes_on_cpu()
    )


def natively_or_plainly(fast: Callable[[], Any], plain: Callable[[], Any], x: Tensor) -> Any:
    """After one failure, with its warning, nothing here runs natively again."""
    return LAYER_STEPS.run_on_cpu(fast, plain, [x])


def _step(fast: Kernel, plain: Kernel, backward: Callable[..., Any], *args: Any) -> Tensor:
    def forward(*given: Any) -> Any:
        return natively_or_plainly(lambda: fast(*given), lambda: plain(*given), given[0])

    def gradients(given: Any, *seeds: Tensor) -> Any:  # None leaves them to torch
        return natively_or_plainly(lambda: backward(given, *seeds), lambda: None, given[0])

    return differentiable(forward, plain, gradients, *args)[0]


def is_plain_inference() -> bool:
    return not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def norm(x: Tensor, gate: Tensor | None, weight: Tensor, eps: float, groups: int) -> Tensor:
    if x.dim() != 3 or not runs_natively(x, weight):
        return norm_plain(eps, groups, x, gate, weight)[0]
    fast, plain = functools.partial(norm_native, eps, groups), functools.partial(norm_plain, eps, groups)
    return _step(fast, plain, functools.partial(norm_native_backward, eps, groups), x, gate, weight)


def conv(x: Tensor, tail: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None) -> Tensor:
    if not runs_natively(x, weight, bias):
        return conv_plain(x, tail, weight, bias, positions)[0]
    return _step(conv_native, conv_plain, conv_native_backward, x, tail, weight, bias, positions)


def gated(values: Tensor, gate: Tensor) -> Tensor:
    """values silu(gate). On a CPU it keeps only those two for the backward pass, and not silu(gate) as well."""
    if not runs_natively(values) or values.dtype != gate.dtype:
        return values * F.silu(gate)
    return differentiable(_gate, _gate, _gate_backward, values, gate)[0]


def _gate(values: Tensor, gate: Tensor) -> tuple[Tensor]:
    return (F.silu(gate).mul_(values),)


def _gate_backward(inputs: tuple[Tensor, Tensor], d_output: Tensor) -> tuple[Tensor, Tensor]:
    values, gate = inputs
    return F.silu(gate).mul_(d_output), torch.ops.aten.silu_backward(d_output * values, gate)


def outruns_torch() -> bool:
    """Whether torch's float32 product is slow at any size: its MKL leaves an AMD processor's AVX-512 unused."""
    return "avx512" in builds() and load().is_amd() and torch.backends.mkl.is_available()


def torch_is_quick(dtype: torch.dtype) -> bool:
    """For many rows. Without instructions for them, torch multiplies narrow types ten times slower than float32."""
    return not outruns_torch() if dtype == torch.float32 else dtype == torch.bfloat16 and load().has_bfloat16()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    usable = runs_natively(x, weight, bias) and x.dtype == weight.dtype and not torch.is_autocast_enabled("cpu")
    if not usable or x.numel() == 0:
        return F.linear(x, weight, bias)
    many = x.numel() > MAX_NATIVE_ROWS * x.shape[-1]
    plain = functools.partial(F.linear, x, weight, bias)
    if torch.is_grad_enabled():
        pays = many and x.dtype == torch.float32 and weight.numel() >= MIN_WEIGHTS and outruns_torch()
        if pays and torch.backends.mkldnn.is_available():
            return natively_or_plainly(lambda: TrainedProjection.apply(x, weight, bias), plain, x)
    elif not (many and torch_is_quick(x.dtype)):
        return natively_or_plainly(lambda: linear_native(x, weight, bias).to(x.dtype), plain, x)
    return plain()
