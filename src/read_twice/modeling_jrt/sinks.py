"""Exact attention over a window and a document's first tokens, with grouped keys and values. No weights here.

Tensors are [batch, tokens, heads, width], oldest token first. Sinks are [sequences, sinks, heads, width].
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from read_twice.core.layout import Layout

CPU_BLOCK, ACCELERATOR_BLOCK = 64, 1024  # queries that share one span of keys


def keep_sinks(before: Tensor, x: Tensor, layout: Layout) -> Tensor:
    """`before`, with the entries filled in that this call has read."""
    rows, starts, sizes = layout.document_spans.to(x.device)[..., None].unbind(1)
    offsets = torch.arange(before.shape[1], device=x.device) - layout.past.to(x.device)[rows]
    found = x[rows, (starts + offsets).clamp(0, layout.length - 1)].float()
    return torch.where(((offsets >= 0) & (offsets < sizes))[..., None, None], found, before)


def attend_with_sinks(
    q: Tensor, keys: Tensor, values: Tensor, sink_q: Tensor, sink_keys: Tensor, sink_values: Tensor, layout: Layout
) -> tuple[Tensor, Tensor]:
    """The output, and the share of attention that went to sinks outside the window, both in float32.

    `keys` and `values` hold the window's earlier tokens and then the queries' own. Sinks are scored with `sink_q`.
    Queries go in blocks, so memory is linear in the length; compiled code takes them all at once.
    """
    length, groups, count = q.shape[1], keys.shape[2], sink_keys.shape[1]
    memory, positions = keys.shape[1] - length, layout.positions.to(q.device)
    q, sink_q = ((x.float() * q.shape[-1] ** -0.5).unflatten(2, (groups, -1)) for x in (q, sink_q))
    keys, values = keys.transpose(1, 2), values.transpose(1, 2)
    own = "bt" if layout.packed else "b"
    if layout.packed:
        sink_keys, sink_values = layout.spread(sink_keys), layout.spread(sink_values)
    in_window = positions[..., None] - torch.arange(count, device=q.device) <= memory
    sink_scores = torch.einsum(f"btgrd,{own}sgd->bgrts", sink_q, sink_keys)
    sink_scores = sink_scores.masked_fill(in_window[:, None, None], -torch.inf)

    def block(
        start: int, skipped: int, queries: Tensor, sinks: Tensor, k: Tensor, v: Tensor
    ) -> "tuple[Tensor, Tensor]":
        size = queries.shape[3]
        distance = torch.arange(memory, memory + size, device=q.device)[:, None]
        distance = distance - torch.arange(skipped, memory + size, device=q.device)
        unseen = (distance < 0) | (distance > positions[:, None, None, start : start + size, None].clamp(max=memory))
        scores = (queries.flatten(2, 3) @ k[:, :, skipped : memory + size].mT).unflatten(2, queries.shape[2:4])
        weights = torch.cat([sinks, scores + torch.where(unseen, -torch.inf, 0.0)], dim=-1).softmax(-1)
        output = weights.flatten(2, 3)[..., count:] @ v[:, :, skipped : memory + size]
        return output.unflatten(2, queries.shape[2:4]), weights[..., :count].clone()

    q, size = q.permute(0, 2, 3, 1, 4), CPU_BLOCK if q.is_cpu else ACCELERATOR_BLOCK
    is_eager = not torch.compiler.is_compiling()
    empty = max(0, memory - int(layout.past.max())) if is_eager and q.is_cpu else 0  # asking a GPU would wait for it
    if is_eager and length > size:
        spans = (
            F.pad(x, (0, 0, 0, -length % size)).unfold(2, memory + size, size).mT.unbind(2) for x in (keys, values)
        )
        pieces = zip(range(0, length, size), q.split(size, 3), sink_scores.split(size, 3), *spans, strict=True)
        blocks = [block(start, max(0, empty - start), *piece) for start, *piece in pieces]
        output, weights = (torch.cat(parts, dim=3) for parts in zip(*blocks, strict=True))
    else:
        output, weights = block(0, empty, q, sink_scores, keys, values)
    output = output.permute(0, 3, 1, 2, 4) + torch.einsum(f"bgrts,{own}sgd->btgrd", weights, sink_values)
    return output.flatten(2, 3).float(), weights.sum(-1).flatten(1, 2).mT.float()
