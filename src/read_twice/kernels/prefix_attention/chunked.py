"""Linear attention in chunks: exact attention inside a chunk, the state between chunks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from read_twice.kernels.prefix_attention.features import build_feature_table
from read_twice.kernels.spans import States, scan_chunks

CHUNK = 64


def attend_chunked(
    q: Tensor | None, k: Tensor, v: Tensor, sums: Tensor, norms: Tensor, log_decay: Tensor | None, spans: Tensor | None
) -> tuple[Tensor, ...]:
    feature_dim = k.shape[-1]
    first, second, _ = build_feature_table(feature_dim, k.device)
    # A query's squares count half. They read their second factor from a halved copy, which saves a pass.
    halved = torch.where((first == second) & (first > 0), second + feature_dim, second)

    def features(rows: Tensor, second: Tensor) -> Tensor:
        """Inputs and features have tokens along their last axis, because picking whole rows is quick."""
        flat = rows.flatten(0, 1)
        starts = torch.arange(0, flat.shape[0], rows.shape[1], device=rows.device)[:, None]
        left, right = (flat.index_select(0, (starts + index).flatten()) for index in (first, second))
        return (left * right).unflatten(0, (rows.shape[0], -1))

    def step(chunks: Sequence[Tensor], states: States) -> tuple[Tensor | None, States]:
        sums, norms = (state.flatten(0, 1) for state in states)  # sequences and heads become one axis
        real, keys, values, *queries = (chunk.transpose(1, 2).flatten(0, 1).float() for chunk in chunks)
        ones, shape = real.mT, states[0].shape[:2]  # zero past a sequence's end, which empties the features there
        elapsed = None if log_decay is None else real.cumsum(1) * log_decay.repeat(shape[0])[:, None, None]

        output = None
        if queries:
            scaled = queries[0].mT * feature_dim**-0.5
            query_features = features(torch.cat([ones, scaled, 0.5 * scaled], dim=1), halved)
            shifted = torch.baddbmm(real.new_ones(()), scaled.mT, keys.mT)  # z + 1
            scores = torch.addcmul(real.new_full((), 0.5), shifted, shifted, value=0.5).tril()
            total = scores.sum(-1, keepdim=True) + torch.bmm(norms[:, None], query_features).mT
            past = torch.bmm(query_features.mT, sums)
            if elapsed is not None:
                scores = scores * (elapsed - elapsed.mT).clamp(max=0).exp()
                past = past * elapsed.exp()
            output = (torch.baddbmm(past, scores, values) / total).unflatten(0, shape).transpose(1, 2)

        key_features = features(torch.cat([ones, keys.mT], dim=1), second)
        if elapsed is not None:
            sums = sums * elapsed[:, -1:].exp()
            values = values * (elapsed[:, -1:] - elapsed).exp()
        sums, norms = torch.baddbmm(sums, key_features, values), norms + key_features.sum(-1)
        return output, (sums.unflatten(0, shape), norms.unflatten(0, shape))

    inputs = [k.new_ones(*k.shape[:3], 1), k, v] + ([] if q is None else [q])
    output, states = scan_chunks(step, inputs, (sums, norms), spans, CHUNK)
    return states if output is None else (*states, output.to(v.dtype))
