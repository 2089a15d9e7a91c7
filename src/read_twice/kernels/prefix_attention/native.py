"""Calls csrc/prefix_attention.h and csrc/prefix_backward.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from read_twice.kernels.extension import addresses, checked_spans, described, load, new_floats, packed, strided


def _call(args: Sequence[Any], tokens: Sequence[Tensor | None], states: Sequence[Tensor | None]) -> None:
    """`tokens` are the output and the gradients of q, k and v; `states` the final state and the first's gradient."""
    q, k, v, sums, norms, log_decay, spans = args
    batch, length, heads, width = v.shape
    spans = checked_spans(spans, batch, length)
    q, k, v = None if q is None else strided(q), strided(k), strided(v)
    sums, norms, log_decay = packed(sums), packed(norms), None if log_decay is None else packed(log_decay)
    (out, d_q, d_k, d_v), (new_sums, new_norms, d_sums, d_norms) = tokens, states
    load().prefix_attention(
        **described(q=q, k=k, v=v, out=out, d_q=d_q, d_k=d_k, d_v=d_v),
        **addresses(sums=sums, norms=norms, new_sums=new_sums, new_norms=new_norms, d_sums=d_sums, d_norms=d_norms),
        **addresses(log_decay=log_decay, spans=spans),
        sequences=sums.shape[0], length=length, heads=heads, dim=k.shape[-1], width=width,
        threads=torch.get_num_threads(),
    )  # fmt: skip


def attend_native(*args: Any) -> tuple[Tensor, ...]:
    q, _, v, sums, norms, _, spans = args
    state = new_floats(sums.shape), new_floats(norms.shape)
    output = None if q is None else new_floats(v.shape, zeroed=spans is not None)
    _call(args, (output, None, None, None), (*state, None, None))
    return state if output is None else (*state, output.to(v.dtype))


def attend_native_backward(
    args: Sequence[Any], d_sums: Tensor, d_norms: Tensor, d_output: Tensor | None = None
) -> tuple[Tensor | None, ...] | None:
    """None for Based's decay, which the torch path differentiates."""
    if args[5] is not None:
        return None
    d_tokens = [None if x is None else new_floats(x.shape, zeroed=True) for x in args[:3]]
    if args[1].numel() == 0:  # empty gradients have no address, and by that address native code tells the passes apart
        return *d_tokens, d_sums, d_norms, None, None
    d_start = new_floats(d_sums.shape), new_floats(d_norms.shape)
    d_output = None if d_output is None else strided(d_output)
    _call(args, (d_output, *d_tokens), (packed(d_sums), packed(d_norms), *d_start))
    return *d_tokens, *d_start, None, None
