"""Small modules that both models use."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization as init

from read_twice.core.layout import Layout


class RMSNorm(nn.Module):
    """Normalises each of `groups` equal slices in float32, after multiplying by silu(gate) if one is given."""

    def __init__(self, size: int, eps: float, groups: int = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps, self.groups = eps, groups

    def initialise(self) -> None:
        init.ones_(self.weight)

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        x = x.float() if gate is None else x.float() * F.silu(gate.float())
        x = x.unflatten(-1, (self.groups, -1))
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)
        return (x.flatten(-2) * self.weight).to(self.weight.dtype)


class ShortConv(nn.Module):
    """A causal depthwise convolution followed by silu. Its state is the last `kernel - 1` inputs."""

    def __init__(self, channels: int, kernel: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, kernel))
        self.bias = nn.Parameter(torch.empty(channels)) if bias else None
        self.memory = kernel - 1

    def initialise(self) -> None:
        bound = self.weight.shape[-1] ** -0.5
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.zeros_(self.bias)

    def forward(self, x: Tensor, tail: Tensor | None, layout: Layout) -> tuple[Tensor, Tensor]:
        """Returns the output, and the tail followed by `x`, from which `layout.tail` takes the next state."""
        batch, length, channels = x.shape
        before = x.new_zeros(batch, self.memory, channels) if tail is None else tail
        joined = torch.cat([before.float(), x.float()], dim=1)
        taps = self.weight[:, 0].T.float().contiguous()
        output = joined[:, self.memory :] * taps[-1]
        for distance in range(1, self.memory + 1):
            earlier = joined[:, self.memory - distance :][:, :length]
            if layout.packed:
                earlier = earlier * (layout.positions >= distance).to(x.device)[..., None]
            output = torch.addcmul(output, earlier, taps[-1 - distance])
        return F.silu(output if self.bias is None else output + self.bias).to(x.dtype), joined


def output_projection(inputs: int, outputs: int, bias: bool, branches: int) -> nn.Linear:
    """A projection into the residual stream, which starts smaller the more branches add to that stream."""
    projection = nn.Linear(inputs, outputs, bias=bias)
    projection.init_scale = branches**-0.5
    return projection
