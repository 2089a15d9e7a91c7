"""Calls csrc/ssd_scan.h and csrc/ssd_backward.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from read_twice.kernels.extension import addresses, checked_spans, described, load, new_floats, packed, strided
from read_twice.kernels.ssd_scan.gradients import finish


def scan_native(
    x: Tensor, dt: Tensor, rate: Tensor, b: Tensor, c: Tensor, skip: Tensor, state: Tensor, spans: Tensor | None
) -> tuple[Tensor, ...]:
    batch, length, heads, width = x.shape
    spans = checked_spans(spans, batch, length)
    values, b, c = strided(x), strided(b), strided(c)
    dt, rate, skip, state = packed(dt), packed(rate), packed(skip), packed(state)
    new_state = torch.empty_like(state)
    output = new_floats(x.shape, zeroed=spans is not None)
    load().ssd_scan(
        **described(x=values, dt=dt, b=b, c=c, out=output),
        **addresses(rate=rate, skip=skip, state=state, new_state=new_state, spans=spans),
        sequences=state.shape[0], length=length, heads=heads, groups=b.shape[2], size=b.shape[3], width=width,
        threads=torch.get_num_threads(),
    )  # fmt: skip
    return new_state, output.to(x.dtype)


def scan_native_backward(args: Sequence[Any], d_final: Tensor, d_output: Tensor) -> tuple[Tensor | None, ...]:
    x, dt, rate, b, c, skip, state, spans = args
    (batch, length, heads, width), (groups, size) = x.shape, b.shape[2:]
    spans, threads = checked_spans(spans, batch, length), torch.get_num_threads()
    x, b, c, d_output = map(strided, (x, b, c, d_output))
    dt, rate, skip, state, d_final = map(packed, (dt, rate, skip, state, d_final))
    blocks = min(heads // groups, -(-threads // (state.shape[0] * groups)))  # of heads, so that every thread has work
    d_x, d_state = new_floats(x.shape, zeroed=spans is not None), torch.empty_like(state)
    scalars = x.new_zeros(batch, length, heads, 3)
    d_b, d_c = x.new_zeros(2, batch, length, groups * blocks, size)
    load().ssd_backward(
        **described(x=x, dt=dt, b=b, c=c, d_out=d_output, d_x=d_x, d_scalars=scalars, d_b=d_b, d_c=d_c),
        **addresses(rate=rate, skip=skip, state=state, d_final=d_final, d_state=d_state, spans=spans),
        sequences=state.shape[0], length=length, heads=heads, groups=groups, size=size, width=width, blocks=blocks,
        threads=threads,
    )  # fmt: skip
    d_b, d_c = (tensor.unflatten(2, (groups, blocks)).sum(3) for tensor in (d_b, d_c))
    return finish(dt, rate, d_x, scalars, d_b, d_c, d_state)
