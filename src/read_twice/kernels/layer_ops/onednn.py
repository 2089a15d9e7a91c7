"""A float32 projection whose gradients come from oneDNN, which uses AVX-512 on any maker's processor."""

from typing import Any

import torch
from torch import Tensor

from read_twice.kernels.layer_ops.native import linear_native

MIN_WEIGHTS = 2**16  # below, the copies to and from oneDNN cost about what it saves


class TrainedProjection(torch.autograd.Function):
    """Like `F.linear`, it keeps its input only for a weight that trains."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.shape = x.shape
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return linear_native(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows, d_x, d_weight = d_output.flatten(0, -2), None, None
        seed = rows.to_mkldnn()
        if for_x:
            shape = len(rows), weight.shape[1]
            d_x = torch.ops.aten.mkldnn_linear_backward_input(shape, seed, weight).to_dense().view(ctx.shape)
        if for_weight:
            d_weight = torch.mkldnn_linear_backward_weights(seed, x.flatten(0, -2).to_mkldnn(), weight, False)[0]
        return d_x, d_weight, rows.sum(0) if for_bias else None
