"""The definitions, in torch. Both compute in float32."""

import torch
from torch import Tensor
from torch.nn import functional as F


def norm_plain(eps: float, groups: int, x: Tensor, gate: Tensor | None, weight: Tensor) -> tuple[Tensor]:
    """RMS-normalises each of `groups` equal slices of x, or of x silu(gate)."""
    x = x.float() if gate is None else x.float() * F.silu(gate.float())
    x = x.unflatten(-1, (groups, -1))
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return (x.flatten(-2) * weight,)


def conv_plain(x: Tensor, tail: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None) -> tuple[Tensor]:
    """silu of a causal depthwise convolution over `tail` and then `x`. `positions` stop it at a document's start."""
    length, memory = x.shape[1], tail.shape[1]
    joined = torch.cat([tail.float(), x.float()], dim=1)
    taps = weight[:, 0].T.float().contiguous()
    output = joined[:, memory:] * taps[-1]
    for distance in range(1, memory + 1):
        earlier = joined[:, memory - distance :][:, :length]
        if positions is not None:
            earlier = earlier * (positions >= distance)[..., None]
        output = torch.addcmul(output, earlier, taps[-1 - distance])
    return (F.silu(output if bias is None else output + bias),)
