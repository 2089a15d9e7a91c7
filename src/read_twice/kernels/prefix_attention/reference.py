"""Linear attention one token at a time, to be read beside the paper's equations 1 and 2."""

import torch
from torch import Tensor
from torch.nn import functional as F

from read_twice.kernels.prefix_attention.features import build_feature_table
from read_twice.kernels.spans import list_spans


def attend_reference(
    q: Tensor | None, k: Tensor, v: Tensor, sums: Tensor, norms: Tensor, log_decay: Tensor | None, spans: Tensor | None
) -> tuple[Tensor, ...]:
    first, second, weight = build_feature_table(k.shape[-1], k.device)

    def features(x: Tensor) -> Tensor:
        x = F.pad(x.float(), (1, 0), value=1.0)
        return x[:, first] * x[:, second]

    decay = 1.0 if log_decay is None else log_decay.exp()[:, None, None]
    output = torch.zeros_like(v)
    final_sums, final_norms = [], []
    for s, z, (row, start, length) in zip(sums, norms, list_spans(spans, *k.shape[:2]), strict=True):
        for t in range(start, start + length):
            key = features(k[row, t])
            s = decay * s + key[:, :, None] * v[row, t, :, None, :]
            z = z + key
            if q is not None:
                query = features(q[row, t]) * weight
                output[row, t] = (query[:, :, None] * s).sum(1) / (query * z).sum(1, keepdim=True)
        final_sums.append(s)
        final_norms.append(z)
    states = torch.stack(final_sums), torch.stack(final_norms)
    return states if q is None else (*states, output)
