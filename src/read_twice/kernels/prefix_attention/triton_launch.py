"""Allocates for and launches the Triton kernels of linear attention."""

import torch
import triton
from torch import Tensor

from read_twice.kernels.prefix_attention.features import feature_table
from read_twice.kernels.prefix_attention.triton_kernels import BLOCK, outputs_kernel, states_kernel, step_kernel
from read_twice.kernels.triton_common import (
    TILE,
    arithmetic,
    chunk_slots,
    explicit_spans,
    on_device,
    padded,
    token_major,
)


def attend_triton(
    q: Tensor | None, k: Tensor, v: Tensor, sums: Tensor, norms: Tensor, log_decay: Tensor | None, spans: Tensor | None
) -> tuple[Tensor, ...]:
    length, dim = k.shape[1], k.shape[3]
    sequences, heads, count, width = sums.shape
    q, k, v = None if q is None else token_major(q), token_major(k), token_major(v)
    sums, norms = sums.float().contiguous(), norms.float().contiguous()
    log_decay = None if log_decay is None else log_decay.float().contiguous()
    new_sums, new_norms = torch.empty_like(sums), torch.empty_like(norms)
    output = None if q is None else (v.new_empty if spans is None else v.new_zeros)(v.shape)
    first, second, weight = feature_table(dim, v.device)
    sizes = {"HEADS": heads, "DIM": dim, "WIDTH": width, "COUNT": count, "WIDTH_TILE": padded(width)}
    tasks = sequences * heads

    with on_device(v):
        if q is not None and length == 1 and spans is None:
            step_kernel[(tasks,)](
                q, k, v, output, sums, norms, new_sums, new_norms, first, second, weight, log_decay,
                q.stride(1), k.stride(1), v.stride(1), **sizes,
            )  # fmt: skip
        else:
            spans = explicit_spans(spans, v)
            stored, mode = arithmetic(v.dtype)
            sizes |= {"DIM_TILE": padded(dim), **mode}
            slots = chunk_slots(v, sequences)
            chunk_sums = None if q is None else sums.new_empty((slots, heads, count, width), dtype=stored)
            chunk_norms = None if q is None else norms.new_empty((slots, heads, count))
            states_kernel[(tasks, triton.cdiv(count, BLOCK.value))](
                k, v, sums, norms, new_sums, new_norms, chunk_sums, chunk_norms, first, second, log_decay, spans,
                k.stride(1), v.stride(1), length, num_stages=2, **sizes,
            )  # fmt: skip
            if q is not None:
                outputs_kernel[(tasks * triton.cdiv(length, TILE.value),)](
                    q, k, v, output, chunk_sums, chunk_norms, first, second, weight, log_decay, spans,
                    q.stride(1), k.stride(1), v.stride(1), length, num_stages=1, **sizes,
                )  # fmt: skip
    return (new_sums, new_norms) if output is None else (new_sums, new_norms, output)
