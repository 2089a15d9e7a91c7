"""Allocates for and launches the Triton kernels of the Mamba-2 scan."""

import torch
import triton
from torch import Tensor

from read_twice.kernels.ssd_scan.triton_kernels import BLOCK, outputs_kernel, states_kernel, step_kernel
from read_twice.kernels.triton_common import (
    TILE,
    arithmetic,
    chunk_slots,
    explicit_spans,
    on_device,
    padded,
    token_major,
)


def scan_triton(
    x: Tensor, dt: Tensor, rate: Tensor, b: Tensor, c: Tensor, skip: Tensor, state: Tensor, spans: Tensor | None
) -> tuple[Tensor, ...]:
    length = x.shape[1]
    sequences, heads, size, width = state.shape
    x, b, c = token_major(x), token_major(b), token_major(c)
    dt, rate, skip, state = (tensor.float().contiguous() for tensor in (dt, rate, skip, state))
    new_state = torch.empty_like(state)
    output = (x.new_empty if spans is None else x.new_zeros)(x.shape)
    sizes = {"HEADS": heads, "PER_GROUP": heads // b.shape[2], "SIZE": size, "WIDTH": width}
    sizes["WIDTH_TILE"] = padded(width)
    tasks, strides = sequences * heads, (x.stride(1), b.stride(1), c.stride(1))

    with on_device(x):
        if length == 1 and spans is None:
            step_kernel[(tasks,)](x, dt, rate, b, c, skip, output, state, new_state, *strides, **sizes)
        else:
            spans = explicit_spans(spans, x)
            stored, mode = arithmetic(x.dtype)
            chunk_states = state.new_empty((chunk_slots(x, sequences), heads, size, width), dtype=stored)
            states_kernel[(tasks, triton.cdiv(size, BLOCK.value))](
                x, dt, rate, b, state, new_state, chunk_states, spans, *strides[:2], length,
                num_stages=2, **sizes, **mode,
            )  # fmt: skip
            outputs_kernel[(tasks * triton.cdiv(length, TILE.value),)](
                x, dt, rate, b, c, skip, output, chunk_states, spans, *strides, length, num_stages=1, **sizes, **mode
            )
    return new_state, output
