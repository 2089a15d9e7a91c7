"""Window attention in blocks of queries that share one span of keys, so time and memory are linear in the length.

Letters: b row, g group, r head in its group, t query, k key, s sink, d width.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from read_twice.kernels.window_attention.fused import fused_beside_sinks, fused_window, visible_keys

QUERY_BLOCK = 64
FUSED_SINK_BLOCK = 256  # each block copies its span of keys to add the sinks, so there are fewer


def window_blocked(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    sink_queries: Tensor | None,
    sink_keys: Tensor | None,
    sink_values: Tensor | None,
    documents: Tensor | None,
) -> tuple[Tensor, ...]:
    """With sinks, results are float32."""
    if sink_queries is None or sink_keys is None or sink_values is None:
        dtype = torch.float32 if q.is_cpu else q.dtype  # narrow types are very slow on most CPUs
        scale = q.shape[-1] ** -0.5
        return (fused_window(q.to(dtype), keys.to(dtype), values.to(dtype), positions, QUERY_BLOCK, scale).to(q.dtype),)
    length = q.shape[1]
    groups = keys.shape[2]
    memory = keys.shape[1] - q.shape[1]
    q, sink_queries = (_scaled_in_groups(part, groups) for part in (q, sink_queries))  # b t g r d
    sink_scores = _score_sinks(sink_queries, sink_keys, documents, positions, memory)  # b g r t s
    keys = keys.float()
    values = values.float()
    exports_prefill = torch.compiler.is_exporting() and length != 1  # a named `Dim` cannot be cut into blocks
    if _fuses_sinks(q) and not exports_prefill:
        size = FUSED_SINK_BLOCK if torch.compiler.is_compiling() else min(length, FUSED_SINK_BLOCK)
        sink_scores = sink_scores.float().movedim(3, 1)
        from_window, sink_weights = fused_beside_sinks(q, keys, values, positions, sink_scores, size)
        sink_weights = sink_weights.movedim(1, 3)
    else:
        keys, values = keys.transpose(1, 2), values.transpose(1, 2)  # b g k d
        from_window, sink_weights = _beside_sinks(q.movedim(1, 3), keys, values, positions, sink_scores)
        from_window = from_window.movedim(3, 1)
    output = from_window + _read_sinks(sink_weights, sink_values, documents)  # b t g r d
    return output.flatten(2, 3).float(), sink_weights.sum(-1).flatten(1, 2).mT.float()


def _fuses_sinks(q: Tensor) -> bool:
    """A CPU skips the unfilled part of a window instead. Asking a GPU for its size would wait for it."""
    return not q.is_cpu


def _scaled_in_groups(q: Tensor, groups: int) -> Tensor:
    return (q.float() * q.shape[-1] ** -0.5).unflatten(2, (groups, -1))


def _score_sinks(queries: Tensor, keys: Tensor, documents: Tensor | None, positions: Tensor, memory: int) -> Tensor:
    """[b, g, r, t, s]. A sink that is still in the window is seen there instead."""
    if documents is None:
        scores = torch.einsum("btgrd,bsgd->bgrts", queries, keys)
    else:
        scores = torch.einsum("btgrd,btsgd->bgrts", queries, keys[documents])
    distance = positions[..., None] - torch.arange(keys.shape[1], device=positions.device)  # b t s
    return scores.masked_fill((distance <= memory)[:, None, None], -torch.inf)


def _read_sinks(weights: Tensor, values: Tensor, documents: Tensor | None) -> Tensor:
    """[b, t, g, r, d]."""
    if documents is None:
        return torch.einsum("bgrts,bsgd->btgrd", weights, values)
    return torch.einsum("bgrts,btsgd->btgrd", weights, values[documents])


def _beside_sinks(
    q: Tensor, keys: Tensor, values: Tensor, positions: Tensor, sink_scores: Tensor
) -> tuple[Tensor, Tensor]:
    """The window's part of the output, [b, g, r, t, d], and the sinks' weights. Compiled code makes one block."""
    length = q.shape[3]
    memory = keys.shape[2] - q.shape[3]
    reach = positions.clamp(max=memory)
    size = QUERY_BLOCK
    if torch.compiler.is_compiling():
        return _one_block(q, keys, values, reach, sink_scores, skipped=0)
    unfilled = memory - int(reach[:, 0].max())  # keys from before every row's start need no scores
    if length <= size:
        return _one_block(q, keys, values, reach, sink_scores, unfilled)

    def spans(tokens: Tensor) -> "list[Tensor]":
        """One view for each block. Unlike slices, their gradients add up in one pass."""
        padding = -length % size
        *whole, last = F.pad(tokens, (0, 0, 0, padding)).unfold(2, memory + size, size).mT.unbind(2)
        return [*whole, last[:, :, : memory + size - padding]]

    parts = q.split(size, 3), spans(keys), spans(values), reach.split(size, 1), sink_scores.split(size, 3)
    results = []
    for index, block in enumerate(zip(*parts, strict=True)):
        results.append(_one_block(*block, max(0, unfilled - index * size)))
    outputs, sink_weights = zip(*results, strict=True)
    return torch.cat(outputs, dim=3), torch.cat(sink_weights, dim=3)


def _one_block(
    q: Tensor, keys: Tensor, values: Tensor, reach: Tensor, sink_scores: Tensor, skipped: int
) -> tuple[Tensor, Tensor]:
    """One softmax over the sinks and the span."""
    per_group = q.shape[2]
    size = q.shape[3]
    sinks = sink_scores.shape[-1]
    memory = keys.shape[2] - size
    keys = keys[:, :, skipped:]
    values = values[:, :, skipped:]
    scores = (q.flatten(2, 3) @ keys.mT).unflatten(2, (per_group, size))  # b g r t k
    scores = scores + torch.where(visible_keys(reach, memory, skipped), 0.0, -torch.inf)[:, None, None]
    weights = torch.cat([sink_scores, scores], dim=-1).softmax(-1)
    output = weights.flatten(2, 3)[..., sinks:] @ values
    return output.unflatten(2, (per_group, size)), weights[..., :sinks].clone()
