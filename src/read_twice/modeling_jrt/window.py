"""Exact attention over a sliding window, with rotary positions. These functions hold no weights."""

import torch
from torch import Tensor
from torch.nn import functional as F

from read_twice.core.layout import Layout

BLOCK = 64  # queries that share one span of keys


def rotate(q: Tensor, k: Tensor, positions: Tensor, width: int, theta: float) -> tuple[Tensor, Tensor]:
    """Turns components m and m + width / 2 of each head by position * theta^(-2m / width)."""
    if width == 0:
        return q, k
    # A float32 angle is off by a hundredth of a radian within 100,000 tokens. Apple's GPUs have nothing wider.
    exact = torch.float32 if q.device.type == "mps" else torch.float64
    rates = theta ** (torch.arange(0, width, 2, dtype=exact, device=q.device) / -width)
    angles = positions.to(q.device, exact)[..., None, None] * rates
    cos, sin = angles.cos().float(), angles.sin().float()

    def turn(x: Tensor) -> Tensor:
        a, b, rest = x.split([width // 2, width // 2, x.shape[-1] - width], dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)

    return turn(q), turn(k)


def attend_window(q: Tensor, k: Tensor, v: Tensor, past_keys: Tensor, past_values: Tensor, layout: Layout) -> Tensor:
    """Each query attends to its own token and to as many earlier ones of its document as `past_keys` has room for.

    Tensors are [batch, tokens, heads, width], oldest token first. Queries go in blocks, so time and memory are linear
    in the length.
    """
    dtype = torch.float32 if q.is_cpu else q.dtype  # narrow types are very slow on most CPUs
    memory, q = past_keys.shape[1], q.to(dtype)
    keys, values = (
        torch.cat([past.to(dtype), new.to(dtype)], dim=1) for past, new in ((past_keys, k), (past_values, v))
    )
    batch, length, heads, _ = q.shape
    reach = layout.positions.to(q.device).clamp(max=memory)
    block = 1 if length == 1 else BLOCK
    if length > 1:
        # A spare block keeps the count above 1, which `torch.export` would otherwise treat as a special case.
        spare = BLOCK if torch.compiler.is_exporting() else 0
        extra = (length + block - 1) // block * block + spare - length
        q, keys, values = (F.pad(x, (0, 0, 0, 0, 0, extra)) for x in (q, keys, values))
        reach = F.pad(reach, (0, extra))
    distance = torch.arange(memory, memory + block, device=q.device)[:, None]
    distance = distance - torch.arange(memory + block, device=q.device)

    def blocks(x: Tensor, size: int) -> Tensor:
        return x.unfold(1, size, block).mT.flatten(0, 1)

    visible = (distance >= 0) & (distance <= reach.unfold(1, block, block).flatten(0, 1)[:, None, :, None])
    span = memory + block
    output = F.scaled_dot_product_attention(blocks(q, block), blocks(keys, span), blocks(values, span), visible)
    return output.transpose(1, 2).reshape(batch, -1, heads, values.shape[-1])[:, :length].to(v.dtype)
