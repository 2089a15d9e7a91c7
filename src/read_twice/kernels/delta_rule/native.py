"""Calls csrc/delta_rule.h."""

import torch
from torch import Tensor

from read_twice.kernels.extension import addresses, checked_spans, described, load, new_floats, packed, strided


def delta_native(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, spans: Tensor | None
) -> tuple[Tensor, ...]:
    batch, length, heads, width = v.shape
    spans = checked_spans(spans, batch, length)
    tokens = dict(q=strided(q), k=strided(k), v=strided(v), log_decay=packed(log_decay), beta=packed(beta))
    state = packed(state)
    new_state = torch.empty_like(state)
    output = new_floats(v.shape, zeroed=spans is not None)
    load().delta_rule(
        **described(**tokens, out=output),
        **addresses(state=state, new_state=new_state, spans=spans),
        sequences=state.shape[0], length=length, heads=heads, groups=k.shape[2], size=k.shape[3], width=width,
        threads=torch.get_num_threads(),
    )  # fmt: skip
    return new_state, output.to(v.dtype)
