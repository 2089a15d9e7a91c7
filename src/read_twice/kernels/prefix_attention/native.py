"""Calls csrc/prefix_attention.h."""

import torch
from torch import Tensor

from read_twice.kernels.extension import address, checked_spans, describe, load, new_floats, packed, strided


def attend_native(
    q: Tensor | None, k: Tensor, v: Tensor, sums: Tensor, norms: Tensor, log_decay: Tensor | None, spans: Tensor | None
) -> tuple[Tensor, ...]:
    batch, length, heads, width = v.shape
    spans = checked_spans(spans, batch, length)
    queries, keys, values = None if q is None else strided(q), strided(k), strided(v)
    sums, norms, log_decay = packed(sums), packed(norms), None if log_decay is None else packed(log_decay)
    new_sums, new_norms = torch.empty_like(sums), torch.empty_like(norms)
    output = None if q is None else new_floats(v.shape, zeroed=spans is not None)
    load().prefix_attention(
        *map(describe, (queries, keys, values, output)),
        *map(address, (sums, norms, new_sums, new_norms, log_decay, spans)),
        *(sums.shape[0], length, heads, k.shape[-1], width, torch.get_num_threads()),
    )
    return (new_sums, new_norms) if output is None else (new_sums, new_norms, output.to(v.dtype))
