"""The entry point of the Mamba-2 scan."""

from typing import Any

import torch
from torch import Tensor

from read_twice.kernels.dispatch import Operator, example_tensors, in_full_precision, needs_gradient, operator_name
from read_twice.kernels.spans import check_shapes, example_spans
from read_twice.kernels.ssd_scan.chunked import scan_chunked, scan_gated
from read_twice.kernels.ssd_scan.native import scan_native, scan_native_backward
from read_twice.kernels.ssd_scan.reference import scan_reference


def scan(
    x: Tensor, dt: Tensor, rate: Tensor, b: Tensor, c: Tensor, skip: Tensor, state: Tensor, spans: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """For each head, S <- exp(-dt rate) S + dt b x^T and y = c^T S + skip x. Returns y and the last S.

    Shapes: x is [batch, length, heads, width]; b and c are [batch, length, groups, n]. The rest are float32: dt is
    [batch, length, heads], rate and skip are [heads], and the state is [sequences, heads, n, width]. No input is
    written to.
    """
    batch, length, heads, width = x.shape
    groups, size = b.shape[2:]
    sequences = batch if spans is None else spans.shape[0]
    if heads % groups:
        raise ValueError(f"`x` has {heads} heads, which is not a multiple of the {groups} groups of `b`.")
    check_shapes(
        dt=(dt, (batch, length, heads)),
        rate=(rate, (heads,)),
        b=(b, (batch, length, groups, size)),
        c=(c, b.shape),
        skip=(skip, (heads,)),
        state=(state, (sequences, heads, size, width)),
        spans=(spans, (sequences, 3)),
    )
    args = x, dt, rate, b, c, skip, state, spans
    if not torch.compiler.is_compiling():
        state, output = SSD_SCAN(x, max(size, width), *args)
    elif needs_gradient(*args):
        state, output = in_full_precision(scan_chunked, x.device, *args)
    else:
        state, output = _opaque(*args)
    return output, state


def scan_with_gates(
    x: Tensor, dt: Tensor, log_gate: Tensor, b: Tensor, c: Tensor, skip: Tensor, state: Tensor, spans: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`scan` with S <- exp(log_gate) S + dt b x^T, in torch. `log_gate` is shaped like dt, and at most 0."""
    rate = torch.ones_like(skip)
    state, output = in_full_precision(scan_gated, x.device, x, dt, -log_gate, rate, b, c, skip, state, spans)
    return output, state


@torch.library.custom_op(operator_name("ssd_scan"), mutates_args=())
def _opaque(
    x: Tensor, dt: Tensor, rate: Tensor, b: Tensor, c: Tensor, skip: Tensor, state: Tensor, spans: Tensor | None
) -> list[Tensor]:
    """What `torch.compile` and `torch.export` see: one node, for any length and back end."""
    outputs = SSD_SCAN(x, max(state.shape[2:]), x, dt, rate, b, c, skip, state, spans)
    return [output.contiguous() for output in outputs]


@_opaque.register_fake
def _opaque_shapes(x: Tensor, *rest: Tensor) -> list[Tensor]:
    state = rest[-2]
    return [state.new_empty(state.shape), x.new_empty(x.shape)]


def _scan_triton(*args: Tensor) -> tuple[Tensor, ...]:
    from read_twice.kernels.ssd_scan.triton_launch import scan_triton

    return scan_triton(*args)


def _scan_triton_backward(*args: Any) -> tuple[Tensor | None, ...]:
    from read_twice.kernels.ssd_scan.triton_launch import scan_triton_backward

    return scan_triton_backward(*args)


def _scan_sizes(x: Tensor, dt: Tensor, rate: Tensor, b: Tensor, *_: Tensor | None) -> tuple[int, ...]:
    return *x.shape[2:], *b.shape[2:]


def _example(
    device: torch.device,
    dtype: torch.dtype,
    length: int,
    heads: int = 1,
    width: int = 64,
    groups: int = 1,
    size: int = 128,
) -> tuple[Tensor | None, ...]:
    x, b = (((1, length, *shape), dtype, False) for shape in ((heads, width), (groups, size)))
    dt, rate, state = (
        (shape, torch.float32, True) for shape in ((1, length, heads), (heads,), (1, heads, size, width))
    )
    return *example_tensors(device, x, dt, rate, b, b, rate, state), None


SSD_SCAN = Operator(
    "the Mamba-2 scan",
    {"reference": scan_reference, "torch": scan_chunked, "cpu": scan_native, "triton": _scan_triton},
    _example,
    {"cpu": scan_native_backward, "triton": _scan_triton_backward},
    sizes=_scan_sizes,
    optional=lambda device, length, *_: {7: example_spans(device, length)},
)
