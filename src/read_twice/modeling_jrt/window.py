"""Exact attention over a sliding window, with rotary positions. These functions hold no weights."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from read_twice.core.layers import Constant
from read_twice.core.layout import Layout

BLOCK = 64  # queries that share one span of keys


class Rotary:
    """Rotary positions: components m and m + width / 2 of each head turn by position * theta^(-2m / width)."""

    def __init__(self, config: Any) -> None:
        width = config.rotary_dim
        self.rates = Constant(
            config.rope_frequencies or [config.rope_theta ** (-m / width) for m in range(0, width, 2)]
        )

    def table(self, layout: Layout, device: torch.device, limit: int | None = None) -> tuple[Tensor, Tensor]:
        """Cosines and signed sines of each token's position, capped at `limit`. The layers of one call share them."""
        if (key := (limit, str(device))) not in layout.rotations:
            # A float32 angle is off by a hundredth of a radian within 100,000 tokens. Apple's GPUs have nothing wider.
            exact = torch.float32 if device.type == "mps" else torch.float64
            positions = layout.positions if limit is None else layout.positions.clamp(max=limit)
            angles = positions.to(device, exact)[..., None, None] * self.rates.on(device, exact)
            cos, sin = angles.cos().float(), angles.sin().float()
            layout.rotations[key] = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)
        return layout.rotations[key]


def rotate(x: Tensor, table: tuple[Tensor, Tensor]) -> Tensor:
    cos, sin = table
    width = cos.shape[-1]
    if width < x.shape[-1]:
        return torch.cat([rotate(x[..., :width], table), x[..., width:]], dim=-1) if width else x
    return torch.addcmul(x * cos, x.roll(width // 2, -1), sin).to(x.dtype)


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
