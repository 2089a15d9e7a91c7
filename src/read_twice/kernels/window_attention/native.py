"""Calls csrc/window_attention.h."""

import torch
from torch import Tensor

from read_twice.kernels.extension import addresses, described, load, new_floats, strided


def window_native(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    sink_queries: Tensor | None,
    sink_keys: Tensor | None,
    sink_values: Tensor | None,
    documents: Tensor | None,
    is_full: bool = False,
) -> tuple[Tensor, ...]:
    batch, length, heads, width = q.shape
    given = dict(q=q, keys=keys, values=values, sink_q=sink_queries, sink_keys=sink_keys, sink_values=sink_values)
    tokens = {name: None if x is None else strided(x) for name, x in given.items()}
    positions = positions.to("cpu", torch.int64).contiguous()
    if documents is not None and sink_keys is not None:
        documents = documents.to("cpu", torch.int64).contiguous()
        if not bool(((documents >= 0) & (documents < len(sink_keys))).all()):
            raise ValueError(f"`documents` must name one of the {len(sink_keys)} sequences that have sinks.")
    output = new_floats(q.shape)
    shares = None if sink_keys is None else new_floats(q.shape[:3])
    load().window_attention(
        **described(**tokens, out=output),
        **addresses(sink_shares=shares, positions=positions, documents=documents),
        batch=batch, length=length, heads=heads, groups=keys.shape[2], width=width, memory=keys.shape[1] - length,
        sinks=0 if sink_keys is None else sink_keys.shape[1], threads=torch.get_num_threads(), is_full=is_full,
    )  # fmt: skip
    return (output.to(q.dtype),) if shares is None else (output, shares)
