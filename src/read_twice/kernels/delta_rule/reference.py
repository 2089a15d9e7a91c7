"""The gated delta rule one token at a time."""

import torch
from torch import Tensor

from read_twice.kernels.spans import list_spans


def delta_reference(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, spans: Tensor | None
) -> tuple[Tensor, ...]:
    heads_per_group = v.shape[2] // k.shape[2]
    queries = q.float().repeat_interleave(heads_per_group, dim=2)
    keys = k.float().repeat_interleave(heads_per_group, dim=2)
    output = torch.zeros_like(v)
    final = []
    for s, (row, start, length) in zip(state, list_spans(spans, *v.shape[:2]), strict=True):
        for t in range(start, start + length):
            key = keys[row, t, :, :, None]  # [heads, size, 1]
            s = log_decay[row, t, :, None, None].exp() * s
            error = v[row, t].float() - (key * s).sum(1)  # [heads, width]
            s = s + key * (beta[row, t, :, None] * error)[:, None]
            output[row, t] = (queries[row, t, :, :, None] * s).sum(1)
        final.append(s)
    return torch.stack(final), output
