"""Window attention as one call to torch's fused attention, whose batch is the blocks of queries.

Nothing here reads a tensor's values, so it never waits for a GPU and compiles as one graph.
Letters: b row, n block, g group, r head in its group, t query, k key, d width.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

HEAD_ALIGNMENT = 8  # the fused GPU kernels take only such widths


def visible_keys(reach: Tensor, memory: int, skipped: int = 0) -> Tensor:
    """Which keys of a block's span each of its queries sees, [b, t, k].

    `reach`, [b, t], is how far back each may look. The span's first `skipped` keys are left out.
    """
    size = reach.shape[1]
    own_place = torch.arange(memory, memory + size, device=reach.device)
    distance = own_place[:, None] - torch.arange(skipped, memory + size, device=reach.device)
    return (distance >= 0) & (distance <= reach[..., None])


def fused_window(
    q: Tensor, keys: Tensor, values: Tensor, positions: Tensor, size: int, scale: float, has_extra_key: bool = False
) -> Tensor:
    """Attention in blocks of `size` queries, for arguments shaped as `attend_window`'s.

    With `has_extra_key`, queries whose window is full and has moved on also see a key, and its value, that are zero
    but for a 1 in the last column.
    """
    batch, length, heads, width = q.shape
    memory = keys.shape[1] - length
    groups = keys.shape[2]
    if length == 1:
        size = 1
    else:
        # A spare block keeps the count above 1, which `torch.export` would otherwise treat as a special case.
        spare = size if torch.compiler.is_exporting() else 0
        padding = (length + size - 1) // size * size + spare - length
        q, keys, values = (F.pad(part, (0, 0, 0, 0, 0, padding)) for part in (q, keys, values))
        positions = F.pad(positions, (0, padding))

    def blocks(tokens: Tensor, span: int) -> Tensor:  # [b, tokens, heads, d] as [b * n, heads, span, d]
        return tokens.unfold(1, span, size).mT.flatten(0, 1)

    q, keys, values = blocks(q, size), blocks(keys, memory + size), blocks(values, memory + size)
    positions = positions.unfold(1, size, size).flatten(0, 1)
    visible = visible_keys(positions.clamp(max=memory), memory)
    if has_extra_key:
        extra = F.pad(keys.new_ones(keys.shape[0], groups, 1, 1), (width - 1, 0))
        keys = torch.cat([keys, extra], dim=2)
        values = torch.cat([values, extra], dim=2)
        visible = torch.cat([visible, positions[..., None] > memory], dim=2)
    if groups != heads:
        # A group's heads become more queries, because the GPU kernel that takes a mask in float32 takes no groups.
        q = q.unflatten(1, (groups, -1)).flatten(2, 3)
        visible = visible.repeat(1, heads // groups, 1)
    output = F.scaled_dot_product_attention(q, keys, values, visible[:, None], scale=scale)
    output = output.unflatten(2, (-1, size)).permute(0, 3, 1, 2, 4)  # b*n t g r d
    return output.reshape(batch, -1, heads, width)[:, :length]


def fused_beside_sinks(
    q: Tensor, keys: Tensor, values: Tensor, positions: Tensor, sink_scores: Tensor, size: int
) -> tuple[Tensor, Tensor]:
    """The window's part of the output, [b, t, g, r, d], and the sinks' weights, shaped like their scores.

    q is [b, t, g, r, d], already scaled, and `sink_scores` [b, t, g, r, sinks], with -inf for a sink out of sight.
    To the softmax, all sinks together are one extra key whose score is their log-sum-exp. Heads are widened to carry
    that score in the queries' last column, and the output's last column then holds the sinks' share.
    """
    width = q.shape[-1]
    memory = keys.shape[1] - q.shape[1]
    has_sinks = sink_scores.shape[-1] > 0
    sees_none = (positions <= memory)[..., None, None, None]
    sink_scores = sink_scores.masked_fill(sees_none, 0)  # any finite number: the mask gives them a share of zero
    score = sink_scores.logsumexp(-1, keepdim=True) if has_sinks else q.new_zeros(*q.shape[:-1], 1)

    added = HEAD_ALIGNMENT - width % HEAD_ALIGNMENT
    wide_q = torch.cat([q, F.pad(score, (added - 1, 0))], dim=-1).flatten(2, 3)
    keys = F.pad(keys, (0, added))
    values = F.pad(values, (0, added))
    output = fused_window(wide_q, keys, values, positions, size, scale=1.0, has_extra_key=has_sinks)
    output = output.unflatten(2, q.shape[2:4])
    return output[..., :width], output[..., -1:] * sink_scores.softmax(-1)
