"""The entry point of the gated delta rule."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from read_twice.kernels.delta_rule.chunked import delta_chunked
from read_twice.kernels.delta_rule.native import delta_native
from read_twice.kernels.delta_rule.reference import delta_reference
from read_twice.kernels.dispatch import (
    Kernel,
    Operator,
    example_tensors,
    in_full_precision,
    needs_gradient,
    operator_name,
    recomputed_gradients,
)
from read_twice.kernels.spans import check_shapes, example_spans


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, spans: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """For each head, S <- exp(log_decay) S, then S <- S + beta k (v - S^T k)^T, and y = S^T q.

    Returns y and the last S.

    Shapes: v is [batch, length, heads, width]. q and k are [batch, length, groups, size], and consecutive heads share a
    group; k is at most of unit length. The rest are float32: log_decay and beta are [batch, length, heads], and the
    state is [sequences, heads, size, width]. No input is written to.
    """
    batch, length, heads, width = v.shape
    groups, size = k.shape[2:]
    sequences = batch if spans is None else spans.shape[0]
    if heads % groups:
        raise ValueError(f"`v` has {heads} heads, which is not a multiple of the {groups} groups of `k`.")
    check_shapes(
        k=(k, (batch, length, groups, size)),
        q=(q, k.shape),
        log_decay=(log_decay, (batch, length, heads)),
        beta=(beta, (batch, length, heads)),
        state=(state, (sequences, heads, size, width)),
        spans=(spans, (sequences, 3)),
    )
    args = q, k, v, log_decay, beta, state, spans
    if not torch.compiler.is_compiling():
        state, output = DELTA_RULE(v, max(size, width), *args)
    elif needs_gradient(*args):
        state, output = in_full_precision(delta_chunked, v.device, *args)
    else:
        state, output = _opaque_delta(*args)
    return output, state


@torch.library.custom_op(operator_name("delta_rule"), mutates_args=())
def _opaque_delta(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, spans: Tensor | None
) -> list[Tensor]:
    """What `torch.compile` and `torch.export` see: one node, for any length and back end."""
    outputs = DELTA_RULE(v, max(state.shape[2:]), q, k, v, log_decay, beta, state, spans)
    return [output.contiguous() for output in outputs]


@_opaque_delta.register_fake
def _opaque_delta_shapes(q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> list[Tensor]:
    state = rest[-2]
    return [state.new_empty(state.shape), v.new_empty(v.shape)]


def delta_triton(*args: Any) -> tuple[Tensor, ...]:
    from read_twice.kernels.delta_rule.triton_fla import delta_fla

    return delta_fla(*args)


def delta_triton_backward(args: Sequence[Any], *grads: Tensor) -> tuple[Tensor | None, ...]:
    return recomputed_gradients(
        delta_triton, args, [arg is not None and arg.is_floating_point() for arg in args], grads
    )


def _delta_sizes(q: Tensor, k: Tensor, v: Tensor, *_: Tensor | None) -> tuple[int, ...]:
    return *v.shape[2:], *k.shape[2:]


def _delta_example(
    device: torch.device,
    dtype: torch.dtype,
    length: int,
    heads: int = 1,
    width: int = 64,
    groups: int = 1,
    size: int = 64,
) -> tuple[Tensor | None, ...]:
    keys = (1, length, groups, size), torch.float32, False
    values = (1, length, heads, width), dtype, False
    scalars = (1, length, heads), torch.float32, True
    states = (1, heads, size, width), torch.float32, True
    q, k, v, rate, beta, state = example_tensors(device, keys, keys, values, scalars, scalars, states)
    q, k = (F.normalize(each, dim=-1).to(dtype) for each in (q, k))
    return q, k, v, -rate, (8 * beta).tanh(), state, None


_delta_kernels: dict[str, Kernel] = {"reference": delta_reference, "torch": delta_chunked, "cpu": delta_native}
if importlib.util.find_spec("fla") is not None:
    _delta_kernels["triton"] = delta_triton
DELTA_RULE = Operator(
    "the gated delta rule",
    _delta_kernels,
    _delta_example,
    {"triton": delta_triton_backward},
    sizes=_delta_sizes,
    optional=lambda device, length, *_: {6: example_spans(device, length)},
)
