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
    first, second, weight = build_feature_table(feature_dim, k.device)

    def features(ones: Tensor, x: Tensor) -> Tensor:
        """[sequences, heads, tokens, f] to [sequences, heads, features, tokens]: picking whole rows is quick."""
        x = torch.cat([ones, x.mT], dim=2).flatten(0, 1)
        return (x.index_select(1, first) * x.index_select(1, second)).unflatten(0, ones.shape[:2])

    def step(chunks: Sequence[Tensor], states: States) -> tuple[Tensor | None, States]:
        sums, norms = states
        real, keys, values, *queries = (chunk.transpose(1, 2).float() for chunk in chunks)
        ones = real.mT  # zero past a sequence's end, which empties the features there
        elapsed = None if log_decay is None else real.cumsum(2) * log_decay[:, None, None]

        output = None
        if queries:
            query_features = features(ones, queries[0]).mT * weight
            z = (queries[0] * feature_dim**-0.5) @ keys.mT
            scores = ((z + 1).square() + 1).tril() * 0.5
            total = scores.sum(-1, keepdim=True) + query_features @ norms[..., None]
            past = query_features @ sums
            if elapsed is not None:
                scores = scores * (elapsed - elapsed.mT).clamp(max=0).exp()
                past = past * elapsed.exp()
            output = ((past + scores @ values) / total).transpose(1, 2)

        key_features = features(ones, keys)
        if elapsed is not None:
            sums = sums * elapsed[:, :, -1:].exp()
            values = values * (elapsed[:, :, -1:] - elapsed).exp()
        return output, (sums + key_features @ values, norms + key_features.sum(-1))

    inputs = [k.new_ones(*k.shape[:3], 1), k, v] + ([] if q is None else [q])
    output, states = scan_chunks(step, inputs, (sums, norms), spans, CHUNK)
    return states if output is None else (*states, output.to(v.dtype))
