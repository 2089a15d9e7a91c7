"""The Mamba-2 recurrence one token at a time."""

import torch
from torch import Tensor

from read_twice.kernels.spans import list_spans


def scan_reference(
    x: Tensor, dt: Tensor, rate: Tensor, b: Tensor, c: Tensor, skip: Tensor, state: Tensor, spans: Tensor | None
) -> tuple[Tensor, ...]:
    heads_per_group = x.shape[2] // b.shape[2]
    b, c = (tensor.float().repeat_interleave(heads_per_group, dim=2) for tensor in (b, c))
    output = torch.zeros_like(x)
    final = []
    for s, (row, start, length) in zip(state, list_spans(spans, *x.shape[:2]), strict=True):
        for t in range(start, start + length):
            step, value = dt[row, t, :, None, None], x[row, t].float()
            s = torch.exp(-step * rate[:, None, None]) * s + step * b[row, t, :, :, None] * value[:, None, :]
            output[row, t] = (c[row, t, :, :, None] * s).sum(1) + skip[:, None] * value
        final.append(s)
    return torch.stack(final), output
