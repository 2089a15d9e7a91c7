"""Window attention one query at a time."""

import itertools

import torch
from torch import Tensor


def window_reference(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    sink_queries: Tensor | None,
    sink_keys: Tensor | None,
    sink_values: Tensor | None,
    documents: Tensor | None,
) -> tuple[Tensor, ...]:
    batch, length, heads, width = q.shape
    memory = keys.shape[1] - length

    def for_each_head(tokens: Tensor) -> Tensor:  # [tokens, groups, width] as [tokens, heads, width]
        return tokens.float().repeat_interleave(heads // keys.shape[2], dim=1)

    outputs = []
    shares = []
    for row, t in itertools.product(range(batch), range(length)):
        position = int(positions[row, t])
        window = slice(memory + t - min(position, memory), memory + t + 1)
        scores = (q[row, t] * for_each_head(keys[row, window])).sum(-1)  # [tokens, heads]
        seen = for_each_head(values[row, window])
        count = 0
        if sink_queries is not None and sink_keys is not None and sink_values is not None:
            sequence = row if documents is None else int(documents[row, t])
            count = min(sink_keys.shape[1], max(0, position - memory))  # of the sinks that have left the window
            sink_scores = (sink_queries[row, t] * for_each_head(sink_keys[sequence, :count])).sum(-1)
            scores = torch.cat([sink_scores, scores])
            seen = torch.cat([for_each_head(sink_values[sequence, :count]), seen])
        weights = (scores / width**0.5).softmax(0)
        outputs.append((weights[..., None] * seen).sum(0))
        shares.append(weights[:count].sum(0))
    output, share = (torch.stack(parts).unflatten(0, (batch, length)) for parts in (outputs, shares))
    return (output.to(q.dtype),) if sink_queries is None else (output, share)
