"""Calls csrc/ssd_scan.h."""

import torch
from torch import Tensor

from read_twice.kernels.extension import address, checked_spans, describe, load, packed, strided


def scan_native(
    x: Tensor, dt: Tensor, rate: Tensor, b: Tensor, c: Tensor, skip: Tensor, state: Tensor, spans: Tensor | None
) -> tuple[Tensor, ...]:
    batch, length, heads, width = x.shape
    spans = checked_spans(spans, batch, length)
    values, b, c = strided(x), strided(b), strided(c)
    dt, rate, skip, state = packed(dt), packed(rate), packed(skip), packed(state)
    new_state = torch.empty_like(state)
    output = (values.new_empty if spans is None else values.new_zeros)(x.shape)
    load().ssd_scan(
        *map(describe, (values, dt, b, c, output)),
        *map(address, (rate, skip, state, new_state, spans)),
        *(state.shape[0], length, heads, b.shape[2], b.shape[3], width, torch.get_num_threads()),
    )
    return new_state, output.to(x.dtype)
